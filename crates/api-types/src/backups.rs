//! Backups of the catalog, and restoring one into a new region.

use forkyard_model::{BackupId, ClusterId};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Time;

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Backup {
    #[serde(rename = "backupID")]
    #[schema(value_type = String)]
    pub backup_id: BackupId,
    /// This region made the backup.
    #[serde(rename = "clusterID")]
    #[schema(value_type = String)]
    pub cluster_id: ClusterId,
    pub created_at: Time,
    /// The backup keeps this many layers and manifests in the store.
    pub objects: usize,
    /// True if the region made the backup unasked. It then deletes the backup when it has enough
    /// newer ones.
    #[serde(default)]
    #[schema(required)]
    pub automatic: bool,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RestoreRequest {
    /// This region made the backup.
    #[serde(rename = "clusterID")]
    #[schema(value_type = String)]
    pub cluster_id: ClusterId,
    /// The default is the newest backup of the region in `clusterID`.
    #[serde(rename = "backupID")]
    #[schema(value_type = Option<String>)]
    pub backup_id: Option<BackupId>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = Restoration)]
pub struct RestoreResult {
    pub backup: Backup,
    pub sandboxes: usize,
    pub snapshots: usize,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RetireRequest {
    /// The id of a region that this one was restored from, directly or through others.
    #[serde(rename = "clusterID")]
    #[schema(value_type = String)]
    pub cluster_id: ClusterId,
}
