//! A command together with who asked for it, and in which request.

use std::fmt;

use forkyard_model::{Actor, Trace, UnixMillis};

use crate::Command;

/// What the leader proposes, and what one entry of the log contains.
///
/// A proposal prints as its command's name alone, because Raft logs entries and a sandbox's spec
/// contains secrets.
#[derive(Clone, PartialEq, Eq)]
pub struct Proposal {
    /// `None` if a node acts for itself, in which case the audit log records nothing.
    pub audit: Option<Attribution>,
    /// The request that the command serves. It goes into story lines and workers' orders.
    pub trace: Option<Trace>,
    pub command: Command,
}

/// Who asked for a command and when, as the audit log will record it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Attribution {
    pub actor: Actor,
    pub at: UnixMillis,
}

impl Proposal {
    /// When the leader planned the command or, if the command does not say, when it was asked for.
    pub(crate) fn time(&self) -> Option<UnixMillis> {
        self.command.time().or(self.audit.as_ref().map(|audit| audit.at))
    }
}

impl From<Command> for Proposal {
    fn from(command: Command) -> Self {
        Self { audit: None, trace: None, command }
    }
}

impl fmt::Display for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.command.name())
    }
}

impl fmt::Debug for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
