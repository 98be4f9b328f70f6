//! Plans the release of the holds that a worker no longer needs.

use std::collections::BTreeSet;

use forkyard_model::{Incarnation, Revision, SnapshotId, WorkerName};

use crate::{Catalog, Command, Rejection};

impl Catalog {
    /// The command that drops the holds of a worker which uses only `in_use`, and had taken up the
    /// orders as far as `applied` when it looked.
    pub fn release(
        &self,
        name: &WorkerName,
        incarnation: Incarnation,
        applied: Revision,
        in_use: &BTreeSet<SnapshotId>,
    ) -> Result<Option<Command>, Rejection> {
        let worker = self.current_worker(name, incarnation)?;
        let order = |id: &SnapshotId| self.snapshot(*id)?.pending.as_ref().filter(|it| it.publish);
        // What the worker's previous incarnation lent may be in the store, in layers that this
        // incarnation has yet to see.
        let mut uploads = self.index.pending_on.get(name).filter_map(order);
        if uploads.any(|order| order.ordered < worker.registered) {
            return Ok(None);
        }
        let unused = self.index.holds_of.get(name).filter(|id| {
            let hold = self.holds.get(&(**id, name.clone()));
            hold.is_some_and(|it| it.since <= applied)
                && !in_use.contains(id)
                && order(id).is_none()
        });
        let snapshots: Vec<_> = unused.copied().collect();
        let worker = name.clone();
        Ok((!snapshots.is_empty()).then_some(Command::Release { worker, incarnation, snapshots }))
    }
}
