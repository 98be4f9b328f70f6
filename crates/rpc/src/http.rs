//! Serves HTTP that carries traffic into sandboxes, with a bound on what each connection buffers.

use std::convert::Infallible;

use axum::Router;
use axum::serve::Listener;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto::Builder;
use hyper_util::service::TowerToHyperService;

/// For a head, and for what an HTTP/1.1 connection or an HTTP/2 stream has yet to send.
pub const HTTP_BUFFER_BYTES: usize = 128 << 10;

const MAX_STREAMS: u32 = 1024;
const STREAM_WINDOW_BYTES: u32 = 512 << 10;

/// Extended CONNECT is not offered, so a client opens its WebSockets over HTTP/1.1.
pub async fn serve_http(mut listener: impl Listener, app: Router) -> Infallible {
    let mut http = Builder::new(TokioExecutor::new());
    http.http1().max_buf_size(HTTP_BUFFER_BYTES);
    (http.http2())
        .max_concurrent_streams(MAX_STREAMS)
        .max_header_list_size(HTTP_BUFFER_BYTES as u32)
        .max_send_buf_size(HTTP_BUFFER_BYTES)
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        // Or an upload to a guest that does not read would stop those to other sandboxes.
        .initial_connection_window_size(MAX_STREAMS * STREAM_WINDOW_BYTES);
    loop {
        let io = TokioIo::new(listener.accept().await.0);
        let (http, app) = (http.clone(), TowerToHyperService::new(app.clone()));
        tokio::spawn(async move { _ = http.serve_connection_with_upgrades(io, app).await });
    }
}
