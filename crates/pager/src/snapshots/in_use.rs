//! Finds the objects in the store that this host still depends on. The others may be collected.

use std::collections::BTreeSet;

use forkyard_model::SnapshotId;
use forkyard_snapshot_format::Chunk;

use super::LocalSnapshots;
use super::trim::alive;
use crate::layer::Layer;

impl LocalSnapshots {
    /// Returns the snapshots that this host has, and those that named the layers which may yet be
    /// read from the store or be put in a manifest. This call blocks.
    ///
    /// As in [`super::trim`], what is alive at the start covers all that is made later. The
    /// snapshots are read first, so one that is released meanwhile has left its layers in an image.
    pub fn in_use(&self) -> Vec<SnapshotId> {
        let mut used = BTreeSet::from_iter(self.ids());
        let (images, fault_handlers) = {
            let mut tracked = self.tracked.lock();
            (alive(&mut tracked.images), alive(&mut tracked.fault_handlers))
        };
        for image in &images {
            let layers = image.memory.layers().into_keys().chain(image.disk.layers().into_keys());
            used.extend(layers.filter_map(|layer| named_after(layer)));
        }
        // A VM goes on mapping a layer that has been merged, but needs its object only for faults.
        for backing in fault_handlers.iter().map(|handler| handler.backing()) {
            for layer in backing.layers().into_keys() {
                let Some(id) = named_after(layer).filter(|id| !used.contains(id)) else { continue };
                let ranges = backing.iter().filter(|(_, other)| *other == layer);
                let chunks = ranges.flat_map(|(range, _)| Chunk::covering(range));
                if !layer.keep_local(chunks) {
                    used.insert(id);
                }
            }
        }
        used.into_iter().collect()
    }
}

fn named_after(layer: &Layer) -> Option<SnapshotId> {
    layer
        .stored()
        .map(|stored| stored.id.snapshot)
        .or(layer.remote().map(|remote| remote.snapshot()))
}
