//! The `Control` service. Each call is a method of [`Node`] in the file for its subject, or in
//! [`crate::backups`].

mod admin;
mod families;
mod runs;
mod sandboxes;
mod snapshots;
mod stories;
mod team_checks;
mod teams;
mod templates;
mod volumes;
mod worker_checks;
mod workers;

use std::sync::Arc;

use forkyard_rpc::control::*;
use forkyard_rpc::trace::{self, Span};
use tonic::{Request, Response, Status};

use crate::context::RequestContext;
use crate::node::Node;

pub struct Service(pub Arc<Node>);

/// Implements each call of the list. A call first passes its check from `worker_checks`, if it
/// names one, and then `team_checks`, if it is made for a team.
macro_rules! serve {
    ($($wait:ident $name:ident($request:ty) -> $reply:ty $(, $callers:ident $(: $check:ident)?)?;)*) => {
        #[tonic::async_trait]
        impl control_server::Control for Service {$(
            async fn $name(
                &self,
                request: Request<$request>,
            ) -> Result<Response<Answer<$reply>>, Status> {
                $($(if let Err(refusal) = self.0.$check(&request).await {
                    return Ok(Response::new(Err(refusal)));
                })?)?
                let span = Span::under(trace::of(&request), stringify!($name));
                let actor = forkyard_rpc::actor::of(&request)?;
                let request = request.into_inner();
                if let Some(team) = actor.as_ref().and_then(|actor| actor.team.as_ref())
                    && let Err(refusal) = self.0.check_team(team, &request).await
                {
                    return Ok(Response::new(Err(refusal)));
                }
                let context = RequestContext { actor, trace: span.trace() };
                Ok(Response::new(span.over(self.0.$name(&context, request)).await))
            }
        )*}
    };
}

forkyard_rpc::control_calls!(serve);
