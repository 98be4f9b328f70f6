//! Derives the lines that an entry adds to each sandbox's story, and counts the time that sandboxes
//! have run.
//!
//! The lines are no part of the catalog. Every replica derives the same lines, with the same
//! numbers.

use forkyard_model::story::{Kind, Line};
use forkyard_model::{Revision, Trace, UnixMillis};

use super::Entry;
use crate::{Command, EndReason, Proposal, Row, Sandbox, State};

/// An entry's lines are numbered from its revision times this.
const LINES_PER_ENTRY: u64 = 1_000_000;

/// The number of the first line that the entry at `revision` may have.
pub fn first_line_of(Revision(revision): Revision) -> u64 {
    revision.saturating_mul(LINES_PER_ENTRY)
}

/// What the lines of one entry have in common.
pub(super) struct EntryContext {
    now: UnixMillis,
    pub trace: Option<Trace>,
    is_rollback: bool,
}

impl EntryContext {
    pub fn of(proposal: &Proposal) -> Self {
        Self {
            now: proposal.time().unwrap_or_default(),
            trace: proposal.trace,
            is_rollback: matches!(proposal.command, Command::Rollback { .. }),
        }
    }
}

impl Entry<'_> {
    pub(super) fn add_story_line(&mut self, sandbox: &Sandbox, kind: Kind, text: String) {
        self.story.push(Line {
            at: self.context.now,
            number: first_line_of(self.revision).saturating_add(self.story.len() as u64),
            sandbox: sandbox.id.clone(),
            parent: sandbox.parent.clone(),
            worker: sandbox.worker.clone(),
            epoch: sandbox.epoch,
            request: self.context.trace.map(|trace| trace.request),
            kind,
            text,
            owner: self.catalog.owner(&sandbox.team).ok(),
            took_ms: None,
            exit_code: None,
            spent: (kind == Kind::Ended).then(|| sandbox.reserved_time(self.context.now)),
        });
    }

    /// Adds the story line and the usage for a change to a sandbox. Call it before `new` takes the
    /// place of `old`.
    pub(super) fn record_change(&mut self, old: Option<&Sandbox>, new: &mut Sandbox) {
        if old.is_none_or(|old| old.epoch != new.epoch) {
            new.ordered_by = self.context.trace;
        }
        if let Some(old) = old.filter(|old| !old.is_at_rest() && new.is_at_rest()) {
            new.spent = old.reserved_time(self.context.now);
            self.charge(old);
        }
        let change = match old {
            Some(old) => describe_change(old, new, self.context.is_rollback),
            None => Some(match &new.parent {
                Some(parent) => (Kind::Forked, format!("from sandbox {parent}")),
                None => (Kind::Created, format!("from template {}", new.template)),
            }),
        };
        change.into_iter().for_each(|(kind, text)| self.add_story_line(new, kind, text));
    }

    pub(super) fn record_end(&mut self, sandbox: &Sandbox, reason: &EndReason) {
        self.charge(sandbox);
        self.add_story_line(sandbox, Kind::Ended, reason.to_string());
    }

    /// Adds the time since a sandbox last started or resumed to its team's total.
    fn charge(&mut self, sandbox: &Sandbox) {
        let time = sandbox.time_since_resume(self.context.now);
        if !time.is_nothing() {
            let before = self.catalog.reserved_time.get(&sandbox.team).copied().unwrap_or_default();
            self.put(Row::ReservedTime(sandbox.team.clone(), before.plus(time)));
        }
    }
}

fn describe_change(old: &Sandbox, new: &Sandbox, is_rollback: bool) -> Option<(Kind, String)> {
    let last_failure = new.last_failure.as_ref().filter(|_| new.last_failure != old.last_failure);
    let last_failure = last_failure.map(|(_, why)| why.clone());
    let snapshot = new.snapshot;
    Some(match new.state {
        _ if is_rollback => (Kind::RolledBack, format!("to snapshot {snapshot}")),
        State::Running if old.is_at_rest() => (Kind::Resumed, format!("from snapshot {snapshot}")),
        State::Running if old.epoch != new.epoch => {
            (Kind::Moved, format!("from {}, at snapshot {snapshot}", old.worker))
        }
        State::Pausing { .. } if old.state != new.state && new.transit.is_some() => {
            (Kind::Moving, "its worker is being drained, or is short of memory".to_owned())
        }
        State::Pausing { snapshot, .. } if old.state != new.state => {
            (Kind::Pausing, format!("into snapshot {snapshot}"))
        }
        State::Paused { .. } if new.is_at_rest() && !old.is_at_rest() => {
            let why = last_failure.map(|why| format!(": {why}")).unwrap_or_default();
            (Kind::Paused, format!("at snapshot {snapshot}{why}"))
        }
        State::Paused { .. } if !old.is_paused() => {
            (Kind::Moving, format!("back to snapshot {snapshot}: {}", last_failure?))
        }
        _ => {
            let failed =
                new.saves.failure.as_ref().filter(|it| Some(*it) != old.saves.failure.as_ref());
            (Kind::CaptureFailed, last_failure.or(failed.map(|(_, why)| why.clone()))?)
        }
    })
}
