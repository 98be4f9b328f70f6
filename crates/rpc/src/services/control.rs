//! What gateways and workers ask of the control nodes.
//!
//! Only the leader answers, after a commit or a read-index check; the exception is `locate`.
//! Every request is safe to repeat.

mod admin;
mod queue;
mod stories;
mod teams;
mod templates;
mod volumes;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use forkyard_catalog::{
    Addresses, Cursor, EndReason, Family, Filter, MemoryReport, NewSandbox, Offer, Rejection,
    SnapshotFilter, Source, Update,
};
pub use forkyard_catalog::{Lease, Located, SizedSnapshot};
pub use forkyard_model::{BackupId, ClusterId, Incarnation, SnapshotId, TokenDigest, WorkerName};
use forkyard_model::{
    Contents, Epoch, LayerId, LayerUse, Network, Placement, Revision, SandboxId, Setting, Shape,
    Size, SnapshotName, Spec, TemplateName, UnixMillis,
};
use serde::{Deserialize, Serialize};

use crate::Nothing;
pub use admin::*;
pub use queue::*;
pub use stories::*;
pub use teams::*;
pub use templates::*;
pub use volumes::*;

include!(concat!(env!("OUT_DIR"), "/forkyard.v1.Control.rs"));

/// How long the leader waits in a long poll before it answers that nothing has changed.
pub const POLL_WAIT: Duration = Duration::from_secs(20);

pub type Answer<T> = Result<T, Refusal>;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    /// A leader that cannot reach a quorum also gives this refusal.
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

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Create {
    #[serde(rename = "newborn")]
    pub new_sandbox: NewSandbox,
    /// The name of a template, or the name or id of a kept snapshot.
    pub template: SnapshotName,
    /// The spec's environment is laid over that of a kept snapshot.
    pub spec: Arc<Spec>,
    pub size: Size,
    pub lifetime: Duration,
    pub placement: Placement,
    /// With an idempotency key, the sandbox's id derives from the key, and this value from the
    /// request's arguments.
    pub made_by: Option<u64>,
}

/// Forks a source in one commit, however many children there are. The children inherit the source's
/// spec.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Fork {
    pub source: Source,
    /// The id for the capture, which is used only if the source is running.
    pub snapshot: SnapshotId,
    pub children: Vec<NewSandbox>,
    pub lifetime: Duration,
    pub placement: Placement,
}

/// Commits the order and answers; `await_snapshot` waits for its outcome. A sandbox that is paused
/// or pausing already is rejected as such.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Pause {
    pub id: SandboxId,
    pub snapshot: SnapshotId,
    pub contents: Contents,
}

/// Gives a paused sandbox a run. One that is running only has its deadline moved, never sooner.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Resume {
    pub id: SandboxId,
    /// Replaces a paused sandbox's token, which may be from another `token_secret`.
    pub token: TokenDigest,
    /// Becomes the sandbox's `last_request` if this call is what resumes it.
    pub request: u64,
    pub lifetime: Duration,
    /// `DiskOnly` boots from the disk of a snapshot that has memory too.
    pub contents: Contents,
    /// The size that a paused sandbox is to have. Only a run that boots can change it.
    #[serde(default)]
    pub size: Size,
    pub placement: Placement,
    /// Caps the deadline of a sandbox that is running, as in [`SetTimeout`].
    pub max_run: Option<Duration>,
}

/// Orders a kept snapshot; `await_snapshot` waits for its outcome.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Keep {
    pub id: SandboxId,
    pub snapshot: SnapshotId,
    pub contents: Contents,
    pub name: Option<SnapshotName>,
    /// How long the snapshot is kept, which may be `FOREVER`.
    pub ttl: Duration,
}

/// Answers once the snapshot is durable, is rejected as `NotCaptured` if it never will be, and
/// answers `None` after `POLL_WAIT`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct AwaitSnapshot {
    pub source: SandboxId,
    pub snapshot: SnapshotId,
}

/// Orders a capture that stays on the sandbox's worker, and drops the oldest past its policy's count.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TakeCheckpoint {
    pub id: SandboxId,
    pub snapshot: SnapshotId,
    /// The label is empty if there is a `sealed_label`.
    pub label: String,
    #[serde(default)]
    pub sealed_label: Option<forkyard_model::Sealed>,
    /// If set, from format level 2, no older checkpoint is dropped until a [`ResolveCheckpoint`]
    /// follows.
    #[serde(default)]
    pub provisional: bool,
}

/// Says what became of the command that a provisional checkpoint came before.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ResolveCheckpoint {
    pub id: SandboxId,
    pub snapshot: SnapshotId,
    pub may_have_run: bool,
}

/// Starts the sandbox's next run from an earlier state, whether it is running or paused.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Rollback {
    pub id: SandboxId,
    /// Replaces a paused sandbox's token, as in [`Resume`].
    pub token: TokenDigest,
    pub request: u64,
    /// A kept snapshot, or one of its checkpoints. `None` is its last checkpoint. Going back to a
    /// checkpoint drops it and those after it; going back to anything else drops them all.
    pub to: Option<SnapshotName>,
    /// The lifetime of a sandbox that is paused. One that is running keeps its deadline.
    pub lifetime: Duration,
}

/// Changes a sandbox's policy. A paused one's retention is counted from its pause.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SetPolicy {
    pub id: SandboxId,
    pub settings: Vec<Setting>,
}

