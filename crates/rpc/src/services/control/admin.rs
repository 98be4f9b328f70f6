//! What operators ask of the leader about workers, the store and backups.

use std::time::Duration;

use forkyard_catalog::{Offer, RestoreOrigin, WorkerMemory};
use forkyard_model::{
    BackupId, ClusterId, LayerUse, Resources, SandboxId, SnapshotId, UnixMillis, WorkerName,
};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Overview {
    pub cluster: ClusterId,
    pub level: u32,
    pub workers: Vec<WorkerStatus>,
    pub backups: Vec<BackupInfo>,
    #[serde(rename = "heritage")]
    pub restore_origin: Option<RestoreOrigin>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct WorkerStatus {
    pub offer: Offer,
    pub silent: bool,
    pub draining: bool,
    pub refusing: Option<String>,
    /// The time since the worker's last renewal, if this leader has had one.
    pub lease_age: Option<Duration>,
    pub sandboxes: usize,
    pub holds: usize,
    pub reserved: Resources,
    /// What the worker last told this leader of its memory.
    #[serde(default)]
    pub memory: Option<WorkerMemory>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Drain {
    pub worker: WorkerName,
    pub draining: bool,
}

/// What keeps a worker from being switched off.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct WorkerLoad {
    /// The worker's sandboxes, each with what prevents moving it, if anything does.
    pub sandboxes: Vec<(SandboxId, Option<String>)>,
    pub uploads: usize,
}

/// All that the catalog has a use for in the store.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Inventory {
    pub cluster: ClusterId,
    /// The leader's `store`, if it has one.
    pub store: Option<String>,
    /// The regions whose prefixes in the store this region has inherited.
    pub ancestors: Vec<ClusterId>,
    pub durable: Vec<Stored>,
    pub blobs: Vec<forkyard_model::Blob>,
    /// Objects that pending snapshots, claims and backups keep.
    pub pinned: Vec<forkyard_model::Object>,
    /// Workers may use any object that is named after one of these.
    pub held: Vec<SnapshotId>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Stored {
    pub snapshot: SnapshotId,
    pub manifest: SnapshotId,
    pub layers: Vec<LayerUse>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct BackupInfo {
    pub cluster: ClusterId,
    pub id: BackupId,
    pub at: UnixMillis,
    pub objects: usize,
    #[serde(default)]
    pub automatic: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Restore {
    pub cluster: ClusterId,
    /// Without an id, the region's newest backup is restored.
    pub backup: Option<BackupId>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Restored {
    pub backup: BackupInfo,
    pub sandboxes: usize,
    pub snapshots: usize,
}
