//! The rows of running and paused sandboxes. They are stored, so a field keeps its name and
//! meaning for good.

use std::sync::Arc;

use forkyard_model::story::ReservedTime;
use forkyard_model::{
    Compat, Contents, Epoch, Revision, SandboxId, Sealed, Shape, SnapshotId, Spec, TeamName,
    TemplateName, TokenDigest, Trace, UnixMillis, WorkerName,
};
use serde::{Deserialize, Serialize};

use crate::Snapshot;

/// How many of its requests a sandbox remembers. A repeat that is overtaken by more requests than
/// this is taken for a new request.
const REQUESTS_REMEMBERED: usize = 16;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sandbox {
    pub id: SandboxId,
    pub team: TeamName,
    pub template: TemplateName,
    /// The sandbox that this one was forked from, or whose snapshot it was created from.
    pub parent: Option<SandboxId>,
    pub state: State,
    /// The snapshot that the run started from or, while the sandbox is paused, that its next run
    /// will.
    pub snapshot: SnapshotId,
    /// The shape is that of `snapshot`, except in a run that has booted its disk at another size.
    pub shape: Shape,
    pub spec: Arc<Spec>,
    /// The last entry that changed the network policy, or a secret that the policy names.
    pub egress_revision: Revision,
    pub token: TokenDigest,
    /// The worker that runs the sandbox or, while it is paused, that last ran it.
    pub worker: WorkerName,
    pub epoch: Epoch,
    pub started_at: UnixMillis,
    /// When the sandbox was made, or last stopped being paused.
    pub running_since: UnixMillis,
    /// When the sandbox's timeout passes or, while it is paused, its retention. This may be
    /// `NEVER`.
    pub deadline: UnixMillis,
    /// The checkpoints, oldest first. They exist only on the sandbox's worker, and go when the
    /// sandbox leaves that worker.
    pub checkpoints: Vec<Checkpoint>,
    /// The last pause, snapshot or checkpoint of the sandbox that failed, and why.
    #[serde(rename = "setback")]
    pub last_failure: Option<(SnapshotId, String)>,
    /// A digest of the request that made the sandbox, if that request had an idempotency key.
    pub made_by: Option<u64>,
    /// The last request that gave the sandbox a new run, or zero if none has.
    pub last_request: u64,
    /// The latest requests for pauses, snapshots, resumes, rollbacks and changes of network policy,
    /// by which a late repeat is recognised.
    pub recent: Vec<u64>,
    /// How the sandbox got its run. This is present while it runs after a resume or a rollback, if
    /// it has a state in the store.
    #[serde(rename = "revival")]
    pub run_origin: Option<RunOrigin>,
    pub saves: Saves,
    /// The deadline that the sandbox will have on its next worker. This is present while it is
    /// pausing or paused only in order to run elsewhere.
    pub transit: Option<UnixMillis>,
    /// The last time that the sandbox lost a run without its owner asking.
    pub last_move: Option<Move>,
    /// The epoch of a run whose worker has been upgraded since the run started, and what captures
    /// of that run need.
    pub started_under: Option<Box<(Epoch, Compat)>>,
    /// The time that the sandbox reserved up to its last pause.
    #[serde(default, skip_serializing_if = "ReservedTime::is_nothing")]
    pub spent: ReservedTime,
    /// The request that the present run was started for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ordered_by: Option<Trace>,
}

impl Sandbox {
    pub fn is_paused(&self) -> bool {
        matches!(self.state, State::Paused { .. })
    }

    pub fn is_unconfirmed(&self) -> bool {
        self.run_origin.is_some_and(|it| it.unconfirmed)
    }

    pub(crate) fn has_seen_request(&self, request: u64) -> bool {
        self.recent.contains(&request)
    }

    pub(crate) fn with_request(mut self, request: u64) -> Self {
        self.recent.drain(..self.recent.len().saturating_sub(REQUESTS_REMEMBERED - 1));
        self.recent.push(request);
        self
    }

    /// Whether the sandbox is paused as its users see it. To them, a sandbox in transit is still
    /// running.
    pub fn is_at_rest(&self) -> bool {
        self.is_paused() && self.transit.is_none()
    }

    /// Whether the sandbox is neither pausing nor in transit.
    pub fn is_settled(&self) -> bool {
        self.pausing().is_none() && self.transit.is_none()
    }

    /// The save that the sandbox is restored from if its worker is written off.
    pub fn fails_over_to(&self) -> Option<Save> {
        self.saves.last.filter(|_| self.spec.policy.failover && !self.saves.unheard)
    }

