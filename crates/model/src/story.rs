//! What happened to a sandbox, a line at a time. Lines are stored, so a field keeps its name and
//! meaning for good.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Epoch, RequestId, SandboxId, Shape, TeamName, UnixMillis, WorkerName};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Line {
    /// By its writer's clock.
    pub at: UnixMillis,
    /// Control numbers all of a region's lines, and a worker those of one run.
    pub number: u64,
    pub sandbox: SandboxId,
    pub parent: Option<SandboxId>,
    pub worker: WorkerName,
    pub epoch: Epoch,
    pub request: Option<RequestId>,
    pub kind: Kind,
    pub text: String,
    /// On the lines that control writes.
    pub owner: Option<Owner>,
    pub took_ms: Option<u64>,
    pub exit_code: Option<i32>,
    /// On the last line.
    pub spent: Option<ReservedTime>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Created,
    /// It was born of another sandbox, or of a snapshot of one.
    Forked,
    /// Children were forked from it.
    Branched,
    Ready,
    Snapshot,
    CaptureFailed,
    Pausing,
    Paused,
    Resumed,
    RolledBack,
    Moving,
    Moved,
    WorkerSilent,
    WorkerBack,
    Ended,
    Console,
    Command,
    /// One that a later release wrote.
    #[serde(other)]
    Other,
}

/// A team, told from an earlier one of the same name.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    pub team: TeamName,
    pub first_event: u64,
}

/// What was reserved, times how long it was.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReservedTime {
    pub vcpu_ms: u64,
    pub mib_seconds: u64,
}

impl ReservedTime {
    pub fn by(shape: Shape, time: Duration) -> Self {
        let times = |amount: u32, unit_ms: u128| {
            (time.as_millis() * u128::from(amount) / unit_ms).try_into().unwrap_or(u64::MAX)
        };
        Self { vcpu_ms: times(shape.vcpus, 1), mib_seconds: times(shape.memory_mib, 1000) }
    }

    pub fn plus(self, more: Self) -> Self {
        Self {
            vcpu_ms: self.vcpu_ms.saturating_add(more.vcpu_ms),
            mib_seconds: self.mib_seconds.saturating_add(more.mib_seconds),
        }
    }

    pub fn is_nothing(&self) -> bool {
        *self == Self::default()
    }
}

/// Puts lines from several writers and copies in order, each once. A command is written when it
/// starts and again when it ends, and the later one stands.
pub fn collate(lines: &mut Vec<Line>) {
    let place = |line: &Line| (line.at, line.epoch, line.owner.is_none(), line.number);
    lines.sort_by_key(|line| (place(line), line.took_ms.is_none()));
    lines.dedup_by_key(|line| place(line));
}
