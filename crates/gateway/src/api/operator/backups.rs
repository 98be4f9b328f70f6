//! Backs the catalog up into the store, and restores it into a new region.

use axum::Json;
use forkyard_api_types::{Backup, RestoreRequest, RestoreResult, RetireRequest, Time};
use forkyard_model::BackupId;
use forkyard_rpc::control::{BackupInfo, Restore};
use http::StatusCode;

use super::{Answer, Operator, PathParameter, failed};
use crate::api::extract::{EmptyBody, NoIdempotencyKey, Object};
use crate::api_error::ApiError;

pub fn describe_backup(BackupInfo { cluster, id, at, objects, automatic }: BackupInfo) -> Backup {
    Backup { backup_id: id, cluster_id: cluster, created_at: Time::of(at), objects, automatic }
}

/// Write the catalog to the store, and keep every snapshot that is durable now
#[utoipa::path(post, path = "/region/backups",
    responses((status = 201, description = "The backup is in the store", body = Backup)),
)]
pub async fn create_backup(
    Operator { control, .. }: Operator,
    _: NoIdempotencyKey,
    _: Object<EmptyBody>,
) -> Answer<(StatusCode, Json<Backup>)> {
    let backup = control.backup(BackupId(rand::random())).await;
    let backup = backup.map_err(|error| failed(error).not_to_be_repeated())?;
    Ok((StatusCode::CREATED, Json(describe_backup(backup))))
}

/// List the region's backups
#[utoipa::path(get, path = "/region/backups",
    responses((status = 200, description = "The whole list, oldest first", body = Vec<Backup>)),
)]
pub async fn list_backups(Operator { control, .. }: Operator) -> Answer<Json<Vec<Backup>>> {
    let mut backups = control.overview(()).await.map_err(failed)?.backups;
    backups.sort_by_key(|backup| backup.at);
    Ok(Json(backups.into_iter().map(describe_backup).collect()))
}

/// Delete a backup, so that what only it kept is collected
#[utoipa::path(delete, path = "/region/backups/{backupID}", params(("backupID" = String, Path)),
    responses((status = 204, description = "The backup is deleted")),
)]
pub async fn delete_backup(
    Operator { control, .. }: Operator,
    PathParameter(id): PathParameter<BackupId>,
) -> Answer<StatusCode> {
    if control.overview(()).await.map_err(failed)?.backups.iter().all(|backup| backup.id != id) {
        let message = format!("backup {id} was not found; `forkyard cluster backups` lists them");
        return Err(ApiError::new(StatusCode::NOT_FOUND, message));
    }
    control.delete_backup(id).await.map_err(failed)?;
    Ok(StatusCode::NO_CONTENT)
}

/// Fill this region, which must be new, from another's backup in the same store
#[utoipa::path(post, path = "/region/restore", request_body = RestoreRequest,
    responses((status = 200, description = "What the region has after the restore", body = RestoreResult)),
)]
pub async fn restore(
    Operator { control, .. }: Operator,
    Object(RestoreRequest { cluster_id, backup_id }): Object<RestoreRequest>,
) -> Answer<Json<RestoreResult>> {
    let restored = control.restore(Restore { cluster: cluster_id, backup: backup_id }).await;
    let restored = restored.map_err(failed)?;
    Ok(Json(RestoreResult {
        backup: describe_backup(restored.backup),
        sandboxes: restored.sandboxes,
        snapshots: restored.snapshots,
    }))
}

/// Declare that the old region will never run again, so that this one may delete its objects
#[utoipa::path(post, path = "/region/retire", request_body = RetireRequest,
    responses((status = 204, description = "The old region is retired")),
)]
pub async fn retire(
    Operator { control, .. }: Operator,
    Object(RetireRequest { cluster_id }): Object<RetireRequest>,
) -> Answer<StatusCode> {
    control.retire(cluster_id).await.map_err(failed)?;
    Ok(StatusCode::NO_CONTENT)
}
