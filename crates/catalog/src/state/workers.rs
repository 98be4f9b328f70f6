//! The rows of workers and of their holds. They are stored, so a field keeps its name and
//! meaning for good.

use std::sync::Arc;

use forkyard_model::{
    Capabilities, Compat, Incarnation, Resources, Revision, SnapshotId, UnixMillis, WorkerName,
};
use serde::{Deserialize, Serialize};

/// Where gateways reach a worker, each as `host:port`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Addresses {
    pub rpc: String,
    pub proxy: String,
}

/// What a worker says of itself when it starts.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offer {
    pub name: WorkerName,
    pub incarnation: Incarnation,
    pub addresses: Addresses,
    /// The `host:port` of its metrics page.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub metrics: Option<String>,
    pub capacity: Resources,
    pub compat: Compat,
    /// Absent below format level 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub abilities: Option<Arc<Capabilities>>,
    /// The highest format level that it understands.
    pub level: u32,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Worker {
    pub offer: Arc<Offer>,
    /// Its lease has lapsed. Its sandboxes may still be running; it gets no new ones.
    pub silent: bool,
    /// The last entry that changed its assignment.
    pub revision: Revision,
    /// The entry that began its incarnation.
    pub registered: Revision,
    /// The last entry that changed `silent`.
    pub judged: Revision,
    /// Since when its sandboxes are being moved off it. It gets no new ones.
    pub draining: Option<UnixMillis>,
}

/// A worker may use objects that are named after `snapshot`, whatever becomes of its row.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hold {
    pub snapshot: SnapshotId,
    pub worker: WorkerName,
    pub since: Revision,
}
