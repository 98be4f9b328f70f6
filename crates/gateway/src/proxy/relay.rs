//! Brings a guest's answer back to the client.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::response::Response;
use forkyard_guest::envd::STREAM_CONTENT_TYPE;
use forkyard_guest::link::AGENT_PORT;
use futures::{Stream, StreamExt, stream};
use http::StatusCode;
use http::header::CONTENT_TYPE;
use http_body_util::BodyExt;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use serde_json::json;

use super::delivery::fate;
use super::hop::{self, Miss};
use super::refusal;
use crate::api_error::ApiError;
use crate::routes::{Route, Routes};

/// Longer than a worker takes to record that a run has failed.
pub const EXPLAIN_WITHIN: Duration = Duration::from_secs(3);

const FRAME_HEADER_BYTES: usize = 5;
const END_FLAG: u8 = 2;

/// `used` is held until the answer has ended.
pub fn answer(
    mut response: Response,
    client: Option<OnUpgrade>,
    routes: Arc<Routes>,
    route: Route,
    port: u16,
    used: impl Send + 'static,
) -> Response {
    let client = client.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS);
    hop::strip(response.headers_mut(), client.is_some());
    if let Some(client) = client {
        let worker = hyper::upgrade::on(&mut response);
        tokio::spawn(async move {
            let _used = used;
            let (client, worker) = tokio::try_join!(client, worker).ok()?;
            let (mut client, mut worker) = (TokioIo::new(client), TokioIo::new(worker));
            tokio::io::copy_bidirectional(&mut client, &mut worker).await.ok()
        });
        return response;
    }
    let is_rpc_stream = port == AGENT_PORT
        && response.headers().get(CONTENT_TYPE).is_some_and(|kind| kind == STREAM_CONTENT_TYPE);
    response.map(|mut body| {
        if is_rpc_stream {
            body =
                Body::from_stream(explained(body, async move { why_cut(&routes, &route).await }));
        }
        Body::new(body.map_frame(move |frame| {
            let _used = &used;
            frame
        }))
    })
}

async fn why_cut(routes: &Routes, route: &Route) -> ApiError {
    match fate(routes, route, EXPLAIN_WITHIN).await {
        // Callers of the older SDKs match these words.
        Some(Err(rejection)) => refusal::gone(rejection)
            .after("the sandbox was killed or reached its end of life during the request"),
        Some(Ok(now)) if !now.is_running() => refusal::paused(&now),
        Some(Ok(now)) if !now.continues(route) => refusal::rolled_over(&now),
        _ => refusal::missed(route, AGENT_PORT, &Miss::Broken("the stream was cut".into())),
    }
}

/// Ends a Connect stream that breaks with an `unavailable` error that says why, which no client can
/// take for an exit code. In the middle of a frame nothing can be added, so the connection breaks.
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
            Err(_) if position.takes_a_frame() => (Ok(end_frame(&why.await)), None),
            Err(error) => (Err(error), None),
        })
    })
}

fn end_frame(why: &ApiError) -> Bytes {
    let mut error = json!(why);
    error["code"] = "unavailable".into();
    let end = json!({"error": error}).to_string();
    [&[END_FLAG][..], &(end.len() as u32).to_be_bytes(), end.as_bytes()].concat().into()
}

/// Where a stream is among its frames, without holding any.
#[derive(Default)]
struct Position {
    header: Vec<u8>,
    payload_left: usize,
    ended: bool,
}

impl Position {
    fn pass(&mut self, mut bytes: &[u8]) {
        loop {
            let skipped = self.payload_left.min(bytes.len());
            self.payload_left -= skipped;
            let Some((&byte, rest)) = bytes[skipped..].split_first() else { return };
            bytes = rest;
            self.header.push(byte);
            if let Some(&[flags, length @ ..]) = self.header.first_chunk::<FRAME_HEADER_BYTES>() {
                self.payload_left = u32::from_be_bytes(length) as usize;
                self.ended |= flags == END_FLAG;
                self.header.clear();
            }
        }
    }

    fn takes_a_frame(&self) -> bool {
        self.header.is_empty() && self.payload_left == 0 && !self.ended
    }
}

#[cfg(test)]
mod tests {
    use forkyard_guest::envd::{end_frame, frame};

    use super::*;

    #[test]
    fn a_frame_can_be_added_only_between_frames_and_before_the_end() {
        let message = frame(&"hello").unwrap();
        let wire = [&message[..], &message, &end_frame(None).unwrap()].concat();
        for cut in 0..=wire.len() {
            for chunk_bytes in [1, 7, 100] {
                let mut position = Position::default();
                wire[..cut].chunks(chunk_bytes).for_each(|chunk| position.pass(chunk));
                let between = [0, message.len(), 2 * message.len()].contains(&cut);
                assert_eq!(position.takes_a_frame(), between, "{cut}");
            }
        }
    }
}
