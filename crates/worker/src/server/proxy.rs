//! Carries gateways' requests into guests.
//!
//! The access token is checked here and goes no further, so no guest or snapshot ever contains one.
//! What a guest answers is streamed on, with bounds on its head and on every buffer.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use forkyard_agent_protocol::envd::START_PATH;
use forkyard_model::Epoch;
use forkyard_rpc::worker::*;
use forkyard_rpc::{HeadTimeouts, trace};
use forkyard_tls::Listener;

use super::commands;
use crate::error::Error;
use crate::guest::GuestClient;
use crate::reconcile::Runs;
use crate::run::Story;

pub async fn serve(listener: Listener, runs: Runs) -> Result<(), Error> {
    let routes = axum::Router::new().fallback(forward).with_state(runs);
    match forkyard_rpc::serve_http(listener, routes, HeadTimeouts::NODES).await {}
}

async fn forward(State(runs): State<Runs>, mut request: Request) -> Response {
    let trace = request.headers_mut().remove(trace::HEADER);
    let trace = trace.and_then(|header| header.to_str().ok()?.parse().ok());
    let is_command =
        request.uri().path() == START_PATH && !request.headers().contains_key(PORT_HEADER);
    let answered = match admit(&runs, request.headers_mut()).await {
        Ok((guest, story)) if is_command => commands::timed(&guest, &story, trace, request).await,
        Ok((guest, _)) => guest.send(request).await,
        Err(refusal) => Err(refusal),
    };
    answered.unwrap_or_else(|refusal| {
        (StatusCode::BAD_GATEWAY, [(REFUSAL_HEADER, refusal)]).into_response()
    })
}

/// Finds the request's run and checks its token. The headers that name the run are removed from the
/// request.
async fn admit(
    runs: &Runs,
    headers: &mut HeaderMap,
) -> Result<(Arc<GuestClient>, Story), &'static str> {
    let mut take = |name| Some(headers.remove(name)?.to_str().ok()?.to_owned());
    let sandbox = take(SANDBOX_HEADER).and_then(|id| id.parse().ok());
    let epoch = take(EPOCH_HEADER).and_then(|epoch| epoch.parse().ok()).map(Epoch);
    let token = take(TOKEN_HEADER).unwrap_or_default();
    let run = sandbox.zip(epoch).and_then(|(id, epoch)| runs.borrow().get(&id, epoch));
    let run = run.ok_or(REFUSAL_NO_RUN)?;
    if !run.token.admits(token.as_bytes()) {
        return Err(REFUSAL_BAD_TOKEN);
    }
    Ok((run.guest().await.ok_or(REFUSAL_NO_RUN)?, run.story.clone()))
}
