//! Finds the objects in the store that this host still depends on. The others may be collected.

use std::collections::{BTreeMap, BTreeSet};

use forkyard_rpc::pager::InUse;
use forkyard_snapshot_format::Chunk;

use super::LocalSnapshots;
use super::trim::alive;

impl LocalSnapshots {
    /// Returns the snapshots that this host has or borrows from, and the stored layers that may yet
    /// be read or be put in a manifest. This call blocks.
    ///
    /// As in [`super::trim`], what is alive at the start covers all that is made later. The
    /// snapshots are read first, so one that is released meanwhile has left its layers in an image.
    pub fn in_use(&self) -> InUse {
        let mut whole = BTreeSet::from_iter(self.ids());
        let (images, fault_handlers) = {
            let mut tracked = self.tracked.lock();
            (alive(&mut tracked.images), alive(&mut tracked.fault_handlers))
        };
        let extents = images.iter().flat_map(|image| [&image.memory, &image.disk]);
        let mut used: BTreeSet<_> =
            extents.flat_map(|it| it.layers().into_keys()).cloned().collect();
        // A VM goes on mapping a layer that has been merged, but needs its object only for faults.
        for backing in fault_handlers.iter().map(|handler| handler.backing()) {
            for layer in backing.layers().into_keys() {
                if used.contains(layer) || (layer.stored().is_none() && layer.remote().is_none()) {
                    continue;
                }
                let ranges = backing.iter().filter(|(_, other)| *other == layer);
                let chunks = ranges.flat_map(|(range, _)| Chunk::covering(range));
                if !layer.keep_local(chunks) {
                    used.insert(layer.clone());
                }
            }
        }
        let mut layers = BTreeMap::new();
        for layer in used {
            match layer.stored() {
                Some(stored) => _ = layers.insert(stored.id, stored.usage()),
                // A borrowed layer's id is unknown until its lender has stored it.
                None => whole.extend(layer.remote().map(|remote| remote.snapshot())),
            }
        }
        layers.retain(|id, _| !whole.contains(&id.snapshot));
        whole.extend(layers.keys().map(|id| id.snapshot));
        InUse {
            snapshots: whole.into_iter().collect(),
            only_layers: layers.into_values().collect(),
            cached: self.cache.layers(),
        }
    }
}
