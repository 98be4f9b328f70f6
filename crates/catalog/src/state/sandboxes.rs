//! The rows of running and paused sandboxes. They are stored, so a field keeps its name and
//! meaning for good.

use std::sync::Arc;

use forkyard_model::story::ReservedTime;
use forkyard_model::{
    Compat, Contents, Epoch, Revision, SandboxId, Sealed, Shape, SnapshotId, Spec, TeamName,
    TemplateName, TokenDigest, Trace, UnixMillis, WorkerName,
};
use serde::{Deserialize, Serialize};

/// A repeat that is overtaken by more requests than this for its sandbox is taken for a new one.
const REQUESTS_REMEMBERED: usize = 16;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sandbox {
    pub id: SandboxId,
    pub team: TeamName,
    pub template: TemplateName,
    /// The sandbox that it was forked from, or whose snapshot it was created from.
    pub parent: Option<SandboxId>,
    pub state: State,
    /// What its run started from or, while it is paused, what its next will.
    pub snapshot: SnapshotId,
    pub shape: Shape,
    pub spec: Arc<Spec>,
    /// The last entry that changed its network policy, or a secret that the policy names.
    pub egress_revision: Revision,
    pub token: TokenDigest,
    /// While it is paused, where it last ran.
    pub worker: WorkerName,
    pub epoch: Epoch,
    pub started_at: UnixMillis,
    /// Its birth, or when it last stopped being paused.
    pub running_since: UnixMillis,
    /// When its timeout passes or, while it is paused, its retention. It may be `NEVER`.
    pub deadline: UnixMillis,
    /// Oldest first. They are on its worker alone, and go when it leaves that worker.
    pub checkpoints: Vec<Checkpoint>,
    /// The last pause, snapshot or checkpoint of it that failed, and why.
    pub setback: Option<(SnapshotId, String)>,
    /// A digest of the request that made it, if that had an idempotency key.
    pub made_by: Option<u64>,
    /// The last request that gave it a new run. Zero for none.
    pub last_request: u64,
    /// Its latest pauses, snapshots, resumes, rollbacks and changes of network policy, so that a
    /// late repeat is recognised.
    pub recent: Vec<u64>,
    /// Present while it runs after a resume or a rollback, if it has a state in the store.
    #[serde(rename = "revival")]
    pub run_origin: Option<RunOrigin>,
    pub saves: Saves,
    /// Present while it is pausing or paused only in order to run elsewhere: its deadline there.
    pub transit: Option<UnixMillis>,
    /// The last time that it lost a run without being asked to.
    pub last_move: Option<Move>,
    /// What captures of that run need, if its worker has been upgraded since the run started.
    pub started_under: Option<Box<(Epoch, Compat)>>,
    /// Up to its last pause.
    #[serde(default, skip_serializing_if = "ReservedTime::is_nothing")]
    pub spent: ReservedTime,
    /// The request that its run is for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ordered_by: Option<Trace>,
}

impl Sandbox {
    pub fn is_paused(&self) -> bool {
        matches!(self.state, State::Paused { .. })
    }

    pub(crate) fn has_seen_request(&self, request: u64) -> bool {
        self.recent.contains(&request)
    }

    pub(crate) fn with_request(mut self, request: u64) -> Self {
        self.recent.drain(..self.recent.len().saturating_sub(REQUESTS_REMEMBERED - 1));
        self.recent.push(request);
        self
    }

    /// Paused as its users see it. To them, one in transit is still running.
    pub fn is_at_rest(&self) -> bool {
        self.is_paused() && self.transit.is_none()
    }

    /// Neither pausing nor in transit.
    pub fn is_settled(&self) -> bool {
        self.pausing().is_none() && self.transit.is_none()
    }

    /// The save that it is restored from if its worker is written off.
    pub fn fails_over_to(&self) -> Option<Save> {
        self.saves.last.filter(|_| self.spec.policy.failover && !self.saves.unheard)
    }

    /// Its last save, unless that is only what its run started from.
    pub(crate) fn newer_save(&self) -> Option<Save> {
        self.saves.last.filter(|save| save.snapshot != self.snapshot)
    }

    /// What a paused sandbox holds. Starting again from a save does not make that save any newer.
    pub(crate) fn paused_state(&self, now: UnixMillis) -> Save {
        let to_here = self.last_move.as_ref().filter(|it| it.to == self.snapshot);
        Save { snapshot: self.snapshot, at: to_here.and_then(|it| it.restored_to).unwrap_or(now) }
    }

    /// The snapshot of the pause that it is in.
    pub fn pausing(&self) -> Option<SnapshotId> {
        match self.state {
            State::Pausing { snapshot, .. } => Some(snapshot),
            _ => None,
        }
    }

    /// How much of its snapshot its run asked for.
    pub(crate) fn contents(&self) -> Contents {
        self.run_origin.map_or(Contents::Everything, |run_origin| run_origin.contents)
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
    /// Durable. It is what the sandbox goes back to if its run is lost.
    pub last: Option<Save>,
    pub under_way: Option<Save>,
    pub due: Option<UnixMillis>,
    /// When and why the last one failed, unless one has worked since.
    pub failure: Option<(UnixMillis, String)>,
    /// Failover was turned on in this run, and nothing shows yet that its worker knows.
    pub unheard: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Save {
    pub snapshot: SnapshotId,
    /// It has all that the sandbox did before this time.
    pub at: UnixMillis,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Move {
    pub cause: Cause,
    pub from: WorkerName,
    /// What it goes on from.
    pub to: SnapshotId,
    /// When its run there was ordered to stop, or was given up.
    pub at: UnixMillis,
    /// The time of the save that it went back to. A drain loses nothing, and has none.
    pub restored_to: Option<UnixMillis>,
    /// When it was given its next run.
    pub landed_at: Option<UnixMillis>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    Drain,
    Failover,
    /// It was left paused at its last save.
    Lost,
}

/// How a sandbox got its present run, and where it goes should that run never start.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunOrigin {
    /// The entry that gave the sandbox to its worker.
    pub ordered: Revision,
    /// `DiskOnly` if the run boots whatever its snapshot holds.
    pub contents: Contents,
    /// The durable snapshot that it would be paused at.
    pub fallback: Save,
    /// What its retention would be counted from.
    pub since: UnixMillis,
    /// It came from transit, and would go back to that.
    pub moved: bool,
    /// Its worker fell silent so soon after that move that it may never have started the run.
    pub doubted: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum State {
    Running,
    /// Its guest is stopped while `snapshot` is uploaded. If that fails, it runs again.
    Pausing {
        snapshot: SnapshotId,
        since: UnixMillis,
    },
    /// It is in the store, and holds nothing on any worker.
    Paused {
        since: UnixMillis,
    },
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub snapshot: SnapshotId,
    pub at: UnixMillis,
    /// The command that it came before. It is empty if there is a `sealed_label`.
    pub label: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sealed_label: Option<Sealed>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum CheckpointChange {
    Propose(Checkpoint),
    /// Its command has started, or may have.
    Confirm(SnapshotId),
    /// Its command never started.
    Withdraw(SnapshotId),
}
