//! The reasons for which the catalog refuses a request.

use forkyard_model::{
    InvalidSpec, KeyId, LayerId, SandboxId, SnapshotId, TeamName, TemplateName, WorkerName,
};
use serde::{Deserialize, Serialize};

use crate::{EndReason, FsError, MissingVariant};

/// Why a request changed nothing.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Rejection {
    #[error("sandbox {0} was not found; `forkyard ls` lists those there are")]
    UnknownSandbox(SandboxId),
    #[error("sandbox {id} was not found: {reason}")]
    Ended { id: SandboxId, reason: EndReason },
    #[error("template {name} was not found; {}", alternatives(known))]
    UnknownTemplate { name: TemplateName, known: Vec<TemplateName> },
    /// No worker has room now, though one may later. The text names the cause and the cure.
    #[error("no capacity: {0}")]
    NoCapacity(String),
    /// None of the region's workers could take the run even if it were empty, so waiting is of no
    /// use. Below format level 2, the leader says [`Self::NoCapacity`] instead.
    #[error("no capacity: {0}")]
    NoSuitableWorker(String),
    /// The plan was overtaken by another entry. Planning again may succeed.
    #[error("worker {0} filled up or went away while the request was being placed; try again")]
    Overtaken(WorkerName),
    #[error("worker {0}, which runs the sandbox, is not answering; try again when it is back")]
    WorkerSilent(WorkerName),
    #[error(
        "worker {0} has been removed, or another process has registered under its name; give each \
         worker a name of its own"
    )]
    Superseded(WorkerName),
    #[error("worker {0} was not found; `forkyard cluster status` lists them")]
    UnknownWorker(WorkerName),
    #[error("layer {0} may have been deleted from the store, since nothing held it")]
    Collected(LayerId),
    #[error("sandbox {0} has moved on to a newer run")]
    StaleEpoch(SandboxId),
    #[error("the order for snapshot {0} is closed")]
    OrderClosed(SnapshotId),
    #[error("snapshot {0} is not in the store, so it can start only where it was made")]
    NotDurable(SnapshotId),
    #[error("the id {0} is already in use")]
    IdTaken(String),
    #[error("a fork has 1 to {max} children, not {0}", max = forkyard_model::limits::MAX_FORK_WIDTH)]
    ForkWidth(usize),
    #[error("sandbox {0} is paused; connect to it or resume it first")]
    Paused(SandboxId),
    /// The caller should wait until the sandbox is settled, and ask again.
    #[error("sandbox {0} is being paused or moved; try again when that is done")]
    Pausing(SandboxId),
    #[error("snapshot {0} was not found; `forkyard snapshot ls` lists them")]
    UnknownSnapshot(String),
    #[error("sandbox {0} has no checkpoint to go back to; create it with checkpoints turned on")]
    NoCheckpoint(SandboxId),
    /// A pause, snapshot or checkpoint failed, and the sandbox is as it was.
    #[error("{0}")]
    NotCaptured(String),
    #[error("that idempotency key was first used with other arguments; use a new key")]
    KeyReused,
    #[error("team {0} was not found; `forkyard team ls` lists them")]
    UnknownTeam(TeamName),
    #[error("key {0} was not found; `forkyard key ls` lists them")]
    UnknownKey(KeyId),
    /// A build, a tag or a volume was not found.
    #[error("{0} was not found")]
    NotFound(String),
    #[error(transparent)]
    Path(#[from] FsError),
    /// The text names the quota and the cure.
    #[error("{0}")]
    OverQuota(String),
    /// Something that exists is in the way. The text names it and the cure.
    #[error("{0}")]
    Conflict(String),
    /// The request is past a limit or malformed. The text names the cause and the cure.
    #[error("{0}")]
    Invalid(String),
    /// The gateway should make the variant, or wait for it, and ask again. From format level 2.
    #[error("the template has yet to be saved at that size; try again")]
    NoVariant(Box<MissingVariant>),
}

impl Rejection {
    /// Whether a create, a fork or a resume that is refused so may wait in the queue.
    pub fn is_for_lack_of_room(&self) -> bool {
        matches!(self, Self::NoCapacity(_) | Self::Overtaken(_))
    }
}

impl From<InvalidSpec> for Rejection {
    fn from(cause: InvalidSpec) -> Self {
        Self::Invalid(cause.to_string())
    }
}

fn alternatives(known: &[TemplateName]) -> String {
    if known.is_empty() {
        return "the region has none yet: start a worker and wait for it to build `base`".into();
    }
    let names: Vec<_> = known.iter().map(TemplateName::as_str).collect();
    format!("make it with `forkyard template build`, or use one of: {}", names.join(", "))
}
