//! Brings a guest's answer back to the client.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::response::Response;
use forkyard_agent_protocol::envd::{Code, Position, RpcError, STREAM_CONTENT_TYPE, end_frame};
use forkyard_agent_protocol::link::AGENT_PORT;
use futures::{Stream, StreamExt, stream};
use http::StatusCode;
use http::header::CONTENT_TYPE;
use http_body_util::BodyExt;
use hyper::upgrade::OnUpgrade;

use super::upstream::{self, AttemptError};
use super::{confinement, refusal};
use crate::api_error::ApiError;
use crate::keyring::{self, Revocation};
use crate::locations::{LocationCache, SandboxLocation};

/// How long to wait for the reason for a lost answer. A worker takes less to record that a run has
/// failed.
pub const EXPLAIN_WITHIN: Duration = Duration::from_secs(3);

/// Prepares a guest's answer for the client. The guard `used` is kept until the answer has ended,
/// and `revocation` ends the answer early.
pub fn answer(
    mut response: Response,
    client: Option<OnUpgrade>,
    revocation: Option<Revocation>,
    locations: Arc<LocationCache>,
    location: SandboxLocation,
    port: u16,
    used: impl Send + 'static,
) -> Response {
    let client = client.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS);
    upstream::strip(response.headers_mut(), client.is_some());
    match port {
        AGENT_PORT => confinement::agent(response.headers_mut()),
        _ => confinement::preview(response.headers_mut()),
    }
    if let Some(client) = client {
        let worker = hyper::upgrade::on(&mut response);
        tokio::spawn(async move {
            let _used = used;
            let revoked = revocation.unwrap_or_default().cancelled_owned();
            forkyard_rpc::splice(client, worker, || async {}, revoked).await;
        });
        return response;
    }
    let is_rpc_stream = port == AGENT_PORT
        && response.headers().get(CONTENT_TYPE).is_some_and(|kind| kind == STREAM_CONTENT_TYPE);
    response.map(|mut body| {
        if let Some(revocation) = revocation.clone().filter(|_| !body.is_end_stream()) {
            body = Body::from_stream(broken_by(revocation, body));
        }
        if is_rpc_stream {
            let why = async move {
                match revocation.is_some_and(|it| it.is_cancelled()) {
                    true => keyring::revoked(),
                    false => why_interrupted(&locations, &location).await,
                }
            };
            body = Body::from_stream(explained(body, why));
        }
        Body::new(body.map_frame(move |frame| {
            let _used = &used;
            frame
        }))
    })
}

fn broken_by(revocation: Revocation, body: Body) -> impl Stream<Item = Result<Bytes, axum::Error>> {
    stream::try_unfold((body.into_data_stream(), revocation), |(mut chunks, revocation)| async {
        let chunk = revocation.run_until_cancelled(chunks.next()).await;
        let chunk = chunk.ok_or_else(|| axum::Error::new("its key was revoked"))?.transpose()?;
        Ok(chunk.map(|chunk| (chunk, (chunks, revocation))))
    })
}

async fn why_interrupted(locations: &LocationCache, location: &SandboxLocation) -> ApiError {
    match locations.recheck_run(location, EXPLAIN_WITHIN).await {
        // Callers of the older SDKs match these words.
        Some(Err(rejection)) => refusal::gone(rejection)
            .after("the sandbox was killed or reached its end of life during the request"),
        Some(Ok(now)) if !now.is_running() => refusal::paused(&now),
        Some(Ok(now)) if !now.continues(location) => refusal::run_replaced(&now),
        _ => refusal::attempt_failed(
            location,
            AGENT_PORT,
            &AttemptError::Broken("the stream was cut".into()),
        ),
    }
}

/// When a Connect stream breaks, ends it with an `unavailable` error that says why, which no client
/// can take for an exit code. Nothing can be added in the middle of a frame, so there the
/// connection breaks.
fn explained(
    body: Body,
    why: impl Future<Output = ApiError> + Send + 'static,
) -> impl Stream<Item = Result<Bytes, axum::Error>> {
    let state = (body.into_data_stream(), Position::default(), Box::pin(why));
    stream::unfold(Some(state), |state| async {
        let (mut chunks, mut position, why) = state?;
        Some(match chunks.next().await? {
            Ok(chunk) => {
                position.pass(&chunk);
                (Ok(chunk), Some((chunks, position, why)))
            }
            Err(_) if position.is_between_frames() => {
                let error = RpcError::new(Code::Unavailable, why.await.message());
                (end_frame(Some(error)).map_err(axum::Error::new), None)
            }
            Err(error) => (Err(error), None),
        })
    })
}
