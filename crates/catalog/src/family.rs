//! Who came from whom.

use forkyard_model::{SandboxId, SnapshotId, TemplateName, UnixMillis, WorkerName};
use serde::{Deserialize, Serialize};

use crate::{EndReason, Snapshot, State};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Family {
    /// Parents before their children. An ended sandbox is here only if a descendant lives, or a
    /// snapshot of it or of a descendant is kept.
    pub sandboxes: Vec<Relative>,
    /// Those that the living ones started from or have as checkpoints, and those kept of any.
    pub snapshots: Vec<Weighed>,
    /// There were more than `MAX_FAMILY`.
    pub truncated: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Relative {
    pub id: SandboxId,
    pub parent: Option<SandboxId>,
    pub life: Result<Living, EndReason>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Living {
    pub state: State,
    pub template: TemplateName,
    pub worker: WorkerName,
    pub snapshot: SnapshotId,
    pub checkpoints: Vec<SnapshotId>,
    pub started_at: UnixMillis,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Weighed {
    pub snapshot: Snapshot,
    /// The stored bytes that no other durable snapshot uses. Zero while it is pending.
    pub exclusive_bytes: u64,
}
