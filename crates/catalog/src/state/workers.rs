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
    /// The `host:port` of the worker's metrics page.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub metrics: Option<String>,
    pub capacity: Resources,
    pub compat: Compat,
    /// What the worker can give its guests. This is absent below format level 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "abilities")]
    pub capabilities: Option<Arc<Capabilities>>,
    /// The highest format level that the worker understands.
    pub level: u32,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Worker {
    pub offer: Arc<Offer>,
    /// Whether the worker's lease has lapsed. Its sandboxes may still be running, but it gets no
    /// new ones.
    pub silent: bool,
    /// The last entry that changed the worker's assignment.
    pub revision: Revision,
    /// The entry that began the worker's incarnation.
    pub registered: Revision,
    /// The last entry that changed `silent`.
    pub judged: Revision,
    /// Since when the worker's sandboxes are being moved off it. A draining worker gets no new
    /// ones.
    pub draining: Option<UnixMillis>,
}

/// Keeps the objects that are named after `snapshot` from collection while `worker` may use them,
/// whatever becomes of the snapshot's row.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hold {
    pub snapshot: SnapshotId,
    pub worker: WorkerName,
    pub since: Revision,
}
