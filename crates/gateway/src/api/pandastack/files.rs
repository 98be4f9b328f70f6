//! Files, streamed in and out, and what is known of them.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::Json;
use axum::body::{Body, Bytes};
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use http::header::CONTENT_TYPE;
use http_body_util::BodyExt;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::agent::{self, ROOT};
use super::{Answer, Api};
use crate::api::extract::{Id, Parameters};

const BYTES: &str = "application/octet-stream";

#[derive(Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Target {
    /// A relative path starts at `/root`.
    path: String,
}

impl Target {
    fn uri(&self) -> String {
        let mut query = form_urlencoded::Serializer::new(String::new());
        format!(
            "/files?{}",
            query.extend_pairs([("path", &*self.path), ("username", ROOT)]).finish()
        )
    }
}

/// Read a file
#[utoipa::path(get, path = "/v1/sandboxes/{id}/fs", params(("id" = String, Path), Target),
    responses((status = 200, description = "The file's bytes", content_type = "application/octet-stream")),
)]
pub async fn read_file(
    Api(region): Api,
    Id(id): Id,
    Parameters(target): Parameters<Target>,
) -> Answer<impl IntoResponse> {
    Ok(([(CONTENT_TYPE, BYTES)], region.ask(&id, Request::get(target.uri()), ()).await?))
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = pandastack::Written)]
pub struct Written {
    path: String,
    #[serde(skip_deserializing)]
    bytes: usize,
}

/// Write a file, and make the folders that it lacks
#[utoipa::path(put, path = "/v1/sandboxes/{id}/fs", params(("id" = String, Path), Target),
    request_body(content_type = "application/octet-stream"),
    responses((status = 200, description = "The file is written", body = Written)),
)]
pub async fn write_file(
    Api(region): Api,
    Id(id): Id,
    Parameters(target): Parameters<Target>,
    body: Body,
) -> Answer<Json<Written>> {
    let sent = Arc::new(AtomicUsize::new(0));
    let counter = sent.clone();
    let body = body.inspect_frame(move |frame| {
        counter.fetch_add(frame.data_ref().map_or(0, Bytes::len), Ordering::Relaxed);
    });
    let head = Request::post(target.uri()).header(CONTENT_TYPE, BYTES);
    let [written]: [Written; 1] =
        agent::json(region.ask(&id, head, Body::new(body)).await?).await?;
    Ok(Json(Written { bytes: sent.load(Ordering::Relaxed), ..written }))
}

/// A file, as the agent describes it.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    name: String,
    path: String,
    size: String,
    permissions: String,
    modified_time: String,
}

#[derive(Deserialize)]
struct OneEntry {
    entry: Entry,
}

#[derive(Deserialize)]
struct Entries {
    entries: Vec<Entry>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = pandastack::FileInfo)]
pub struct FileInfo {
    name: String,
    path: String,
    /// This is false for every link, so that a walk of the tree ends.
    is_dir: bool,
    size: u64,
    /// The mode is the file's type, as `find -type` spells it: `f`, `d`, `l` and so on.
    mode: String,
    /// The file was last modified at this time, in seconds since 1970.
    mtime: i64,
}

impl FileInfo {
    fn of(entry: Entry) -> Answer<Self> {
        let mode = entry.permissions.chars().next().filter(|kind| *kind != '-').unwrap_or('f');
        Ok(Self {
            name: entry.name,
            path: entry.path,
            is_dir: mode == 'd',
            size: entry.size.parse().map_err(super::failure::malformed)?,
            mode: mode.into(),
            // A file may be dated later than the library can count.
            mtime: entry.modified_time.parse().unwrap_or(Timestamp::MAX).as_second(),
        })
    }
}

#[derive(Serialize, ToSchema)]
#[schema(as = pandastack::Listing)]
pub struct Listing {
    entries: Vec<FileInfo>,
}

/// List a folder
#[utoipa::path(get, path = "/v1/sandboxes/{id}/fs/dir", params(("id" = String, Path), Target),
    responses((status = 200, description = "The folder's entries", body = Listing)),
)]
pub async fn list_folder(
    Api(region): Api,
    Id(id): Id,
    Parameters(target): Parameters<Target>,
) -> Answer<Response> {
    let listed = region.call(&id, "/filesystem.Filesystem/ListDir", target).await?;
    let mut reservation = region.budget.reserve(&id);
    let Entries { entries } = agent::large_json(listed, &mut reservation).await?;
    let entries = entries.into_iter().map(FileInfo::of);
    reservation.json(Listing { entries: entries.collect::<Answer<_>>()? })
}

/// Describe a file
#[utoipa::path(get, path = "/v1/sandboxes/{id}/fs/stat", params(("id" = String, Path), Target),
    responses((status = 200, description = "The file exists", body = FileInfo)),
)]
pub async fn stat(
    Api(region): Api,
    Id(id): Id,
    Parameters(target): Parameters<Target>,
) -> Answer<Json<FileInfo>> {
    let described = region.call(&id, "/filesystem.Filesystem/Stat", target).await?;
    let OneEntry { entry } = agent::json(described).await?;
    FileInfo::of(entry).map(Json)
}
