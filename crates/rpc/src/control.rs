//! What gateways and workers ask of the control nodes.
//!
//! Only the leader answers, after a commit or a read-index check; the exception is `locate`.
//! Every request is safe to repeat.

use std::sync::Arc;
use std::time::Duration;

pub use forkyard_catalog::Assignment;
use forkyard_catalog::{Addresses, Cursor, EndReason, Filter, Newborn, Offer, Rejection, Sandbox};
pub use forkyard_model::ClusterId;
use forkyard_model::{
    Epoch, Incarnation, LayerId, LayerUse, Placement, Revision, SandboxId, Shape, SnapshotId, Spec,
    TemplateName, WorkerName,
};
use serde::{Deserialize, Serialize};

use crate::Nothing;

include!(concat!(env!("OUT_DIR"), "/forkyard.v1.Control.rs"));

/// How long the leader holds a `poll` before it answers that nothing has changed.
pub const POLL_WAIT: Duration = Duration::from_secs(20);

pub type Answer<T> = Result<T, Refusal>;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    /// Also what a leader says when it cannot reach a quorum.
    #[error("the node does not lead a quorum")]
    NotLeader { leader: Option<String> },
    #[error(
        "the control nodes belong to cluster {ours}, but this worker's folder belongs to \
         {theirs}; point it at its own region, or give it an empty folder"
    )]
    OtherCluster { ours: ClusterId, theirs: ClusterId },
    #[error(transparent)]
    Rejected(#[from] Rejection),
}

/// A sandbox and where its run is.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Located {
    pub sandbox: Sandbox,
    pub addresses: Addresses,
    /// The worker's lease has lapsed, so the state of the run is unknown.
    pub worker_silent: bool,
    /// A revision of the worker's assignment that includes this run.
    pub revision: Revision,
    /// The worker that made the sandbox's snapshot: for a fork, its parent's.
    pub origin: WorkerName,
    /// Whether that snapshot is in the store.
    pub durable: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Create {
    pub newborn: Newborn,
    pub template: TemplateName,
    pub spec: Arc<Spec>,
    pub lifetime: Duration,
    pub placement: Placement,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Fork {
    pub parent: SandboxId,
    pub snapshot: SnapshotId,
    pub children: Vec<Newborn>,
    pub lifetime: Duration,
    pub placement: Placement,
}

/// In the order of the request. A child that has ended already is an error.
pub type Children = Vec<Result<Located, Rejection>>;

/// Only the request that is still waiting for the run may ask: it alone knows that no client has
/// used it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Replace {
    pub id: SandboxId,
    pub epoch: Epoch,
    pub placement: Placement,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SetTimeout {
    pub id: SandboxId,
    /// From now.
    pub lifetime: Duration,
    pub only_later: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct End {
    pub id: SandboxId,
    pub epoch: Option<Epoch>,
    pub reason: EndReason,
}

/// For `get`, and for `locate`, which any node answers from its own catalog with no quorum.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Get {
    pub id: SandboxId,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct List {
    pub filter: Filter,
    pub limit: usize,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Page {
    pub sandboxes: Vec<Located>,
    pub next: Option<Cursor>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Region {
    pub cluster: ClusterId,
    pub templates: Vec<TemplateName>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Register {
    pub offer: Offer,
    /// The cluster that the worker's folder belongs to.
    pub cluster: ClusterId,
}

/// Who is speaking. A worker that names another cluster or an old incarnation is refused.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Caller {
    pub cluster: ClusterId,
    pub worker: WorkerName,
    pub incarnation: Incarnation,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Renew {
    pub caller: Caller,
    pub cached: Vec<LayerId>,
}

/// Answered as soon as the worker's assignment is newer than `after`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Poll {
    pub caller: Caller,
    pub after: Revision,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct AddTemplate {
    pub caller: Caller,
    pub name: TemplateName,
    pub snapshot: SnapshotId,
    pub shape: Shape,
    pub layers: Vec<LayerUse>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Publish {
    pub caller: Caller,
    pub snapshot: SnapshotId,
    pub layers: Vec<LayerUse>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Abandon {
    pub caller: Caller,
    pub snapshot: SnapshotId,
    pub reason: String,
}
