//! The snapshots that users keep.

use axum::Json;
use axum::response::Response;
use forkyard_api_types::{Snapshot, SnapshotRequest, Time};
use forkyard_catalog::{SizedSnapshot, SnapshotFilter};
use forkyard_model::Contents;
use forkyard_model::limits::FOREVER;
use http::StatusCode;
use serde::Deserialize;
use utoipa::IntoParams;

use crate::api::extract::{Id, NoIdempotencyKey, Object, Parameters, SnapshotInPath};
use crate::api::fields::{contents, parse_retention};
use crate::api::paging::{self, DEFAULT_PAGE, read};
use crate::api::{Answer, Api};
use crate::api_error::ApiError;
use crate::operations::NewSnapshot;

/// Returns `None` if no user keeps the snapshot.
fn describe(SizedSnapshot { snapshot, exclusive_bytes }: SizedSnapshot) -> Option<Snapshot> {
    let kept = snapshot.kept?;
    Some(Snapshot {
        snapshot_id: snapshot.id.to_string(),
        names: kept.name.iter().map(ToString::to_string).collect(),
        sandbox_id: kept.source.to_string(),
        created_at: Time::of(kept.created_at),
        expires_at: Time::unless_never(kept.expires_at),
        memory: snapshot.contents == Contents::Everything,
        exclusive_bytes,
    })
}

/// Keep a snapshot of a sandbox, which stays as it is: running or paused
#[utoipa::path(post, path = "/sandboxes/{sandboxID}/snapshots", request_body = SnapshotRequest,
    params(("sandboxID" = String, Path)),
    responses((status = 201, description = "The snapshot is durable", body = Snapshot)),
)]
pub async fn create_snapshot(
    api: Api,
    Id(id): Id,
    _: NoIdempotencyKey,
    Object(request): Object<SnapshotRequest>,
) -> Answer<(StatusCode, Json<Snapshot>)> {
    let new = NewSnapshot {
        contents: contents(request.memory),
        name: request.name.map(|name| name.parse()).transpose().map_err(ApiError::bad_request)?,
        ttl: parse_retention("ttlSeconds", request.ttl_seconds)?.unwrap_or(FOREVER),
    };
    let snapshot = describe(api.operations.snapshot(id, new).await?).ok_or_else(|| {
        let message = "the snapshot expired or was deleted before it was stored; take another";
        ApiError::new(StatusCode::CONFLICT, message)
    })?;
    Ok((StatusCode::CREATED, Json(snapshot)))
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct SnapshotQuery {
    /// Only snapshots that were taken of this sandbox are listed.
    #[serde(rename = "sandboxID")]
    sandbox_id: Option<String>,
    /// Only snapshots with this name or id are listed. A name without a tag matches every tag.
    name: Option<String>,
    /// A page has at most this many snapshots, from 1 to 1000. The default is 100.
    limit: Option<usize>,
    /// To get the next page, give the `X-Next-Token` of the page before.
    next_token: Option<String>,
}

/// List kept snapshots, newest first
#[utoipa::path(get, path = "/snapshots", params(SnapshotQuery), responses(
    (status = 200, description = "One page of the list", body = Vec<Snapshot>,
        headers(("X-Next-Token" = String, description = "The token of the next page, if there is one"))),
))]
pub async fn list_snapshots(
    api: Api,
    Parameters(query): Parameters<SnapshotQuery>,
) -> Answer<Response> {
    let limit = paging::limit(query.limit.unwrap_or(DEFAULT_PAGE))?;
    let filter = SnapshotFilter {
        source: read("sandboxID", &query.sandbox_id, "a sandbox's id", |id| id.parse().ok())?,
        name: read("name", &query.name, "a snapshot's name or id", |name| name.parse().ok())?,
        after: paging::after(&query.next_token)?,
        ..SnapshotFilter::default()
    };
    let page = api.operations.list_snapshots(filter, limit).await?;
    Ok(paging::page(page.snapshots.into_iter().filter_map(describe).collect(), page.next))
}

/// Delete a template or a kept snapshot; the sandboxes that came from it are not affected
#[utoipa::path(delete, path = "/templates/{snapshot}",
    params(("snapshot" = String, Path, description = "The snapshot's name or id")),
    responses((status = 204, description = "The snapshot is no longer kept")),
)]
pub async fn delete_snapshot(api: Api, SnapshotInPath(name): SnapshotInPath) -> Answer<StatusCode> {
    api.operations.delete_snapshot(name).await?;
    Ok(StatusCode::NO_CONTENT)
}
