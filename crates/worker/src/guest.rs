//! The HTTP client for one guest. Every request and answer that it carries ends when the run does.

mod connector;
mod interim;

use std::error::Error;
use std::io;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::Request;
use axum::http::uri::Scheme;
use axum::http::{HeaderMap, HeaderValue, StatusCode, Uri, Version, header};
use axum::response::Response;
use forkyard_agent_protocol::link::AGENT_PORT;
use forkyard_net::Dialer;
use forkyard_rpc::worker::*;
use forkyard_rpc::{HTTP_BUFFER_BYTES, splice};
use futures::{FutureExt, Stream, StreamExt, TryStreamExt, stream};
use hyper::upgrade::OnUpgrade;
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use tokio::sync::watch;

use self::connector::{Connector, Dial, Refused};
use self::interim::too_many_interim_answers;
use crate::control::gate::Gate;

/// Connections to the agent and to ports are counted apart, so that visitors to a public preview
/// cannot keep commands out. Together they are within what the agent accepts.
const MAX_AGENT_CONNECTIONS: usize = 3072;
const MAX_PORT_CONNECTIONS: usize = 1024;
/// The most idle connections that are kept for each port.
const MAX_IDLE_CONNECTIONS: usize = 16;

const AGENT_IDLE_TIMEOUT: Duration = Duration::from_secs(90);
/// This is under the 5 s of Node and Uvicorn, so that no request is sent just as its server hangs
/// up.
const PORT_IDLE_TIMEOUT: Duration = Duration::from_secs(4);

/// This is half of what a gateway accepts, so that a head which a worker passes on always fits.
const BUFFER_BYTES: usize = HTTP_BUFFER_BYTES / 2;

pub struct GuestClient<D = Dialer> {
    agent: Client<Connector<D>, Body>,
    ports: Client<Connector<D>, Body>,
    dialer: D,
    muted: watch::Sender<bool>,
    gate: Gate,
}

impl<D: Dial> GuestClient<D> {
    /// While `gate` is shut, the guest's answers wait as if it were muted.
    pub fn behind(dialer: D, gate: Gate) -> Self {
        Self { gate, ..Self::with_port_limit(dialer, MAX_PORT_CONNECTIONS) }
    }

    fn with_port_limit(dialer: D, port_connections: usize) -> Self {
        let client = |connections, idle_timeout| {
            Client::builder(TokioExecutor::new())
                .http1_max_buf_size(BUFFER_BYTES)
                .pool_max_idle_per_host(MAX_IDLE_CONNECTIONS)
                .pool_idle_timeout(idle_timeout)
                .pool_timer(TokioTimer::new())
                .build(Connector::new(dialer.clone(), connections))
        };
        let agent = client(MAX_AGENT_CONNECTIONS, AGENT_IDLE_TIMEOUT);
        let ports = client(port_connections, PORT_IDLE_TIMEOUT);
        Self { agent, ports, dialer, muted: watch::Sender::new(false), gate: Gate::default() }
    }

    /// While the guest is muted, its answers wait, including those that it has begun.
    pub fn mute(&self, muted: bool) {
        self.muted.send_replace(muted);
    }

