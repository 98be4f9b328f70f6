//! Serves HTTP, with bounds on what a connection buffers and on how long it may go without a request.

mod activity;
mod splice;

use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use axum::Router;
use axum::serve::Listener;
use futures::TryFutureExt;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto::Builder;
use tokio::io::{AsyncRead, AsyncWrite};
use tower::ServiceExt;

use activity::Activity;
pub use splice::splice;

/// The limit on a request's head, and on what an HTTP/1.1 connection or an HTTP/2 stream has yet to
/// send.
pub const HTTP_BUFFER_BYTES: usize = 128 << 10;

const MAX_STREAMS: u32 = 1024;
const STREAM_WINDOW_BYTES: u32 = 512 << 10;

/// How long a connection may take to bring the whole head of a request, while it has no other.
#[derive(Clone, Copy)]
pub struct HeadTimeouts {
    first: Duration,
    next: Duration,
}

impl HeadTimeouts {
    /// The timeouts for a port that anyone can reach. They outlast the 60 s for which most load
    /// balancers keep an idle connection, so that the balancer is the one to close it.
    pub const CLIENTS: Self =
        Self { first: Duration::from_secs(20), next: Duration::from_secs(75) };
    /// The timeouts for peers that have shown a certificate. They outlast the hour for which a
    /// gateway keeps a connection to a worker ready, used or not.
    pub const NODES: Self =
        Self { first: Duration::from_secs(3900), next: Duration::from_secs(3900) };
}

/// How long a peer has to react to the notice that its connection is being closed.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(5);

/// Serves HTTP/1.1 and HTTP/2. Extended CONNECT is not offered, so a client opens its WebSockets
/// over HTTP/1.1.
pub async fn serve_http(
    mut listener: impl Listener,
    app: Router,
    timeouts: HeadTimeouts,
) -> Infallible {
    let mut http = Builder::new(TokioExecutor::new());
    http.http1().max_buf_size(HTTP_BUFFER_BYTES);
    (http.http2())
        .max_concurrent_streams(MAX_STREAMS)
        .max_header_list_size(HTTP_BUFFER_BYTES as u32)
        .max_send_buf_size(HTTP_BUFFER_BYTES)
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        // With a smaller window, an upload to a guest that does not read would stop the uploads to
        // other sandboxes.
        .initial_connection_window_size(MAX_STREAMS * STREAM_WINDOW_BYTES);
    loop {
        let io = listener.accept().await.0;
        tokio::spawn(serve_connection(http.clone(), io, app.clone(), (), timeouts));
    }
}

/// Serves one connection, whose requests all have `peer` among their extensions.
///
/// hyper's own timeout covers neither HTTP/2 nor the bytes that tell the two versions apart.
pub(crate) async fn serve_connection(
    http: Builder<TokioExecutor>,
    io: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    app: Router,
    peer: impl Clone + Send + Sync + 'static,
    timeouts: HeadTimeouts,
) {
    let activity = Activity::default();
    let service = service_fn(|mut request: hyper::Request<hyper::body::Incoming>| {
        request.extensions_mut().insert(peer.clone());
        let exchange = activity.begin();
        app.clone().oneshot(request).map_ok(|answer| answer.map(|body| exchange.until_sent(body)))
    });
    let mut connection = pin!(http.serve_connection_with_upgrades(TokioIo::new(io), service));
    tokio::select! {
        biased;
        _ = connection.as_mut() => return,
        () = activity.idle_for(timeouts.first, timeouts.next) => {}
    }
    // A request that was on its way may still be answered.
    connection.as_mut().graceful_shutdown();
    tokio::select! {
        biased;
        _ = connection => {}
        () = activity.idle_for(SHUTDOWN_GRACE, SHUTDOWN_GRACE) => {}
    }
}

#[cfg(test)]
mod tests;
