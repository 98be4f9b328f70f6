//! What a worker does about a new assignment.
//!
//! Each order is carried out once. A run that has failed stays in the ledger until control takes it
//! out of the assignment: starting it again would silently roll its sandbox back.

use std::collections::BTreeSet;

use forkyard_catalog::{Assignment, CaptureOrder, RunOrder};
use forkyard_model::{Epoch, Revision, SandboxId, SnapshotId};

/// The orders that a worker has taken up.
#[derive(Debug, Default)]
pub struct Ledger {
    revision: Revision,
    runs: BTreeSet<(SandboxId, Epoch)>,
    captures: BTreeSet<SnapshotId>,
}

/// To be done in the order of its fields, since one assignment can bring a run, a capture of it, and
/// the end of the run that another capture is of.
#[derive(Debug, PartialEq, Eq)]
pub struct Steps<'a> {
    pub start: Vec<&'a RunOrder>,
    /// A guest stays stopped from a pause's capture on, so pauses come last.
    pub capture: Vec<&'a CaptureOrder>,
    pub stop: Vec<(SandboxId, Epoch)>,
}

impl Ledger {
    /// For a worker that has restarted, and found records of these runs, living or dead. It is given
    /// every open capture again, and must not make one twice.
    pub fn adopting(runs: impl IntoIterator<Item = (SandboxId, Epoch)>) -> Self {
        Self { runs: runs.into_iter().collect(), ..Self::default() }
    }

    pub fn revision(&self) -> Revision {
        self.revision
    }

    /// `None` for an assignment that is no newer than the last.
    pub fn reconcile<'a>(&mut self, assignment: &'a Assignment) -> Option<Steps<'a>> {
        if assignment.revision <= self.revision {
            return None;
        }
        let name = |order: &RunOrder| (order.sandbox.clone(), order.epoch);
        let runs = assignment.runs.iter().map(name).collect();
        let captures = assignment.captures.iter().map(|order| order.snapshot).collect();
        let known = std::mem::replace(self, Self { revision: assignment.revision, runs, captures });

        let pauses: BTreeSet<_> = assignment.runs.iter().filter_map(|run| run.pausing).collect();
        let new = assignment.captures.iter().filter(|it| !known.captures.contains(&it.snapshot));
        let mut capture: Vec<_> = new.collect();
        capture.sort_by_key(|order| pauses.contains(&order.snapshot));
        Some(Steps {
            start: assignment.runs.iter().filter(|it| !known.runs.contains(&name(it))).collect(),
            capture,
            stop: known.runs.difference(&self.runs).cloned().collect(),
        })
    }
}
