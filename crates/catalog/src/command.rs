use std::sync::Arc;

use forkyard_model::{
    ClusterId, Epoch, Incarnation, LayerUse, SandboxId, Shape, SnapshotId, Spec, TemplateName,
    TokenDigest, UnixMillis, WorkerName,
};
use serde::{Deserialize, Serialize};

use crate::{EndReason, Offer};

/// A new sandbox and the worker that the leader chose for it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Child {
    pub id: SandboxId,
    pub token: TokenDigest,
    pub worker: WorkerName,
}

/// One entry of the log. It is stored, so a variant keeps its name, fields and meaning for good.
///
/// Raft does not deduplicate, so applying a command twice in a row changes nothing the second
/// time. Only `Expire` goes on, where its limit stopped it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Command {
    /// Names the region. The first one wins.
    Found {
        cluster: ClusterId,
    },
    /// A worker has started. Whatever an earlier incarnation ran is gone.
    Register(Offer),
    /// The leader's finding on a worker's lease.
    Verdict {
        worker: WorkerName,
        incarnation: Incarnation,
        silent: bool,
    },
    /// A worker has uploaded a template. The first for each kind of worker wins.
    AddTemplate {
        name: TemplateName,
        worker: WorkerName,
        incarnation: Incarnation,
        snapshot: SnapshotId,
        shape: Shape,
        layers: Vec<LayerUse>,
    },
    Create {
        child: Child,
        template: TemplateName,
        snapshot: SnapshotId,
        spec: Arc<Spec>,
        now: UnixMillis,
        deadline: UnixMillis,
    },
    /// Reserves the children and orders the capture of `snapshot`, all or nothing.
    Fork {
        parent: SandboxId,
        snapshot: SnapshotId,
        children: Vec<Child>,
        now: UnixMillis,
        deadline: UnixMillis,
    },
    /// Places a run that no client has used yet on another worker, under the next epoch.
    Replace {
        id: SandboxId,
        epoch: Epoch,
        worker: WorkerName,
    },
    /// A snapshot's objects are all in the store. This is the moment it becomes durable.
    Publish {
        snapshot: SnapshotId,
        incarnation: Incarnation,
        layers: Vec<LayerUse>,
    },
    /// A snapshot will not be published, so its children on other workers end.
    Abandon {
        snapshot: SnapshotId,
        incarnation: Incarnation,
        reason: String,
    },
    SetDeadline {
        id: SandboxId,
        deadline: UnixMillis,
        only_later: bool,
    },
    /// With an epoch, ends the sandbox only if that run is still its newest.
    End {
        id: SandboxId,
        epoch: Option<Epoch>,
        reason: EndReason,
    },
    /// Ends the sandboxes whose deadlines have passed.
    Expire {
        now: UnixMillis,
    },
}
