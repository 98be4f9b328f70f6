//! The `filesystem.Filesystem` service.

use std::path::PathBuf;

use forkyard_agent_protocol::envd::RpcError;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::connect::{Empty, invalid, read_unary};
use super::{Api, Request};
use crate::files::{self, Entry, tree};
use crate::users::{Accounts, User};

#[derive(Deserialize)]
struct PathRequest {
    #[serde(default)]
    path: String,
    #[serde(default)]
    depth: usize,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct MoveRequest {
    source: String,
    destination: String,
}

#[derive(Serialize)]
pub struct OneEntry {
    entry: Entry,
}

#[derive(Serialize)]
pub struct Listing {
    entries: Vec<Entry>,
}

pub async fn stat(api: &Api, request: Request) -> Result<OneEntry, RpcError> {
    run_as_caller(api, request, |PathRequest { path, .. }, user, accounts| {
        Ok(OneEntry { entry: Entry::at(&user.resolve(&path), accounts)? })
    })
    .await
}

pub async fn list_dir(api: &Api, request: Request) -> Result<Listing, RpcError> {
    run_as_caller(api, request, |PathRequest { path, depth }, user, accounts| {
        Ok(Listing { entries: tree::list(&user.resolve(&path), depth.max(1), accounts)? })
    })
    .await
}

pub async fn make_dir(api: &Api, request: Request) -> Result<OneEntry, RpcError> {
    run_as_caller(api, request, |PathRequest { path, .. }, user, accounts| {
        let path = resolve_nonempty(&path, user)?;
        tree::make_folder(&path, user)?;
        Ok(OneEntry { entry: Entry::at(&path, accounts)? })
    })
    .await
}

pub async fn rename(api: &Api, request: Request) -> Result<OneEntry, RpcError> {
    run_as_caller(api, request, |MoveRequest { source, destination }, user, accounts| {
        let destination = resolve_nonempty(&destination, user)?;
        tree::rename(&resolve_nonempty(&source, user)?, &destination, user)?;
        Ok(OneEntry { entry: Entry::at(&destination, accounts)? })
    })
    .await
}

pub async fn remove(api: &Api, request: Request) -> Result<Empty, RpcError> {
    run_as_caller(api, request, |PathRequest { path, .. }, user, _| {
        tree::remove(&resolve_nonempty(&path, user)?)?;
        Ok(Empty {})
    })
    .await
}

/// An unset variable in a caller's script must not come to mean the whole home folder.
fn resolve_nonempty(path: &str, user: &User) -> Result<PathBuf, RpcError> {
    if path.is_empty() { Err(invalid("the path is empty")) } else { Ok(user.resolve(path)) }
}

async fn run_as_caller<M: DeserializeOwned + Send + 'static, T: Send + 'static>(
    api: &Api,
    request: Request,
    action: fn(M, &User, &Accounts) -> Result<T, RpcError>,
) -> Result<T, RpcError> {
    let (head, body) = request.into_parts();
    let message = read_unary(body).await?;
    let (user, accounts) = api.caller(&head.headers)?;
    files::run_blocking(move || action(message, &user, &accounts)).await
}
