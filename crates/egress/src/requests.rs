//! HTTP/1 between a guest and one site, a request at a time.
//!
//! Each request is parsed and written afresh, and must name the site that the connection was made
//! for. Bodies stream, and a redirect goes back to the guest, which makes a new connection to follow
//! it. So a header reaches only the server that has proved the rule's name.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use http::header::{CONNECTION, CONTENT_LENGTH, HOST, TRANSFER_ENCODING, UPGRADE};
use http::uri::Authority;
use http::{HeaderValue, Request, Response, StatusCode, Uri};
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1::{self as client, SendRequest};
use hyper::server::conn::http1 as server;
use hyper::service::service_fn;
use hyper::upgrade::{self, OnUpgrade};
use hyper_util::rt::TokioIo;
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use crate::connection::{Stream, splice};
use crate::policy::plain_name;
use crate::session::Session;
use crate::stats;

/// The size of each side's buffer, which also bounds the head of a request or an answer.
const BUFFER_BYTES: usize = 64 << 10;
/// `TRACE` and `TRACK` would send the added headers back, and `CONNECT` would lead elsewhere.
const REFUSED_METHODS: [&str; 3] = ["TRACE", "TRACK", "CONNECT"];

type Answer = Response<Either<Incoming, Full<Bytes>>>;
type Rejection = (StatusCode, String);

pub struct Relay {
    session: Arc<Session>,
    name: String,
    port: u16,
    adds_headers: bool,
}

/// The connection to the server. It is locked from when a request is taken until the head of its
/// answer has come.
struct Upstream {
    sender: Result<SendRequest<Incoming>, String>,
    /// The guest's side and the server's, once they have agreed on another protocol.
    upgrade: Option<(OnUpgrade, OnUpgrade)>,
}

impl Relay {
    pub fn new(session: Arc<Session>, name: &str, port: u16, adds_headers: bool) -> Arc<Self> {
        Arc::new(Self { session, name: name.to_owned(), port, adds_headers })
    }

    pub async fn run(
        self: Arc<Self>,
        guest: impl Stream,
        server: io::Result<impl Stream>,
    ) -> io::Result<()> {
        let (sender, connection) = match server {
            Ok(server) => {
                let mut builder = client::Builder::new();
                builder.preserve_header_case(true).max_buf_size(BUFFER_BYTES);
                let made = builder.handshake(TokioIo::new(server)).await;
                made.map(|(sender, it)| (Ok(sender), Some(it))).map_err(io::Error::other)?
            }
            Err(error) => (Err(format!("no trusted connection to {}: {error}", self.name)), None),
        };
        let upstream = Arc::new(Mutex::new(Upstream { sender, upgrade: None }));
        let server_closed = CancellationToken::new();
        let drive_server = async {
            if let Some(connection) = connection {
                _ = connection.with_upgrades().await;
                if upstream.lock().await.upgrade.is_none() {
                    server_closed.cancel();
                }
            }
            std::future::pending().await
        };
        tokio::select! {
            served = self.serve(guest, upstream.clone(), &server_closed) => served,
            never = drive_server => never,
        }
    }

    async fn serve(
        self: Arc<Self>,
        guest: impl Stream,
        upstream: Arc<Mutex<Upstream>>,
        server_closed: &CancellationToken,
    ) -> io::Result<()> {
        let shared = upstream.clone();
        let service = service_fn(move |request| self.clone().forward(request, shared.clone()));
        let mut builder = server::Builder::new();
        builder.preserve_header_case(true).auto_date_header(false).max_buf_size(BUFFER_BYTES);
        let connection = builder.serve_connection(TokioIo::new(guest), service).with_upgrades();
        let mut connection = std::pin::pin!(connection);
        let served = match server_closed.run_until_cancelled(connection.as_mut()).await {
            Some(served) => served,
            None => {
                connection.as_mut().graceful_shutdown();
                connection.await
            }
        };
        served.map_err(io::Error::other)?;

        let Some((guest, server)) = upstream.lock().await.upgrade.take() else { return Ok(()) };
        let (guest, server) = tokio::try_join!(guest, server).map_err(io::Error::other)?;
        splice(&mut TokioIo::new(guest), &mut TokioIo::new(server)).await
    }

    /// Sends one request on. If the server fails, so does the guest's connection, as it would with
    /// nothing in between.
    async fn forward(
        self: Arc<Self>,
        mut request: Request<Incoming>,
        upstream: Arc<Mutex<Upstream>>,
    ) -> hyper::Result<Answer> {
        let mut upstream = upstream.lock().await;
        let sender = match &mut upstream.sender {
            Ok(sender) => sender,
            Err(why) => return Ok(reject((StatusCode::BAD_GATEWAY, why.clone()))),
        };
        sender.ready().await?;
        if let Err(rejection) = self.prepare(&mut request) {
            return Ok(reject(rejection));
        }
        let upgrading = request.headers().contains_key(UPGRADE).then(|| upgrade::on(&mut request));
        let mut response = sender.send_request(request).await?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            upstream.upgrade = upgrading.map(|guest| (guest, upgrade::on(&mut response)));
        }
        Ok(response.map(Either::Left))
    }

    fn prepare(&self, request: &mut Request<Incoming>) -> Result<(), Rejection> {
        let method = request.method().as_str();
        if REFUSED_METHODS.iter().any(|refused| refused.eq_ignore_ascii_case(method)) {
            return Err((StatusCode::METHOD_NOT_ALLOWED, format!("{method} is not passed on")));
        }
        if !self.is_named_by(request) {
            let why =
                format!("this connection is for {}, and the request names another", self.name);
            return Err((StatusCode::MISDIRECTED_REQUEST, why));
        }
        if let Some(path) = request.uri().path_and_query() {
            *request.uri_mut() = Uri::from(path.clone());
        }
        let headers = request.headers_mut();
        if headers.contains_key(TRANSFER_ENCODING) {
            headers.remove(CONTENT_LENGTH);
        }
        // An upgrade to HTTP/2 or TLS would carry requests that are not checked.
        let is_http = |to: &HeaderValue| {
            let to = String::from_utf8_lossy(to.as_bytes()).to_ascii_lowercase();
            ["h2", "http", "tls"].iter().any(|protocol| to.contains(protocol))
        };
        if headers.get_all(UPGRADE).iter().any(is_http) {
            headers.remove(UPGRADE);
        }
        if self.adds_headers {
            let added = self.session.policy().headers.apply(&self.name, headers);
            added.map_err(|missing| (StatusCode::BAD_GATEWAY, missing.to_string()))?;
            metrics::counter!(stats::REQUESTS).increment(1);
        }
        Ok(())
    }

    fn is_named_by(&self, request: &Request<Incoming>) -> bool {
        let is_ours = |site: &Authority| {
            let port = site.as_str().strip_prefix(site.host());
            plain_name(site.host()).is_some_and(|name| name == self.name)
                && port.is_some_and(|port| port.is_empty() || port == format!(":{}", self.port))
        };
        let hosts: Vec<_> = request.headers().get_all(HOST).iter().collect();
        let [host] = hosts[..] else { return false };
        Authority::try_from(host.as_bytes()).is_ok_and(|host| is_ours(&host))
            && request.uri().authority().is_none_or(is_ours)
    }
}

fn reject((status, why): Rejection) -> Answer {
    let mut response = Response::new(Either::Right(format!("forkyard: {why}\n").into()));
    *response.status_mut() = status;
    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    response
}
