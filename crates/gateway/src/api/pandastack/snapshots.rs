//! Snapshots that a user keeps.

use axum::Json;
use forkyard_api_types::Time;
use forkyard_catalog::{Rejection, SizedSnapshot, SnapshotFilter};
use forkyard_model::limits::{FOREVER, MAX_LIST_PAGE};
use forkyard_model::{Contents, SandboxId};
use forkyard_rpc::control::SnapshotPage;
use http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{Answer, Api, Region, whole_list};
use crate::api::extract::{EmptyBody, Id, Object, Parameters, SnapshotInPath};
use crate::api_error::ApiError;
use crate::operations::{NewSnapshot, OperationError};

#[derive(Serialize, ToSchema)]
#[schema(as = pandastack::Snapshot)]
pub struct Snapshot {
    id: String,
    sandbox_id: String,
    template: String,
    /// No other snapshot uses this many of the snapshot's stored bytes.
    size_bytes: u64,
    created_at: Time,
}

impl Snapshot {
    fn of(SizedSnapshot { snapshot, exclusive_bytes }: SizedSnapshot) -> Answer<Self> {
        let id = snapshot.id.to_string();
        let kept = snapshot.kept.ok_or_else(|| unknown(&id))?;
        Ok(Self {
            id,
            sandbox_id: kept.source.to_string(),
            template: kept.template.to_string(),
            size_bytes: exclusive_bytes,
            created_at: Time::of(kept.created_at),
        })
    }
}

/// Keep a sandbox's memory and disk as they are now
#[utoipa::path(post, path = "/v1/sandboxes/{id}/snapshots", params(("id" = String, Path)),
    responses((status = 201, description = "The snapshot is durable", body = Snapshot)),
)]
pub async fn snapshot(
    Api(Region { operations, .. }): Api,
    Id(id): Id,
    _: Object<EmptyBody>,
) -> Answer<(StatusCode, Json<Snapshot>)> {
    let _used = operations.mark_in_use(&operations.get(id.clone()).await?).await;
    let new = NewSnapshot { contents: Contents::Everything, name: None, ttl: FOREVER };
    Ok((StatusCode::CREATED, Json(Snapshot::of(operations.snapshot(id, new).await?)?)))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct SnapshotsQuery {
    /// Only snapshots that were taken of this sandbox are listed.
    #[param(value_type = Option<String>)]
    sandbox_id: Option<SandboxId>,
}

/// List snapshots, newest first
#[utoipa::path(get, path = "/v1/snapshots", params(SnapshotsQuery),
    responses((status = 200, description = "The whole list", body = Vec<Snapshot>)),
)]
pub async fn list_snapshots(
    Api(region): Api,
    Parameters(SnapshotsQuery { sandbox_id }): Parameters<SnapshotsQuery>,
) -> Answer<Json<Vec<Snapshot>>> {
    let page = |after| {
        let filter =
            SnapshotFilter { source: sandbox_id.clone(), after, ..SnapshotFilter::default() };
        let page = region.operations.list_snapshots(filter, MAX_LIST_PAGE);
        async { Ok(page.await.map(|SnapshotPage { snapshots, next }| (snapshots, next))?) }
    };
    let all = whole_list(page, "/snapshots").await?;
    all.into_iter().map(Snapshot::of).collect::<Answer<_>>().map(Json)
}

/// Describe a snapshot
#[utoipa::path(get, path = "/v1/snapshots/{id}", params(("id" = String, Path)),
    responses((status = 200, description = "The snapshot is kept", body = Snapshot)),
)]
pub async fn get_snapshot(
    Api(region): Api,
    SnapshotInPath(name): SnapshotInPath,
) -> Answer<Json<Snapshot>> {
    let filter = SnapshotFilter { name: Some(name.clone()), ..SnapshotFilter::default() };
    let found = region.operations.list_snapshots(filter, 1).await?.snapshots.pop();
    Snapshot::of(found.ok_or_else(|| unknown(name.as_str()))?).map(Json)
}

/// Delete a snapshot
#[utoipa::path(delete, path = "/v1/snapshots/{id}", params(("id" = String, Path)),
    responses((status = 204, description = "The snapshot is gone. Sandboxes that were made from it go on")),
)]
pub async fn delete_snapshot(
    Api(region): Api,
    SnapshotInPath(name): SnapshotInPath,
) -> Answer<StatusCode> {
    region.operations.delete_snapshot(name).await?;
    Ok(StatusCode::NO_CONTENT)
}

fn unknown(name: &str) -> ApiError {
    OperationError::from(Rejection::UnknownSnapshot(name.into())).into()
}