    /// The sandbox's last save, unless that is only the snapshot which its run started from.
    pub(crate) fn newer_save(&self) -> Option<Save> {
        self.saves.last.filter(|save| save.snapshot != self.snapshot)
    }

    /// A paused sandbox's snapshot, and the time that its state is of. Going back to a save does
    /// not make that save any newer.
    pub(crate) fn paused_state(&self, now: UnixMillis) -> Save {
        let to_here = self.last_move.as_ref().filter(|it| it.to == self.snapshot);
        Save { snapshot: self.snapshot, at: to_here.and_then(|it| it.restored_to).unwrap_or(now) }
    }

    /// The snapshot of the pause that the sandbox is in.
    pub fn pausing(&self) -> Option<SnapshotId> {
        match self.state {
            State::Pausing { snapshot, .. } => Some(snapshot),
            _ => None,
        }
    }

    /// How much the sandbox's run takes of `snapshot`, which it starts from.
    pub(crate) fn contents_of(&self, snapshot: &Snapshot) -> Contents {
        match self.run_origin {
            _ if self.shape != snapshot.shape => Contents::DiskOnly,
            Some(run_origin) => snapshot.contents.cut_to(run_origin.contents),
            None => snapshot.contents,
        }
    }

    /// The snapshots that must outlive this row.
    pub fn used_snapshots(&self) -> impl Iterator<Item = SnapshotId> {
        (std::iter::once(self.snapshot).chain(self.pausing()))
            .chain(self.run_origin.map(|run_origin| run_origin.fallback.snapshot))
            .chain(self.checkpoints.iter().map(|checkpoint| checkpoint.snapshot))
            .chain(
                [self.saves.last, self.saves.under_way].into_iter().flatten().map(|s| s.snapshot),
            )
    }
}

/// The snapshots that the region takes of a running sandbox, for its policy or before a move.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Saves {
    /// The newest durable save, which the sandbox goes back to if its run is lost.
    pub last: Option<Save>,
    pub under_way: Option<Save>,
    pub due: Option<UnixMillis>,
    /// When and why the last save failed, unless another has worked since.
    pub failure: Option<(UnixMillis, String)>,
    /// Whether failover was turned on in this run, and nothing shows yet that the worker knows.
    pub unheard: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Save {
    pub snapshot: SnapshotId,
    /// The snapshot has all that the sandbox did before this time.
    pub at: UnixMillis,
}

/// A run that ended without the sandbox's owner asking, and where the sandbox went on from.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Move {
    pub cause: Cause,
    pub from: WorkerName,
    /// The snapshot that the sandbox goes on from.
    pub to: SnapshotId,
    /// When the run on `from` was ordered to stop, or was given up.
    pub at: UnixMillis,
    /// The time of the save that the sandbox went back to. A drain loses nothing, and has no such
    /// time.
    pub restored_to: Option<UnixMillis>,
    /// When the sandbox was given its next run.
    pub landed_at: Option<UnixMillis>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    Drain,
    Failover,
    /// The run was lost, and the sandbox was left paused at its last save.
    Lost,
}

/// How a sandbox got its present run, and where it goes should that run never start.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunOrigin {
    /// The entry that gave the sandbox to its worker.
    pub ordered: Revision,
    /// This is `DiskOnly` if the run boots, whatever its snapshot contains.
    pub contents: Contents,
    /// The durable snapshot that the sandbox is paused at if the run never starts.
    pub fallback: Save,
    /// The time from which the sandbox's retention would then be counted.
    pub since: UnixMillis,
    /// Whether the sandbox came from transit, and so would go back into transit.
    pub moved: bool,
    /// Whether the worker fell silent so soon after that move that it may never have started the
    /// run.
    pub doubted: bool,
    /// Whether the client that asked for the run was told of a failure, and so may believe that the
    /// sandbox is safe in the store. Neither a timeout nor the loss of such a run ends the sandbox.
    /// This is cleared once a later request has seen the run ready.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unconfirmed: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum State {
    Running,
    /// The guest is stopped while `snapshot` is uploaded. If the upload fails, the guest runs
    /// again.
    Pausing {
        snapshot: SnapshotId,
        since: UnixMillis,
    },
    /// The sandbox is in the store, and reserves nothing on any worker.
    Paused {
        since: UnixMillis,
    },
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub snapshot: SnapshotId,
    pub at: UnixMillis,
    /// The command that the checkpoint came before. The label is empty if there is a
    /// `sealed_label`.
    pub label: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sealed_label: Option<Sealed>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum CheckpointChange {
    Propose(Checkpoint),
    /// The checkpoint's command has started, or may have.
    Confirm(SnapshotId),
    /// The checkpoint's command never started.
    Withdraw(SnapshotId),
}
