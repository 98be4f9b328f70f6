//! Serves HTTP/1.1 and HTTP/2 to clients, with or without TLS.

use std::convert::Infallible;
use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use axum::middleware::map_request;
use axum::serve::ListenerExt;
use forkyard_rpc::{HeadTimeouts, serve_http};
use forkyard_tls::Site;
use http::header::{COOKIE, HOST};
use http::{HeaderValue, Version};
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpStream};

const PROBES: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(10));

pub async fn serve(listener: TcpListener, site: Option<Site>, app: Router) -> Infallible {
    let app = app.layer(map_request(as_in_http1));
    match site {
        Some(site) => {
            let listener = site.listen(listener).tap_io(|tls| tune(tls.get_ref().0));
            serve_http(listener, app.layer(map_request(as_https)), HeadTimeouts::CLIENTS).await
        }
        None => {
            serve_http(listener.tap_io(|socket| tune(socket)), app, HeadTimeouts::CLIENTS).await
        }
    }
}

fn tune(socket: &TcpStream) {
    // Streamed output is many small writes, which Nagle's algorithm would delay.
    _ = socket.set_nodelay(true);
    // Without keepalive, a quiet WebSocket whose client has vanished would keep its sandbox in use
    // for ever.
    _ = SockRef::from(socket).set_tcp_keepalive(&PROBES);
}

/// Marks a request as HTTPS. A guest's server receives plain HTTP, and needs the client's scheme
/// for the URLs that it gives out.
async fn as_https(mut request: Request) -> Request {
    request.headers_mut().insert("x-forwarded-proto", HeaderValue::from_static("https"));
    request
}

/// Rewrites an HTTP/2 request's headers for guests, which speak HTTP/1.1. HTTP/2 has the host in
/// `:authority`, and may split the cookies.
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
