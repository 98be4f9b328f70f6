//! The rows of ended sandboxes. They are stored, so a field keeps its name and meaning for good.

use std::fmt;

use forkyard_model::limits::MAX_REASON_CHARS;
use forkyard_model::{Revision, SandboxId, TeamName, WorkerName};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum EndReason {
    /// `request` tells a repeat of one kill from a second kill.
    Killed {
        request: u64,
    },
    TimedOut,
    RetentionPassed,
    WorkerRestarted(WorkerName),
    WorkerRemoved(WorkerName),
    /// The sandbox was running when the backup that its region was restored from was taken.
    NotInBackup,
    Failed(String),
    /// A run never became ready. If the run was to resume the sandbox, the sandbox goes back to
    /// being paused.
    NotStarted(String),
}

impl EndReason {
    /// The same reason, with its text cut to the length that the catalog keeps.
    pub fn shortened(self) -> Self {
        match self {
            Self::Failed(text) => Self::Failed(text.chars().take(MAX_REASON_CHARS).collect()),
            Self::NotStarted(text) => {
                Self::NotStarted(text.chars().take(MAX_REASON_CHARS).collect())
            }
            other => other,
        }
    }
}

impl fmt::Display for EndReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Killed { .. } => f.write_str("it was killed"),
            Self::TimedOut => f.write_str("its timeout passed"),
            Self::RetentionPassed => f.write_str("it was paused for longer than its retention"),
            Self::WorkerRestarted(worker) => {
                write!(f, "its worker, {worker}, was restarted after losing its pager or its host")
            }
            Self::WorkerRemoved(worker) => {
                write!(f, "its worker, {worker}, was lost, and an operator removed it")
            }
            Self::NotInBackup => {
                f.write_str("the region was restored from a backup, at which it was running")
            }
            Self::Failed(reason) => write!(f, "it failed: {reason}"),
            Self::NotStarted(reason) => write!(f, "it did not start: {reason}"),
        }
    }
}

/// What is remembered of a sandbox after it ends, so that its owner can learn why.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ended {
    pub id: SandboxId,
    pub team: TeamName,
    pub reason: EndReason,
    pub revision: Revision,
    /// The parent is remembered so that the sandbox's descendants stay in their family tree.
    pub parent: Option<SandboxId>,
    pub role: Role,
}

/// What an ended sandbox is to its family, which decides how long it is remembered.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Role {
    /// The sandbox has a living child or a kept snapshot, so it is never forgotten.
    Source,
    /// A descendant of the sandbox is a `Source`.
    Link,
    /// The sandbox is in no family tree.
    #[serde(rename = "Spare")]
    Unlinked,
}
