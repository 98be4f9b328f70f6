//! Serves HTTP/1.1 and HTTP/2 to clients, with or without TLS.

use std::convert::Infallible;
use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use axum::serve::{Listener, ListenerExt};
use forkyard_tls::Site;
use http::header::{COOKIE, HOST};
use http::{HeaderValue, Version};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto::Builder;
use hyper_util::service::TowerToHyperService;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpStream};

const PROBES: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(10));

const MAX_STREAMS: u32 = 1024;
const STREAM_WINDOW_BYTES: u32 = 512 << 10;
/// Browsers send large cookies to previews.
const MAX_HEAD_BYTES: u32 = 128 << 10;

pub async fn serve(listener: TcpListener, site: Option<Site>, app: Router) -> Infallible {
    let app = app.layer(axum::middleware::map_request(as_in_http1));
    match site {
        Some(site) => accept(site.listen(listener).tap_io(|tls| tune(tls.get_ref().0)), app).await,
        None => accept(listener.tap_io(|socket| tune(socket)), app).await,
    }
}

fn tune(socket: &TcpStream) {
    // Streamed output is many small writes, which Nagle's algorithm would hold back.
    _ = socket.set_nodelay(true);
    // Or a quiet WebSocket whose client has vanished would keep its sandbox in use for ever.
    _ = SockRef::from(socket).set_tcp_keepalive(&PROBES);
}

/// Extended CONNECT is not offered, so a client opens its WebSockets over HTTP/1.1.
async fn accept(mut listener: impl Listener, app: Router) -> Infallible {
    let mut http = Builder::new(TokioExecutor::new());
    (http.http2())
        .max_concurrent_streams(MAX_STREAMS)
        .max_header_list_size(MAX_HEAD_BYTES)
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        // Or an upload to a guest that does not read would stop those to other sandboxes.
        .initial_connection_window_size(MAX_STREAMS * STREAM_WINDOW_BYTES);
    loop {
        let io = TokioIo::new(listener.accept().await.0);
        let (http, app) = (http.clone(), TowerToHyperService::new(app.clone()));
        tokio::spawn(async move { _ = http.serve_connection_with_upgrades(io, app).await });
    }
}

/// HTTP/2 has the host in `:authority` and may split the cookies, and guests speak HTTP/1.1.
async fn as_in_http1(mut request: Request) -> Request {
    if request.version() != Version::HTTP_2 {
        return request;
    }
    if let Some(host) = request.uri().authority().and_then(|it| it.as_str().parse().ok()) {
        request.headers_mut().insert(HOST, host);
    }
    let cookies: Vec<_> =
        request.headers().get_all(COOKIE).iter().map(|it| it.as_bytes()).collect();
    if cookies.len() > 1
        && let Ok(joined) = HeaderValue::from_bytes(&cookies.join(&b"; "[..]))
    {
        request.headers_mut().insert(COOKIE, joined);
    }
    request
}
