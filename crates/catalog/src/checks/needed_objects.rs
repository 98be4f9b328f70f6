//! Which objects in the store may still be read.
//!
//! An object is needed while a row names it, or while a worker holds the snapshot
//! that it is named after. A worker holds what it was told to upload or has borrowed, since its runs
//! go on using those layers after their snapshot's row has gone. A publish may name only objects
//! that are needed. So one that has been listed and is then not needed never will be.

use std::collections::BTreeSet;

use forkyard_model::{Incarnation, LayerId, LayerUse, Object, Revision, SnapshotId, WorkerName};

use crate::{Catalog, Command, Rejection};

impl Catalog {
    pub fn needs(&self, object: Object) -> bool {
        self.index.uses.contains_key(&object)
            || object.snapshot().is_some_and(|it| self.index.holding.has(&it))
    }

    /// A region that was restored shares objects with one that may yet be started again.
    pub fn may_collect(&self) -> bool {
        self.restore_origin().is_none_or(|restore_origin| restore_origin.unretired.is_empty())
    }

    /// The snapshots that any worker holds, with repeats.
    pub fn held(&self) -> impl Iterator<Item = SnapshotId> {
        self.holds.keys().map(|(snapshot, _)| *snapshot)
    }

    pub fn holds_of(&self, worker: &WorkerName) -> usize {
        self.index.holds_of.count(worker)
    }

    /// The command that drops the holds of a worker which uses only `in_use`, and had taken up the
    /// orders as far as `applied` when it looked.
    pub fn release(
        &self,
        name: &WorkerName,
        incarnation: Incarnation,
        applied: Revision,
        in_use: &BTreeSet<SnapshotId>,
    ) -> Result<Option<Command>, Rejection> {
        let worker = self.incarnate(name, incarnation)?;
        let order = |id: &SnapshotId| self.snapshot(*id)?.pending.as_ref().filter(|it| it.publish);
        // What its last incarnation lent may be in the store, in layers that this one has yet to see.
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

    pub(crate) fn check_live(&self, layers: &[LayerUse]) -> Result<(), Rejection> {
        let dead = layers.iter().find(|layer| !self.needs(Object::Layer(layer.id)));
        dead.map_or(Ok(()), |layer| Err(Rejection::Collected(layer.id)))
    }

    /// An id must be new to the store too, or an upload could overwrite a live object.
    pub(crate) fn check_unused(&self, snapshot: SnapshotId) -> Result<(), Rejection> {
        let [first, last] = [0, u8::MAX].map(|part| Object::Layer(LayerId { snapshot, part }));
        let is_used = self.snapshot(snapshot).is_some()
            || self.needs(Object::Manifest(snapshot))
            || self.index.uses.range(first..=last).next().is_some();
        if is_used { Err(Rejection::IdTaken(snapshot.to_string())) } else { Ok(()) }
    }
}
