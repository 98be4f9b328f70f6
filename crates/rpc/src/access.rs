//! Which roles may make each call. A call that is not listed is the gateways' alone.
//!
//! This is judged from the path, before the body is read. Control also checks that a worker speaks
//! of itself alone.

use axum::extract::Request;
use axum::middleware::{Next, from_fn};
use axum::response::Response;
use forkyard_tls::Role::{Control, Gateway, Worker};
use forkyard_tls::{Expected, Identity, Listener, Role};
use futures::stream;
use tonic::Status;
use tonic::service::Routes;

fn roles(service: &str, method: &str) -> &'static [Role] {
    match (service, method) {
        ("Raft", _) => &[Control],
        ("Lender", _) => &[Worker],
        ("Operator", "Report") => &[Control, Gateway, Worker],
        ("Operator", "Members") | ("Control", "Region" | "End") => &[Gateway, Worker],
        ("Control", "ChangeVolume" | "ReadVolume" | "ClaimBlob") => &[Gateway, Worker],
        (
            "Control",
            "Incarnation" | "Enlist" | "Renew" | "Tidy" | "Claim" | "Poll" | "AddTemplate"
            | "Publish" | "Abandon" | "NodeAddresses",
        ) => &[Worker],
        _ => &[Gateway],
    }
}

/// Serves gRPC to the nodes that `listener` lets in.
pub async fn serve(listener: Listener, routes: Routes) -> Result<(), tonic::transport::Error> {
    let links = stream::unfold(listener, |mut listener| async {
        Some((Ok::<_, std::io::Error>(listener.next().await.0), listener))
    });
    let guarded = routes.into_axum_router().layer(from_fn(guard));
    crate::server().add_routes(guarded.into()).serve_with_incoming(links).await
}

async fn guard(request: Request, next: Next) -> Response {
    let call = request.uri().path().strip_prefix("/forkyard.v1.").unwrap_or_default();
    let (service, method) = call.split_once('/').unwrap_or_default();
    let allowed = Expected::AnyOf(roles(service, method));
    let why = match request.extensions().get::<Identity>() {
        Some(caller) if allowed.admits(caller) => return next.run(request).await,
        Some(caller) => format!("only {allowed} may call {call}, and the caller is {caller}"),
        None => "the caller is not a node".to_owned(),
    };
    Status::permission_denied(why).into_http()
}

/// The caller, if it is a worker.
pub fn calling_worker<T>(request: &tonic::Request<T>) -> Option<&forkyard_model::WorkerName> {
    let caller = request.extensions().get::<Identity>()?;
    (caller.role == Worker).then_some(&caller.name)
}
