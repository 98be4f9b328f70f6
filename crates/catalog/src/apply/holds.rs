//! Adds and drops the holds that keep a snapshot's objects from collection for a worker.

use forkyard_model::{Incarnation, SnapshotId, WorkerName};

use super::Entry;
use crate::{Hold, Key, Rejection, Row};

impl Entry<'_> {
    pub(super) fn hold_snapshot(
        &mut self,
        worker: &WorkerName,
        incarnation: Incarnation,
        snapshot: SnapshotId,
    ) -> Result<(), Rejection> {
        self.catalog.current_worker(worker, incarnation)?;
        if !self.catalog.holds.contains_key(&(snapshot, worker.clone())) {
            self.catalog.check_unused(snapshot)?;
            self.add_hold(snapshot, worker);
        }
        Ok(())
    }

    pub(super) fn add_hold(&mut self, snapshot: SnapshotId, worker: &WorkerName) {
        if !self.catalog.holds.contains_key(&(snapshot, worker.clone())) {
            self.put(Row::Hold(Hold { snapshot, worker: worker.clone(), since: self.revision }));
            // A worker can release only the holds that are no newer than its assignment.
            self.reassign(worker);
        }
    }

    pub(super) fn drop_holds(&mut self, worker: &WorkerName, snapshots: Vec<SnapshotId>) {
        for snapshot in snapshots {
            if self.catalog.holds.contains_key(&(snapshot, worker.clone())) {
                self.delete(Key::Hold(snapshot, worker.clone()));
            }
        }
    }
}
