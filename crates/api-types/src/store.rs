//! The objects that a region needs in its store.

use forkyard_model::{BlobId, ClusterId, SnapshotId};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = StoreNeeds)]
pub struct StoreInventory {
    #[serde(rename = "clusterID")]
    #[schema(value_type = String)]
    pub cluster_id: ClusterId,
    /// The leader's config gives this as the store's location.
    pub store: Option<String>,
    /// The region has inherited the objects of these regions. The newest comes first.
    #[schema(value_type = Vec<String>)]
    pub ancestors: Vec<ClusterId>,
    /// Every durable snapshot is listed, whether it is kept, a template's or a sandbox's.
    pub snapshots: Vec<StoredSnapshot>,
    /// The blobs are volumes' files, and builds' uploads and logs.
    pub blobs: Vec<StoredObject>,
    /// Pending snapshots, uploads and backups keep these blobs, and the pinned layers and
    /// manifests.
    #[schema(value_type = Vec<String>)]
    pub pinned_blobs: Vec<BlobId>,
    pub pinned_layers: Vec<String>,
    #[schema(value_type = Vec<String>)]
    pub pinned_manifests: Vec<SnapshotId>,
    /// Workers may use any object that is named after one of these snapshots.
    #[schema(value_type = Vec<String>)]
    pub held: Vec<SnapshotId>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct StoredSnapshot {
    #[serde(rename = "snapshotID")]
    #[schema(value_type = String)]
    pub snapshot_id: SnapshotId,
    #[schema(value_type = String)]
    pub manifest: SnapshotId,
    pub layers: Vec<StoredObject>,
}

/// A layer or a blob, with its size in the store.
#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = StoredLayer)]
pub struct StoredObject {
    pub id: String,
    pub bytes: u64,
}
