//! E2B's in-sandbox API. The host has checked the caller's token before a request gets here.

mod build;
mod connect;
mod filesystem;
mod multipart;
mod process;
mod reports;
mod transfer;
mod tunnel;
mod watch;

use std::io;

use bytes::Bytes;
use forkyard_agent_protocol::envd::{self, Code, RpcError};
use forkyard_agent_protocol::{logs, metrics, ports};
use futures::{Stream, TryStreamExt};
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Method, StatusCode, Uri};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Frame;
use serde::Serialize;

use crate::command::Commands;
use crate::startup::Startup;
use crate::users::{Accounts, User, Users};
use connect::{streamed, unary};
pub(crate) use tunnel::TunnelTarget;

type Request = http::Request<hyper::body::Incoming>;
type Response = http::Response<UnsyncBoxBody<Bytes, io::Error>>;

#[derive(Clone)]
pub struct Api {
    users: Users,
    commands: Commands,
    watchers: watch::Watchers,
    pub(crate) startup: Startup,
}

impl Api {
    pub fn new(users: Users, commands: Commands) -> Self {
        Self {
            startup: Startup::new(users.clone(), commands.clone()),
            users,
            commands,
            watchers: watch::Watchers::default(),
        }
    }

    pub(crate) async fn answer(&self, request: Request) -> Response {
        let method = request.method().clone();
        let uri = request.uri().clone();
        match (&method, uri.path()) {
            (&Method::GET, "/health") => {
                let mut response = Response::default();
                *response.status_mut() = StatusCode::NO_CONTENT;
                response
            }
            (&Method::GET, "/files") => transfer::download(self, request).await,
            (&Method::POST, "/files") => transfer::upload(self, request).await,
            (&Method::GET, metrics::PATH) => reports::metrics().await,
            (&Method::GET, ports::PATH) => reports::ports().await,
            (&Method::GET, logs::PATH) => reports::logs(self, &uri),
            (&Method::GET, forkyard_agent_protocol::tunnel::PATH) => tunnel::open(request).await,
            (&Method::POST, procedure) => self.call(procedure, request).await,
            (_, path) => refusal(StatusCode::NOT_FOUND, format!("no route {method} {path}")),
        }
    }

    async fn call(&self, procedure: &str, request: Request) -> Response {
        match procedure {
            forkyard_agent_protocol::build::PATH => streamed(build::step(self, request).await),
            envd::START_PATH => streamed(process::start(self, request).await),
            "/process.Process/Connect" => streamed(process::connect(self, request).await),
            "/process.Process/StreamInput" => streamed(process::stream_input(self, request).await),
            "/process.Process/List" => unary(process::list(self, request).await),
            "/process.Process/SendInput" => unary(process::send_input(self, request).await),
            "/process.Process/SendSignal" => unary(process::send_signal(self, request).await),
            "/process.Process/CloseStdin" => unary(process::close_stdin(self, request).await),
            "/process.Process/Update" => unary(process::update(self, request).await),
            "/filesystem.Filesystem/Stat" => unary(filesystem::stat(self, request).await),
            "/filesystem.Filesystem/MakeDir" => unary(filesystem::make_dir(self, request).await),
            "/filesystem.Filesystem/Move" => unary(filesystem::rename(self, request).await),
            "/filesystem.Filesystem/ListDir" => unary(filesystem::list_dir(self, request).await),
            "/filesystem.Filesystem/Remove" => unary(filesystem::remove(self, request).await),
            "/filesystem.Filesystem/WatchDir" => streamed(watch::stream(self, request).await),
            "/filesystem.Filesystem/CreateWatcher" => unary(watch::create(self, request).await),
            "/filesystem.Filesystem/GetWatcherEvents" => unary(watch::poll(self, request).await),
            "/filesystem.Filesystem/RemoveWatcher" => unary(watch::remove(self, request).await),
            _ => unary::<()>(Err(RpcError::new(
                Code::Unimplemented,
                format!("this sandbox's agent does not have {procedure}"),
            ))),
        }
    }

    /// The user that an RPC acts as.
    fn caller(&self, headers: &HeaderMap) -> Result<(User, Accounts), RpcError> {
        let named =
            headers.get(AUTHORIZATION).and_then(|h| envd::authorized_user(h.to_str().ok()?));
        self.account(named.as_deref())
    }

    fn account(&self, name: Option<&str>) -> Result<(User, Accounts), RpcError> {
        let accounts = self.users.read();
        let defaults = self.commands.defaults();
        let name = name
            .filter(|name| !name.is_empty())
            .or(defaults.user.as_deref())
            .unwrap_or(envd::DEFAULT_USER);
        Ok((accounts.user(name)?, accounts))
    }
}

/// Returns the first value of a query's parameter that is not empty.
fn parameter(uri: &Uri, wanted: &str) -> Option<String> {
    form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes())
        .find(|(name, value)| name == wanted && !value.is_empty())
        .map(|(_, value)| value.into_owned())
}

/// The error of a plain HTTP route. Unlike an RPC's error, its code is the HTTP status.
#[derive(Serialize)]
struct Refusal {
    code: u16,
    message: String,
}

fn refusal(status: StatusCode, message: String) -> Response {
    json(status, &Refusal { code: status.as_u16(), message })
}

fn json(status: StatusCode, value: &impl Serialize) -> Response {
    let (status, body) = match serde_json::to_vec(value) {
        Ok(body) => (status, body),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string().into()),
    };
    let mut response = Response::new(Full::from(body).map_err(io::Error::other).boxed_unsync());
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(envd::UNARY_CONTENT_TYPE));
    response
}

fn chunked(
    content_type: &'static str,
    chunks: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
) -> Response {
    let mut response = Response::new(StreamBody::new(chunks.map_ok(Frame::data)).boxed_unsync());
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
