//! Adds, narrows and drops the holds that keep a snapshot's objects from collection for a worker.

use forkyard_model::{Incarnation, LayerUse, SnapshotId, TeamName, WorkerName};

use super::Entry;
use crate::state::workers::by_snapshot;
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
            let row = self.catalog.snapshot(snapshot).filter(|_| self.catalog.has_layer_holds());
            self.put(Row::Hold(Hold {
                snapshot,
                worker: worker.clone(),
                since: self.revision,
                team: row.and_then(|row| row.team.clone()),
                layers: Vec::new(),
                narrowed: false,
            }));
            // A worker can release only the holds that are no newer than its assignment.
            self.reassign(worker);
        }
    }

    /// Records a published snapshot's own layers in its holds. The layers then count for their team
    /// until they are dead, even if no worker ever narrows its hold.
    pub(super) fn record_held_layers(&mut self, snapshot: SnapshotId, layers: &[LayerUse]) {
        if !self.catalog.has_layer_holds() {
            return;
        }
        let Some(own) = by_snapshot(layers).remove(&snapshot) else { return };
        let holders = self.catalog.index.holders_of.get(&snapshot);
        let holds = holders.filter_map(|it| self.catalog.holds.get(&(snapshot, it.clone())));
        for hold in holds.cloned().collect::<Vec<_>>() {
            self.put(Row::Hold(Hold { layers: own.clone(), ..hold }));
        }
    }

    /// Drops a worker's holds on `snapshots`, or narrows them to those of their layers that are in
    /// `except`.
    pub(super) fn drop_holds(
        &mut self,
        worker: &WorkerName,
        snapshots: Vec<SnapshotId>,
        except: &[LayerUse],
    ) {
        let except = by_snapshot(except);
        for snapshot in snapshots {
            let Some(hold) = self.catalog.holds.get(&(snapshot, worker.clone())) else { continue };
            match except.get(&snapshot).and_then(|used| hold.narrowed_to(used)) {
                Some(left) if left == *hold => {}
                Some(left) => self.put(Row::Hold(left)),
                None => self.delete(Key::Hold(snapshot, worker.clone())),
            }
        }
    }

    /// Keeps a deleted team's holds from counting for a later team of the same name.
    pub(super) fn disown_holds(&mut self, team: &TeamName) {
        let holds = self.catalog.holds.values().filter(|hold| hold.team.as_ref() == Some(team));
        for hold in holds.cloned().collect::<Vec<_>>() {
            self.put(Row::Hold(Hold { team: None, ..hold }));
        }
    }
}
