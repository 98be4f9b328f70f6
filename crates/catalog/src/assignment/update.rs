//! An assignment as it is sent: only what differs from the assignment that the worker has.

use forkyard_model::{SandboxId, SnapshotId};
use serde::{Deserialize, Serialize};

use crate::{Assignment, CaptureOrder, RunOrder};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Update {
    /// The whole assignment or, if `dropped` is present, only its new and changed runs and
    /// captures.
    pub assignment: Assignment,
    pub dropped: Option<(Vec<SandboxId>, Vec<SnapshotId>)>,
}

impl Assignment {
    /// The update for a worker that has `known`. If the leader does not know what the worker has,
    /// the update is the whole assignment.
    pub fn since(&self, known: Option<&Self>) -> Update {
        let Some(known) = known else { return Update { assignment: self.clone(), dropped: None } };
        let (runs, ended) = compare(&known.runs, &self.runs);
        let (captures, closed) = compare(&known.captures, &self.captures);
        let revision = self.revision;
        let templates = self.templates.clone();
        Update {
            assignment: Self { revision, runs, captures, templates, level: self.level },
            dropped: Some((ended, closed)),
        }
    }

    pub fn updated(&self, Update { assignment, dropped }: Update) -> Self {
        let Some((ended, closed)) = dropped else { return assignment };
        Self {
            runs: merge(&self.runs, assignment.runs, &ended),
            captures: merge(&self.captures, assignment.captures, &closed),
            ..assignment
        }
    }
}

trait Order: Clone + PartialEq {
    type Id: Clone + Ord;
    fn id(&self) -> &Self::Id;
}

impl Order for RunOrder {
    type Id = SandboxId;

    fn id(&self) -> &SandboxId {
        &self.sandbox
    }
}

impl Order for CaptureOrder {
    type Id = SnapshotId;

    fn id(&self) -> &SnapshotId {
        &self.snapshot
    }
}

fn find<'a, O: Order>(orders: &'a [O], id: &O::Id) -> Option<&'a O> {
    orders.binary_search_by(|order| order.id().cmp(id)).ok().map(|at| &orders[at])
}

/// The orders that are new or changed, and the ids of those that are gone.
fn compare<O: Order>(old: &[O], new: &[O]) -> (Vec<O>, Vec<O::Id>) {
    let changed = new.iter().filter(|order| find(old, order.id()) != Some(order));
    let gone = old.iter().map(O::id).filter(|id| find(new, id).is_none());
    (changed.cloned().collect(), gone.cloned().collect())
}

fn merge<O: Order>(old: &[O], changed: Vec<O>, gone: &[O::Id]) -> Vec<O> {
    let stays = |id| gone.binary_search(id).is_err() && find(&changed, id).is_none();
    let mut orders: Vec<_> = old.iter().filter(|order| stays(order.id())).cloned().collect();
    orders.extend(changed);
    orders.sort_by(|a, b| a.id().cmp(b.id()));
    orders
}
