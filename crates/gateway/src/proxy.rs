//! Carries commands and files between clients and workers. Bodies pass through chunk by chunk, each
//! side reading only as fast as the other writes.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use forkyard_guest::link::AGENT_PORT;
use forkyard_model::SandboxId;
use forkyard_rpc::worker::{
    EPOCH_HEADER, REFUSAL_BAD_TOKEN, REFUSAL_HEADER, REFUSAL_NO_RUN, SANDBOX_HEADER,
};
use forkyard_rpc::{ControlError, chain};
use http::header::CONNECTION;
use http::{HeaderMap, StatusCode};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};

use crate::api_error::ApiError;
use crate::e2b::API_KEY_HEADER;
use crate::measure;
use crate::routes::{Route, Routes};

const ID_HEADER: &str = "e2b-sandbox-id";
const PORT_HEADER: &str = "e2b-sandbox-port";

/// Headers with this prefix pass between nodes alone.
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
/// A command may be silent for hours, so only TCP's probes can tell that its worker has vanished.
const PROBE_EVERY: Duration = Duration::from_secs(5);
const PROBES: u32 = 4;
const MAX_IDLE_PER_WORKER: usize = 256;

pub struct Proxy {
    routes: Arc<Routes>,
    client: Client<HttpConnector, Body>,
}

/// Takes every request that names a sandbox, whatever its path.
pub async fn intercept(State(proxy): State<Arc<Proxy>>, request: Request, next: Next) -> Response {
    if !request.headers().contains_key(ID_HEADER) {
        return next.run(request).await;
    }
    let method = request.method().clone();
    let response = proxy.forward(request).await.into_response();
    measure::answered(&method, "proxy", response.status());
    response
}

impl Proxy {
    pub fn new(routes: Arc<Routes>) -> Self {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
        connector.set_keepalive(Some(PROBE_EVERY));
        connector.set_keepalive_interval(Some(PROBE_EVERY));
        connector.set_keepalive_retries(Some(PROBES));
        let client = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_max_idle_per_host(MAX_IDLE_PER_WORKER)
            .build(connector);
        Self { routes, client }
    }

    async fn forward(&self, request: Request) -> Result<Response, ApiError> {
        let id = addressee(request.headers())?;
        let route = self.routes.find(&id).await.map_err(|error| match error {
            ControlError::Rejected(rejection) => bad_gateway(rejection),
            error => ApiError::new(StatusCode::SERVICE_UNAVAILABLE, error),
        })?;
        let mut response = match self.client.request(readdress(request, &id, &route)?).await {
            Ok(response) => response,
            Err(error) => return Err(self.unreachable(&id, &route, &error).await),
        };
        match response.headers().get(REFUSAL_HEADER) {
            None => {
                strip(response.headers_mut());
                Ok(response.map(Body::new))
            }
            Some(refusal) if refusal == REFUSAL_BAD_TOKEN => Err(ApiError::new(
                StatusCode::UNAUTHORIZED,
                format_args!(
                    "X-Access-Token is missing or is not the token of sandbox {id}; send the \
                     envdAccessToken that GET /sandboxes/{id} returns"
                ),
            )),
            Some(refusal) if refusal == REFUSAL_NO_RUN => Err(self.no_run(&id, &route).await),
            Some(_) => Err(match self.routes.doubt(&id, &route).await {
                Some(Err(ended)) => bad_gateway(ended),
                _ => bad_gateway(format_args!(
                    "the agent in sandbox {id} did not answer, so its port is not open; the \
                     sandbox may be overloaded or ending: try again, or kill it"
                )),
            }
            .not_to_be_repeated()),
        }
    }

    async fn no_run(&self, id: &SandboxId, route: &Route) -> ApiError {
        match self.routes.doubt(id, route).await {
            Some(Err(ended)) => bad_gateway(ended),
            Some(Ok(now)) if now != *route => ApiError::new(
                StatusCode::SERVICE_UNAVAILABLE,
                format_args!("sandbox {id} has moved to {}; try again", now.worker),
            ),
            _ => bad_gateway(format_args!(
                "sandbox {id} was not found on its worker, {}: it is still starting or has just \
                 ended; GET /sandboxes/{id} tells which",
                route.worker
            )),
        }
    }

    async fn unreachable(
        &self,
        id: &SandboxId,
        route: &Route,
        error: &hyper_util::client::legacy::Error,
    ) -> ApiError {
        let (worker, cause) = (&route.worker, chain(error));
        tracing::warn!(sandbox = %id, %worker, cause, "a request did not get through");
        let refusal = match self.routes.doubt(id, route).await {
            Some(Err(ended)) => bad_gateway(ended),
            _ => bad_gateway(format_args!(
                "cannot reach {worker}, the worker of sandbox {id} ({cause}); try again when it \
                 is back"
            )),
        };
        if error.is_connect() { refusal } else { refusal.not_to_be_repeated() }
    }
}

/// The SDKs take a 502 that says "was not found" to mean that the sandbox has ended, on RPCs,
/// streams and file transfers alike.
fn bad_gateway(message: impl std::fmt::Display) -> ApiError {
    ApiError::new(StatusCode::BAD_GATEWAY, message)
}

fn addressee(headers: &HeaderMap) -> Result<SandboxId, ApiError> {
    let text = |name| headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()));
    if let Some(port) = text(PORT_HEADER).filter(|port| port.parse() != Ok(AGENT_PORT)) {
        return Err(ApiError::bad_request(format_args!(
            "E2b-Sandbox-Port {port:?} is not supported: only port {AGENT_PORT}, for commands and \
             files, can be reached; run a client of that port inside the sandbox"
        )));
    }
    let id = text(ID_HEADER).unwrap_or_default().parse();
    id.map_err(|error| bad_gateway(format_args!("the sandbox was not found: {error}")))
}

fn readdress(request: Request, id: &SandboxId, route: &Route) -> Result<Request, ApiError> {
    let (mut head, body) = request.into_parts();
    strip(&mut head.headers);
    head.headers.remove(API_KEY_HEADER);
    let path = head.uri.path_and_query().map(|path| path.as_str());
    let path = path.filter(|path| path.starts_with('/')).ok_or_else(|| {
        ApiError::bad_request("a request into a sandbox needs a path that starts with '/'")
    })?;
    let uri = http::Uri::builder().scheme("http").authority(&*route.address).path_and_query(path);
    let request = uri.build().and_then(|uri| {
        let mut request = Request::builder().method(head.method).uri(uri);
        if let Some(headers) = request.headers_mut() {
            *headers = head.headers;
        }
        request.header(SANDBOX_HEADER, id.as_str()).header(EPOCH_HEADER, route.epoch.0).body(body)
    });
    request.map_err(|error| {
        let Route { worker, address, .. } = route;
        bad_gateway(format_args!("{worker} advertises {address:?} ({error}); give it a host:port"))
    })
}

/// Removes the headers that are for one connection, and those that are for nodes.
fn strip(headers: &mut HeaderMap) {
    let listed = headers.get_all(CONNECTION).iter().filter_map(|value| value.to_str().ok());
    let listed = listed.flat_map(|names| names.split(',')).map(str::trim);
    let internal = headers.keys().map(|name| name.as_str());
    let internal = internal.filter(|name| name.starts_with(INTERNAL_PREFIX));
    let unwanted: Vec<_> = listed.chain(internal).map(str::to_owned).collect();
    for name in unwanted.iter().map(String::as_str).chain(HOP_BY_HOP) {
        headers.remove(name);
    }
}