    /// Sends to the port in `PORT_HEADER`, or else to the agent. An error is a refusal.
    pub async fn send(&self, mut request: Request) -> Result<Response, &'static str> {
        let port = address(&mut request).ok_or(REFUSAL_PORT_CLOSED)?;
        let caller = request.extensions_mut().remove::<OnUpgrade>();
        let client = if port == AGENT_PORT { &self.agent } else { &self.ports };
        if self.has_ended() {
            return Err(REFUSAL_NO_RUN);
        }
        let muted = (self.muted.subscribe(), self.gate.clone());
        let interim_flood = too_many_interim_answers(&mut request);
        let answer = client.request(request).then(|answer| once_unmuted(muted.clone(), answer));
        let mut response = tokio::select! {
            biased;
            response = answer => response.map_err(|error| self.refusal(&error))?,
            // A refusal of "no run" would have the gateway repeat a request that the guest may have
            // acted on.
            () = self.dialer.ended() => return Err(REFUSAL_NO_ANSWER),
            () = interim_flood => return Err(REFUSAL_NO_ANSWER),
        };
        // Under HTTP/1.0, a body that was cut short would look whole.
        *response.version_mut() = Version::HTTP_11;
        response.headers_mut().remove(REFUSAL_HEADER);
        let dialer = self.dialer.clone();
        let ended = async move { dialer.ended().await };
        reframe(response.headers_mut());
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
            let caller = caller.ok_or(REFUSAL_NO_ANSWER)?;
            let gate = move || once_unmuted(muted.clone(), ());
            tokio::spawn(splice(caller, hyper::upgrade::on(&mut response), gate, ended));
            return Ok(response.map(|_| Body::empty()));
        }
        Ok(response.map(|body| {
            let chunks = Body::new(body).into_data_stream();
            let chunks = chunks.then(move |chunk| once_unmuted(muted.clone(), chunk)).boxed();
            Body::from_stream(fail_if_ended(chunks, ended))
        }))
    }

    fn has_ended(&self) -> bool {
        self.dialer.ended().now_or_never().is_some()
    }

    fn refusal(&self, error: &hyper_util::client::legacy::Error) -> &'static str {
        match error.source().and_then(|cause| cause.downcast_ref()) {
            Some(Refused(_)) if self.has_ended() => REFUSAL_NO_RUN,
            Some(Refused(refusal)) => refusal,
            None => REFUSAL_NO_ANSWER,
        }
    }
}

/// Moves the port into the URI, by which connections are pooled.
fn address(request: &mut Request) -> Option<u16> {
    let port = match request.headers_mut().remove(PORT_HEADER) {
        Some(port) => port.to_str().ok()?.parse().ok()?,
        None => AGENT_PORT,
    };
    // The gateway is asked for the body as soon as the guest is connected.
    request.headers_mut().remove(header::EXPECT);
    let mut target = request.uri().clone().into_parts();
    target.scheme = Some(Scheme::HTTP);
    target.authority = Some(format!("localhost:{port}").parse().ok()?);
    *request.uri_mut() = Uri::from_parts(target).ok()?;
    Some(port)
}

/// The connection to the gateway carries other sandboxes' answers too, so the guest has no say in
/// where this one ends, beyond the one length that it was read by.
fn reframe(headers: &mut HeaderMap) {
    headers.remove(header::CONNECTION);
    let is_encoded = headers.remove(header::TRANSFER_ENCODING).is_some();
    let length = headers.remove(header::CONTENT_LENGTH).filter(|_| !is_encoded);
    if let Some(length) = length.and_then(|length| length.to_str().ok()?.parse::<u64>().ok()) {
        headers.insert(header::CONTENT_LENGTH, length.into());
    }
}

async fn once_unmuted<T>((mut muted, gate): (watch::Receiver<bool>, Gate), answer: T) -> T {
    if muted.wait_for(|muted| !muted).await.is_err() {
        // The run has ended muted.
        std::future::pending().await
    }
    gate.open().await;
    answer
}

/// Ends in an error if `ended` comes first, so that half a file never passes for the whole.
fn fail_if_ended(
    chunks: impl Stream<Item = Result<Bytes, axum::Error>> + Unpin,
    ended: impl Future<Output = ()> + Send + 'static,
) -> impl Stream<Item = io::Result<Bytes>> {
    let chunks = chunks.map_err(io::Error::other).take_until(ended.boxed());
    stream::unfold(Some(chunks), |chunks| async {
        let mut chunks = chunks?;
        match chunks.next().await {
            Some(chunk) => Some((chunk, Some(chunks))),
            None => chunks.take_result().map(|()| (Err(io::Error::other("the run ended")), None)),
        }
    })
}

#[cfg(test)]
mod tests;