/// Replaces a sandbox's network policy, in any state.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SetNetwork {
    pub id: SandboxId,
    pub request: u64,
    pub network: Arc<Network>,
}

/// Ends a sandbox, which may have ended already, and all its descendants, in one commit.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct EndFamily {
    pub root: SandboxId,
    pub request: u64,
}

pub type SandboxIds = Vec<SandboxId>;

/// Asks for the family of one sandbox or, with no root, for every family of the team.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct GetFamily {
    pub team: TeamName,
    pub root: Option<SandboxId>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FamilyAndWorkers {
    pub family: Family,
    /// The workers to ask about the family's pending snapshots.
    pub workers: BTreeMap<WorkerName, Addresses>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ListSnapshots {
    pub filter: SnapshotFilter,
    pub limit: usize,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SnapshotPage {
    pub snapshots: Vec<SizedSnapshot>,
    pub next: Option<(UnixMillis, SnapshotId)>,
}

/// Stops keeping a snapshot. The sandboxes that use it are not affected.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct DeleteSnapshot {
    pub team: TeamName,
    pub name: SnapshotName,
}

/// A fork's children, in the order of the request. A child that has ended already is an error.
pub type Children = Vec<Result<Located, Rejection>>;

/// Places a run on another worker. Only the request that is still waiting for the run may ask,
/// since it alone knows that no client has used the run.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Replace {
    pub id: SandboxId,
    pub epoch: Epoch,
    pub placement: Placement,
}

/// Says that the request which ordered a run has failed without seeing the run ready.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct MarkUnconfirmed {
    pub id: SandboxId,
    pub epoch: Epoch,
}

/// This is false below format level 2, where no run can be marked.
pub type IsMarked = bool;

/// Says that a request has seen an unconfirmed run ready.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ConfirmRun {
    pub id: SandboxId,
    pub epoch: Epoch,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SetTimeout {
    pub id: SandboxId,
    /// The lifetime counts from now.
    pub lifetime: Duration,
    pub only_later: bool,
    /// The deadline is cut to this long after the sandbox's creation or last resume.
    pub max_run: Option<Duration>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct End {
    pub id: SandboxId,
    pub epoch: Option<Epoch>,
    pub reason: EndReason,
}

/// The request of three calls. `get` asks the leader. `locate` is answered by any node from its own
/// catalog, with no quorum. `settled` answers once the sandbox is not pausing, or with `None` after
/// `POLL_WAIT`.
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

/// A registration that counts only if the worker's incarnation is still `replaces`, or its own.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Enlist {
    pub register: Register,
    pub replaces: Option<Incarnation>,
}

/// The worker that makes a call. One that names another cluster or an old incarnation is refused.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Caller {
    pub cluster: ClusterId,
    pub worker: WorkerName,
    pub incarnation: Incarnation,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Renew {
    pub caller: Caller,
    /// The layers in the worker's cache. A long list is left out of most renewals.
    pub cached: Option<Vec<LayerId>>,
    /// Why the worker wants no more work for now.
    pub refusing: Option<String>,
    /// This is absent if the worker's pager keeps no budget.
    #[serde(default)]
    pub memory: Option<MemoryReport>,
}

/// Releases a worker's holds on the snapshots that it does not use. The answer lists the layers in
/// `cached` that nothing will read again.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ReleaseHolds {
    pub caller: Caller,
    /// The revision of the assignment that the worker had applied before it looked for what is in
    /// use.
    pub applied: Revision,
    pub in_use: BTreeSet<SnapshotId>,
    /// As in [`InUse::only_layers`](crate::pager::InUse::only_layers).
    #[serde(default)]
    pub only_layers: Vec<LayerUse>,
    pub cached: LayerIds,
}

/// The `host:port` of every worker and control node, which guests are kept from.
pub type NodeAddresses = BTreeSet<String>;

pub type LayerIds = Vec<LayerId>;

/// Takes a hold on a new snapshot id, before the worker uploads objects under it that no order
/// asked for.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct HoldSnapshot {
    pub caller: Caller,
    pub snapshot: SnapshotId,
}

/// Asks for a worker's assignment, and is answered as soon as that is newer than `after`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Poll {
    pub caller: Caller,
    pub after: Revision,
    /// The tag of the last update. If the leader remembers it, the leader sends only what has
    /// changed since.
    pub tag: Option<u64>,
}

impl Poll {
    pub fn first(caller: Caller) -> Self {
        Self { caller, after: Revision::default(), tag: None }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct AssignmentUpdate {
    pub update: Update,
    /// The tag is random, since one revision does not always come out as the same assignment.
    pub tag: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct AddTemplate {
    pub caller: Caller,
    pub name: TemplateName,
    pub snapshot: SnapshotId,
    pub shape: Shape,
    pub layers: Vec<LayerUse>,
    /// The edition is set only in a region of level 2 or later.
    #[serde(default)]
    pub edition: Option<forkyard_catalog::Edition>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Publish {
    pub caller: Caller,
    pub snapshot: SnapshotId,
    pub layers: Vec<LayerUse>,
}

/// Reports a capture or an upload that failed.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Abandon {
    pub caller: Caller,
    pub snapshot: SnapshotId,
    pub reason: String,
}
