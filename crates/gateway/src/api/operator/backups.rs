//! Backs the catalog up into the store, and restores it into a new region.

use axum::Json;
use forkyard_model::{BackupId, ClusterId};
use forkyard_rpc::control::{BackupInfo, Restore};
use http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Answer, Operator, Subject, failed};
use crate::api::extract::{Nothing, Object, Unkeyed};
use crate::api::time::Time;
use crate::api_error::ApiError;

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Backup {
    #[serde(rename = "backupID")]
    backup_id: String,
    /// The region that made it.
    #[serde(rename = "clusterID")]
    cluster_id: String,
    created_at: Time,
    /// How many layers and manifests it keeps in the store.
    objects: usize,
    /// The region made it unasked, and deletes it when it has enough newer ones.
    automatic: bool,
}

impl From<BackupInfo> for Backup {
    fn from(BackupInfo { cluster, id, at, objects, automatic }: BackupInfo) -> Self {
        let (backup_id, cluster_id) = (id.to_string(), cluster.to_string());
        Self { backup_id, cluster_id, created_at: Time::of(at), objects, automatic }
    }
}

/// Write the catalog to the store, and keep every snapshot that is durable now
#[utoipa::path(post, path = "/region/backups",
    responses((status = 201, description = "It is in the store", body = Backup)),
)]
pub async fn create_backup(
    Operator { control, .. }: Operator,
    _: Unkeyed,
    _: Object<Nothing>,
) -> Answer<(StatusCode, Json<Backup>)> {
    let backup = control.backup(BackupId(rand::random())).await;
    let backup = backup.map_err(|error| failed(error).not_to_be_repeated())?;
    Ok((StatusCode::CREATED, Json(backup.into())))
}

/// List the region's backups
#[utoipa::path(get, path = "/region/backups",
    responses((status = 200, description = "Oldest first", body = Vec<Backup>)),
)]
pub async fn list_backups(Operator { control, .. }: Operator) -> Answer<Json<Vec<Backup>>> {
    let mut backups = control.overview(()).await.map_err(failed)?.backups;
    backups.sort_by_key(|backup| backup.at);
    Ok(Json(backups.into_iter().map(Into::into).collect()))
}

/// Delete a backup, so that what only it kept is collected
#[utoipa::path(delete, path = "/region/backups/{backupID}", params(("backupID" = String, Path)),
    responses((status = 204, description = "It is deleted")),
)]
pub async fn delete_backup(
    Operator { control, .. }: Operator,
    Subject(id): Subject<BackupId>,
) -> Answer<StatusCode> {
    if control.overview(()).await.map_err(failed)?.backups.iter().all(|backup| backup.id != id) {
        let message = format!("backup {id} was not found; `forkyard cluster backups` lists them");
        return Err(ApiError::new(StatusCode::NOT_FOUND, message));
    }
    control.delete_backup(id).await.map_err(failed)?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RestoreRequest {
    /// The region that made the backup.
    #[serde(rename = "clusterID")]
    #[schema(value_type = String)]
    cluster_id: ClusterId,
    /// The default is that region's newest.
    #[serde(rename = "backupID")]
    #[schema(value_type = Option<String>)]
    backup_id: Option<BackupId>,
}

#[derive(Serialize, ToSchema)]
pub struct Restoration {
    backup: Backup,
    sandboxes: usize,
    snapshots: usize,
}

/// Fill this region, which must be new, from another's backup in the same store
#[utoipa::path(post, path = "/region/restore", request_body = RestoreRequest,
    responses((status = 200, description = "What it now has", body = Restoration)),
)]
pub async fn restore(
    Operator { control, .. }: Operator,
    Object(RestoreRequest { cluster_id, backup_id }): Object<RestoreRequest>,
) -> Answer<Json<Restoration>> {
    let restored = control.restore(Restore { cluster: cluster_id, backup: backup_id }).await;
    let restored = restored.map_err(failed)?;
    let (sandboxes, snapshots) = (restored.sandboxes, restored.snapshots);
    Ok(Json(Restoration { backup: restored.backup.into(), sandboxes, snapshots }))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RetireRequest {
    /// A region that this one was restored from, directly or through others.
    #[serde(rename = "clusterID")]
    #[schema(value_type = String)]
    cluster_id: ClusterId,
}

/// Declare that the old region will never run again, so that this one may delete its objects
#[utoipa::path(post, path = "/region/retire", request_body = RetireRequest,
    responses((status = 204, description = "It is retired")),
)]
pub async fn retire(
    Operator { control, .. }: Operator,
    Object(RetireRequest { cluster_id }): Object<RetireRequest>,
) -> Answer<StatusCode> {
    control.retire(cluster_id).await.map_err(failed)?;
    Ok(StatusCode::NO_CONTENT)
}
