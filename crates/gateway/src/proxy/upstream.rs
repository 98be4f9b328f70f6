//! One attempt to pass a request to a worker.

use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::response::Response;
use forkyard_agent_protocol::link::AGENT_PORT;
use forkyard_model::WorkerName;
use forkyard_rpc::worker::*;
use forkyard_rpc::{HTTP_BUFFER_BYTES, MAX_KNOWN_WORKERS, chain, trace};
use forkyard_tls::{Connector, Credentials, Expected};
use http::header::{CONNECTION, UPGRADE};
use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderValue, Method, Uri};
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use lru::LruCache;
use parking_lot::Mutex;

use super::replay::ReplayableBody;
use crate::locations::SandboxLocation;

/// Headers with this prefix pass only between nodes.
const INTERNAL_PREFIX: &str = "forkyard-";
const HOP_BY_HOP: [&str; 10] = [
    "connection",
    "expect",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_IDLE_PER_WORKER: usize = 256;
/// Idle connections are kept long, so that the first command after a fork needs no TLS handshake.
const KEEP_IDLE_FOR: Duration = Duration::from_secs(3600);

/// A client's request, in the form that every attempt sends.
pub struct OutboundRequest {
    pub method: Method,
    pub path: PathAndQuery,
    pub headers: HeaderMap,
    pub body: ReplayableBody,
    pub port: u16,
    pub token: String,
}

/// Why an attempt brought no answer from the guest.
pub enum AttemptError {
    /// The worker has no such run. The guest has not seen the request.
    NoRun,
    /// No connection to the worker could be made. The guest has not seen the request.
    Unreachable(String),
    PortClosed,
    Busy,
    BadToken,
    /// The worker got no answer from the guest, which may have acted on the request.
    NoAnswer,
    /// The connection to the worker broke. The guest may have acted on the request.
    Broken(String),
}

/// An HTTP client for each worker. Each has its own pool, since a connection was checked to lead to
/// that one worker. The connections are HTTP/1.1, so that a guest which does not read delays no
/// other guest's traffic.
pub struct WorkerClients {
    credentials: Credentials,
    clients: Mutex<LruCache<WorkerName, Client<Connector, Body>>>,
}

impl WorkerClients {
    pub fn new(credentials: Credentials) -> Self {
        Self { credentials, clients: Mutex::new(LruCache::new(MAX_KNOWN_WORKERS)) }
    }

    fn client(&self, worker: &WorkerName) -> Client<Connector, Body> {
        let open = || {
            let expected = Expected::Worker(worker.clone());
            Client::builder(TokioExecutor::new())
                .http1_max_buf_size(HTTP_BUFFER_BYTES)
                .pool_timer(TokioTimer::new())
                .pool_idle_timeout(KEEP_IDLE_FOR)
                .pool_max_idle_per_host(MAX_IDLE_PER_WORKER)
                .build(Connector::new(&self.credentials, expected, CONNECT_TIMEOUT))
        };
        self.clients.lock().get_or_insert_ref(worker, open).clone()
    }

    pub async fn attempt(
        &self,
        location: &SandboxLocation,
        outbound: &OutboundRequest,
    ) -> Result<Response, AttemptError> {
        let mut request = address(location, outbound).map_err(|error| {
            let address = &location.located().addresses.proxy;
            AttemptError::Unreachable(format!(
                "it advertises {address:?}, not a host:port: {error}"
            ))
        })?;
        let gate = outbound.body.attach(&mut request);
        let response = self.client(&location.worker).request(request).await.map_err(|error| {
            if error.is_connect() {
                AttemptError::Unreachable(chain(&error))
            } else {
                AttemptError::Broken(chain(&error))
            }
        })?;
        match response.headers().get(REFUSAL_HEADER).map(|why| why.to_str().unwrap_or_default()) {
            None => {
                gate.open();
                Ok(response.map(Body::new))
            }
            Some(REFUSAL_NO_RUN) => Err(AttemptError::NoRun),
            Some(REFUSAL_PORT_CLOSED) => Err(AttemptError::PortClosed),
            Some(REFUSAL_BUSY) => Err(AttemptError::Busy),
            Some(REFUSAL_BAD_TOKEN) => Err(AttemptError::BadToken),
            Some(_) => Err(AttemptError::NoAnswer),
        }
    }
}

fn address(location: &SandboxLocation, outbound: &OutboundRequest) -> http::Result<Request> {
    let uri = Uri::builder().scheme("http").authority(&*location.located().addresses.proxy);
    let uri = uri.path_and_query(outbound.path.clone()).build()?;
    let mut request = Request::builder().method(&outbound.method).uri(uri);
    if let Some(headers) = request.headers_mut() {
        headers.clone_from(&outbound.headers);
    }
    if outbound.port != AGENT_PORT {
        request = request.header(PORT_HEADER, outbound.port);
    }
    if let Some(trace) = trace::current() {
        request = request.header(trace::HEADER, trace.to_string());
    }
    request
        .header(SANDBOX_HEADER, location.id.as_str())
        .header(EPOCH_HEADER, location.epoch.0)
        .header(TOKEN_HEADER, &outbound.token)
        .body(Body::empty())
}

/// Removes the hop-by-hop headers, and those that are for nodes. With `upgrading`, the upgrade's
/// headers stay, since each hop makes the same upgrade.
pub fn strip(headers: &mut HeaderMap, upgrading: bool) {
    let protocol = headers.get(UPGRADE).filter(|_| upgrading).cloned();
    let listed = headers.get_all(CONNECTION).iter().filter_map(|value| value.to_str().ok());
    let listed = listed.flat_map(|names| names.split(',')).map(str::trim);
    let internal = headers.keys().map(|name| name.as_str());
    let internal = internal.filter(|name| name.starts_with(INTERNAL_PREFIX));
    let unwanted: Vec<_> = listed.chain(internal).map(str::to_owned).collect();
    for name in unwanted.iter().map(String::as_str).chain(HOP_BY_HOP) {
        headers.remove(name);
    }
    if let Some(protocol) = protocol {
        headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
        headers.insert(UPGRADE, protocol);
    }
}
