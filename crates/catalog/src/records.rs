//! The rows of the catalog. They are stored, so a field keeps its name and meaning for good.

use std::fmt;
use std::sync::Arc;

use forkyard_model::limits::MAX_REASON_CHARS;
use forkyard_model::{
    ClusterId, Compat, Epoch, Incarnation, LayerUse, Resources, Revision, SandboxId, Shape,
    SnapshotId, Spec, TemplateName, TokenDigest, UnixMillis, WorkerName,
};
use serde::{Deserialize, Serialize};

/// Where gateways reach a worker, each as `host:port`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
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
    pub capacity: Resources,
    pub compat: Compat,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Worker {
    pub offer: Offer,
    /// Its lease has lapsed. Its sandboxes may still be running; it gets no new ones.
    pub silent: bool,
    /// The last entry that changed its assignment.
    pub revision: Revision,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sandbox {
    pub id: SandboxId,
    pub template: TemplateName,
    pub parent: Option<SandboxId>,
    /// What its run starts from.
    pub snapshot: SnapshotId,
    pub shape: Shape,
    pub spec: Arc<Spec>,
    pub token: TokenDigest,
    pub worker: WorkerName,
    pub epoch: Epoch,
    pub started_at: UnixMillis,
    pub deadline: UnixMillis,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum EndReason {
    /// `request` tells a repeat of one kill from a second kill.
    Killed {
        request: u64,
    },
    TimedOut,
    WorkerRestarted(WorkerName),
    Failed(String),
}

impl EndReason {
    /// With its text cut to the length that the catalog keeps.
    pub fn shortened(self) -> Self {
        match self {
            Self::Failed(text) => Self::Failed(text.chars().take(MAX_REASON_CHARS).collect()),
            other => other,
        }
    }
}

impl fmt::Display for EndReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Killed { .. } => f.write_str("it was killed"),
            Self::TimedOut => f.write_str("its timeout passed"),
            Self::WorkerRestarted(worker) => write!(f, "its worker, {worker}, was restarted"),
            Self::Failed(reason) => write!(f, "it failed: {reason}"),
        }
    }
}

/// What is remembered of a sandbox after it ends, so that its owner can learn why.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ended {
    pub id: SandboxId,
    pub reason: EndReason,
    pub revision: Revision,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    pub id: SnapshotId,
    pub shape: Shape,
    pub compat: Compat,
    /// The worker that made it.
    pub origin: WorkerName,
    /// Its layers in the store. While it is pending, those of the snapshot that it descends from.
    pub layers: Vec<LayerUse>,
    /// Absent once it is durable.
    pub pending: Option<Pending>,
}

/// A snapshot that exists on its origin alone, and the order to capture it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pending {
    pub source: SandboxId,
    pub epoch: Epoch,
    /// Whether its origin is to upload it, because a child waits for it on another worker.
    pub publish: bool,
}

/// One durable snapshot for each kind of worker that has built the template.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Template {
    pub name: TemplateName,
    pub snapshots: Vec<SnapshotId>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Row {
    Cluster(ClusterId),
    Worker(Worker),
    Snapshot(Snapshot),
    Template(Template),
    Sandbox(Sandbox),
    Ended(Ended),
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Key {
    Cluster,
    Worker(WorkerName),
    Snapshot(SnapshotId),
    Template(TemplateName),
    Sandbox(SandboxId),
    Ended(SandboxId),
}

impl Row {
    pub fn key(&self) -> Key {
        match self {
            Self::Cluster(_) => Key::Cluster,
            Self::Worker(worker) => Key::Worker(worker.offer.name.clone()),
            Self::Snapshot(snapshot) => Key::Snapshot(snapshot.id),
            Self::Template(template) => Key::Template(template.name.clone()),
            Self::Sandbox(sandbox) => Key::Sandbox(sandbox.id.clone()),
            Self::Ended(ended) => Key::Ended(ended.id.clone()),
        }
    }
}
