//! Watching a folder: as one stream, or as a watcher that is polled until it is removed.

use std::collections::BTreeMap;
use std::sync::Arc;

use forkyard_agent_protocol::envd::{Code, RpcError};
use futures::stream::{self, StreamExt};
use http::HeaderMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::connect::{self, Empty, Messages, RequestStream, read_unary};
use super::{Api, Request};
use crate::files::watch::{Change, Changes};
use crate::files::{self, FileError};

/// This limit is under the kernel's 128 inotify instances for a user.
const MAX_WATCHERS: usize = 100;

#[derive(Clone, Default)]
pub struct Watchers(Arc<Mutex<Table>>);

#[derive(Default)]
struct Table {
    made: u64,
    open: BTreeMap<String, Watcher>,
}

struct Watcher {
    changes: Changes,
    /// The watch's failure, which is reported after the changes that came before it.
    failure: Option<RpcError>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WatchRequest {
    path: String,
    recursive: bool,
    include_entry: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Handle {
    watcher_id: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub enum WatchEvent {
    Start {},
    Filesystem(Change),
    Keepalive {},
}

#[derive(Serialize)]
pub struct Batch {
    events: Vec<Change>,
}

pub async fn stream(api: &Api, request: Request) -> Result<Messages<WatchEvent>, RpcError> {
    let (head, body) = request.into_parts();
    let changes = start(api, &head.headers, RequestStream::new(body).only().await?).await?;
    let keepalive = connect::keepalive(&head.headers)?;
    let rest = stream::unfold(changes, move |mut changes| async move {
        let event = match tokio::time::timeout(keepalive, changes.recv()).await {
            Ok(change) => change?.map(WatchEvent::Filesystem).map_err(FileError::into),
            Err(_) => Ok(WatchEvent::Keepalive {}),
        };
        Some((event, changes))
    });
    Ok(stream::iter([Ok(WatchEvent::Start {})]).chain(rest).boxed())
}

pub async fn create(api: &Api, request: Request) -> Result<Handle, RpcError> {
    let (head, body) = request.into_parts();
    let changes = start(api, &head.headers, read_unary(body).await?).await?;
    let mut table = api.watchers.0.lock();
    if table.open.len() >= MAX_WATCHERS {
        let message = format!("{MAX_WATCHERS} watchers are open already; stop one first");
        return Err(RpcError::new(Code::ResourceExhausted, message));
    }
    table.made += 1;
    let watcher_id = format!("w{}", table.made);
    table.open.insert(watcher_id.clone(), Watcher { changes, failure: None });
    Ok(Handle { watcher_id })
}

pub async fn poll(api: &Api, request: Request) -> Result<Batch, RpcError> {
    let Handle { watcher_id } = read_unary(request.into_body()).await?;
    let mut table = api.watchers.0.lock();
    let watcher = table.open.get_mut(&watcher_id).ok_or_else(|| unknown(&watcher_id))?;
    let mut events = Vec::new();
    while let Ok(change) = watcher.changes.try_recv() {
        match change {
            Ok(change) => events.push(change),
            Err(error) => watcher.failure = Some(error.into()),
        }
    }
    match &watcher.failure {
        Some(failure) if events.is_empty() => Err(failure.clone()),
        _ => Ok(Batch { events }),
    }
}

pub async fn remove(api: &Api, request: Request) -> Result<Empty, RpcError> {
    let Handle { watcher_id } = read_unary(request.into_body()).await?;
    api.watchers.0.lock().open.remove(&watcher_id).ok_or_else(|| unknown(&watcher_id))?;
    Ok(Empty {})
}

async fn start(api: &Api, headers: &HeaderMap, request: WatchRequest) -> Result<Changes, RpcError> {
    let (user, accounts) = api.caller(headers)?;
    let root = user.resolve(&request.path);
    let accounts = request.include_entry.then_some(accounts);
    Ok(files::run_blocking(move || files::watch::start(root, request.recursive, accounts)).await?)
}

fn unknown(watcher_id: &str) -> RpcError {
    RpcError::new(Code::NotFound, format!("watcher {watcher_id:?} not found"))
}
