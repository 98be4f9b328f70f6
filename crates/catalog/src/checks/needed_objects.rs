//! Decides which objects in the store may still be read.
//!
//! An object is needed while a row names it, or while a worker holds the snapshot that it is named
//! after. A worker holds what it was told to upload or has borrowed, since its runs go on using
//! those layers after their snapshot's row has gone. Once the worker uses only some of the layers,
//! its hold is narrowed, and names those layers as any other row does. A publish may name only
//! objects that are needed. So an object that the collector has listed, and that is then not
//! needed, never will be needed again.

use forkyard_model::{LayerId, LayerUse, Object, SnapshotId, WorkerName};

use crate::state::workers::LAYER_HOLDS_LEVEL;
use crate::{Catalog, Rejection};

impl Catalog {
    pub fn needs(&self, object: Object) -> bool {
        self.index.uses.contains_key(&object)
            || object.snapshot().is_some_and(|it| self.index.holders_of.has(&it))
    }

    /// Whether unneeded objects may be deleted. They may not while the region shares them with a
    /// region that it was restored from, and that may yet be started again.
    pub fn may_collect(&self) -> bool {
        self.restore_origin().is_none_or(|restore_origin| restore_origin.unretired.is_empty())
    }

    pub(crate) fn has_layer_holds(&self) -> bool {
        self.level() >= LAYER_HOLDS_LEVEL
    }

    /// The snapshots that any worker holds, in whole or in part, with repeats.
    pub fn held(&self) -> impl Iterator<Item = SnapshotId> {
        self.holds.keys().map(|(snapshot, _)| *snapshot)
    }

    pub fn holds_of(&self, worker: &WorkerName) -> usize {
        self.index.holds_of.count(worker)
    }

    pub(crate) fn check_live(&self, layers: &[LayerUse]) -> Result<(), Rejection> {
        let dead = layers.iter().find(|layer| !self.needs(Object::Layer(layer.id)));
        dead.map_or(Ok(()), |layer| Err(Rejection::Collected(layer.id)))
    }

    /// Checks that a snapshot's id is new. It must be new to the store too, or an upload could
    /// overwrite a live object.
    pub(crate) fn check_unused(&self, snapshot: SnapshotId) -> Result<(), Rejection> {
        let [first, last] = [0, u8::MAX].map(|part| Object::Layer(LayerId { snapshot, part }));
        let is_used = self.snapshot(snapshot).is_some()
            || self.needs(Object::Manifest(snapshot))
            || self.index.uses.range(first..=last).next().is_some();
        if is_used { Err(Rejection::IdTaken(snapshot.to_string())) } else { Ok(()) }
    }
}
