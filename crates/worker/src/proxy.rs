//! Carries gateways' requests into guests.
//!
//! The token is checked here and goes no further, so no guest or snapshot ever holds one. What a
//! guest answers is streamed on with hyper's bounds on headers and buffers.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::uri::{Authority, Scheme};
use axum::http::{HeaderMap, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::serve::ListenerExt;
use forkyard_guest::link::AGENT_PORT;
use forkyard_model::Epoch;
use forkyard_net::Dialer;
use forkyard_rpc::worker::*;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt, stream};
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};

use crate::error::{Doing, Error};
use crate::reconcile::Runs;

const MAX_IDLE_CONNECTIONS: usize = 16;

/// A guest that is busy or waiting for pages can be slow to accept.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(60);

/// The HTTP way into one guest's agent.
pub struct Guest {
    client: Client<Connector, Body>,
    dialer: Dialer,
}

impl Guest {
    pub fn behind(dialer: Dialer) -> Self {
        let client = Client::builder(TokioExecutor::new())
            .pool_max_idle_per_host(MAX_IDLE_CONNECTIONS)
            .pool_timer(TokioTimer::new())
            .build(Connector(dialer.clone()));
        Self { client, dialer }
    }

    /// A guest that dies resets no connection, so its end is watched for. An error is a refusal.
    pub async fn send(&self, mut request: Request) -> Result<Response, &'static str> {
        let mut target = request.uri().clone().into_parts();
        target.scheme = Some(Scheme::HTTP);
        target.authority = Some(Authority::from_static("guest"));
        *request.uri_mut() = Uri::from_parts(target).map_err(|_| REFUSAL_NO_ANSWER)?;
        let response = tokio::select! {
            biased;
            () = self.dialer.ended() => return Err(REFUSAL_NO_RUN),
            response = self.client.request(request) => response.map_err(|_| REFUSAL_NO_ANSWER)?,
        };
        let dialer = self.dialer.clone();
        let ended = async move { dialer.ended().await };
        Ok(response.map(|body| Body::from_stream(broken_by(Body::new(body), ended))))
    }
}

/// Ends in an error if `ended` comes first, so that half a file never passes for the whole.
fn broken_by(
    body: Body,
    ended: impl Future<Output = ()> + Send + 'static,
) -> impl futures::Stream<Item = io::Result<axum::body::Bytes>> {
    let chunks = body.into_data_stream().map_err(io::Error::other).take_until(ended.boxed());
    stream::unfold(Some(chunks), |chunks| async {
        let mut chunks = chunks?;
        match chunks.next().await {
            Some(chunk) => Some((chunk, Some(chunks))),
            None => chunks.take_result().map(|()| (Err(io::Error::other("the run ended")), None)),
        }
    })
}

#[derive(Clone)]
struct Connector(Dialer);

impl tower::Service<Uri> for Connector {
    type Response = TokioIo<TcpStream>;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut std::task::Context) -> std::task::Poll<io::Result<()>> {
        std::task::Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Uri) -> Self::Future {
        let dialer = self.0.clone();
        let connect =
            async move { tokio::time::timeout(CONNECT_TIMEOUT, dialer.connect(AGENT_PORT)).await? };
        connect.map_ok(TokioIo::new).boxed()
    }
}

pub async fn serve(listener: TcpListener, runs: Runs) -> Result<(), Error> {
    let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
    let routes = axum::Router::new().fallback(forward).with_state(runs);
    axum::serve(listener, routes).await.doing("carry traffic into sandboxes")
}

async fn forward(State(runs): State<Runs>, mut request: Request) -> Response {
    let answered = match admit(&runs, request.headers_mut()).await {
        Ok(guest) => guest.send(request).await,
        Err(refusal) => Err(refusal),
    };
    match answered {
        Ok(mut response) => {
            let headers = response.headers_mut();
            headers.remove(REFUSAL_HEADER);
            headers.remove(header::CONNECTION);
            response
        }
        Err(refusal) => (StatusCode::BAD_GATEWAY, [(REFUSAL_HEADER, refusal)]).into_response(),
    }
}

/// Takes the headers that are for the host out of the request.
async fn admit(runs: &Runs, headers: &mut HeaderMap) -> Result<Arc<Guest>, &'static str> {
    let mut take = |name| Some(headers.remove(name)?.to_str().ok()?.to_owned());
    let sandbox = take(SANDBOX_HEADER).and_then(|id| id.parse().ok());
    let epoch = take(EPOCH_HEADER).and_then(|epoch| epoch.parse().ok()).map(Epoch);
    let token = take(TOKEN_HEADER).unwrap_or_default();
    let run = sandbox.zip(epoch).and_then(|(id, epoch)| runs.borrow().get(&id, epoch));
    let run = run.ok_or(REFUSAL_NO_RUN)?;
    if !run.token.admits(token.as_bytes()) {
        return Err(REFUSAL_BAD_TOKEN);
    }
    run.guest().await.ok_or(REFUSAL_NO_RUN)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_body_that_the_end_of_its_run_cuts_short_is_an_error() {
        let whole = broken_by(Body::from("all"), std::future::pending());
        assert_eq!(whole.try_collect::<Vec<_>>().await.unwrap(), ["all"]);

        let endless = Body::from_stream(stream::pending::<io::Result<String>>());
        let cut = broken_by(endless, async {}).try_collect::<Vec<_>>().await;
        assert_eq!(cut.unwrap_err().to_string(), "the run ended");
    }
}
