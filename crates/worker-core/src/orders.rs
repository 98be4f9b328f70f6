//! Decides what a worker does about a new assignment.
//!
//! The worker's reconciler owns the one [`AcceptedOrders`]. Each order is carried out once. A run
//! that has failed stays accepted until control takes it out of the assignment, because starting it
//! again would silently roll its sandbox back. The state is in memory: after a crash,
//! [`AcceptedOrders::adopting`] rebuilds it from the pager's records of runs.

use std::collections::BTreeSet;

use forkyard_catalog::{Assignment, CaptureOrder, RunOrder};
use forkyard_model::{Epoch, Revision, SandboxId, SnapshotId};

/// The orders that a worker has accepted, as of one revision of its assignment.
#[derive(Debug, Default)]
pub struct AcceptedOrders {
    revision: Revision,
    runs: BTreeSet<(SandboxId, Epoch)>,
    captures: BTreeSet<SnapshotId>,
}

/// What a new assignment changes. The worker acts on the fields in order, since one assignment can
/// bring a run, a capture of that run, and the end of a run that another capture is of.
#[derive(Debug, PartialEq, Eq)]
pub struct OrderChanges<'a> {
    pub start: Vec<&'a RunOrder>,
    /// Pauses come last, because a guest stays stopped from a pause's capture on.
    pub capture: Vec<&'a CaptureOrder>,
    pub stop: Vec<(SandboxId, Epoch)>,
}

impl AcceptedOrders {
    /// The orders of a worker that has restarted and found records of `runs`, living or dead. Every
    /// open capture will count as new again, so the worker must check that it makes none twice.
    pub fn adopting(runs: impl IntoIterator<Item = (SandboxId, Epoch)>) -> Self {
        Self { runs: runs.into_iter().collect(), ..Self::default() }
    }

    pub fn revision(&self) -> Revision {
        self.revision
    }

    /// Accepts the orders of `assignment`, or returns `None` if it is no newer than the last one.
    pub fn reconcile<'a>(&mut self, assignment: &'a Assignment) -> Option<OrderChanges<'a>> {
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
        Some(OrderChanges {
            start: assignment.runs.iter().filter(|it| !known.runs.contains(&name(it))).collect(),
            capture,
            stop: known.runs.difference(&self.runs).cloned().collect(),
        })
    }
}
