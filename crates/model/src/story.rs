//! What happened to a sandbox, a line at a time. Lines are stored, so a field keeps its name and
//! meaning for good.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Epoch, RequestId, SandboxId, Shape, TeamName, UnixMillis, WorkerName};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Line {
    /// When the line was written, by its writer's clock.
    pub at: UnixMillis,
    /// Control numbers all the lines that it writes in a region, and a worker numbers the lines of
    /// one run.
    pub number: u64,
    pub sandbox: SandboxId,
    pub parent: Option<SandboxId>,
    pub worker: WorkerName,
    pub epoch: Epoch,
    pub request: Option<RequestId>,
    pub kind: Kind,
    pub text: String,
    /// The sandbox's team. Only the lines that control writes have it.
    pub owner: Option<Owner>,
    pub took_ms: Option<u64>,
    pub exit_code: Option<i32>,
    /// The time that the sandbox reserved in its whole life. Only the last line has it.
    pub spent: Option<ReservedTime>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Created,
    /// The sandbox was made from another sandbox, or from a snapshot of one.
    Forked,
    /// Children were forked from the sandbox.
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
    /// The guest had to wait for its host to have memory.
    MemoryWait,
    /// A kind that only a later release knows.
    #[serde(other)]
    Other,
}

/// Identifies a team, and tells it from an earlier team of the same name.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    pub team: TeamName,
    pub first_event: u64,
}

/// The vCPUs and memory that were reserved, multiplied by how long they were reserved.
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

/// Sorts lines from several writers and copies, and keeps each once. A command's line is written
/// when the command starts and again when it ends, and the later line stands.
pub fn collate(lines: &mut Vec<Line>) {
    let place = |line: &Line| (line.at, line.epoch, line.owner.is_none(), line.number);
    lines.sort_by_key(|line| (place(line), line.took_ms.is_none()));
    lines.dedup_by_key(|line| place(line));
}
