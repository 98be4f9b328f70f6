//! Merges a VM's layers around a capture, so that long lineages stay small.

use std::sync::Arc;

use forkyard_model::SnapshotId;
use tokio::task::block_in_place;

use super::Vm;
use crate::error::Error;
use crate::image::merge::Merge;
use crate::layer::Space;

impl Vm {
    /// Merges the smallest layers of the memory and of the disk, if either has no room for another.
    pub(super) async fn limit_layers(&self) -> Result<(), Error> {
        let base = self.base.lock().clone();
        for (space, extents) in [(Space::Memory, &base.memory), (Space::Disk, &base.disk)] {
            let empty = || self.snapshots.empty_layer(space, self.shape);
            if let Some(merge) = Merge::of_smallest(extents, &self.snapshots.spill, empty).await? {
                self.adopt(space, &merge);
            }
        }
        Ok(())
    }

    /// Says whether the next capture is to shed its sparse layers, and which snapshots' layers are
    /// then exempt.
    pub fn plan_compaction(&self, exempt: Option<Vec<SnapshotId>>) {
        *self.compact_exempt.lock() = exempt;
    }

    /// Starts the compaction that was planned, if any, of the capture that has just been taken.
    pub fn start_compaction(self: &Arc<Self>, id: SnapshotId) {
        let Some(exempt) = self.compact_exempt.lock().take() else { return };
        let vm = Arc::downgrade(self);
        self.snapshots.compact(id, exempt, move |space, merge| {
            vm.upgrade().iter().for_each(|vm| vm.adopt(space, merge));
        });
    }

    /// Has the VM use a merge's new layer. Only `base` keeps the disk's layers from being trimmed
    /// or collected, so no capture or other merge may come between the changes to the two.
    fn adopt(&self, space: Space, merge: &Merge) {
        let _guard = block_in_place(|| self.capture_lock.lock());
        self.rebase(|image| match space {
            Space::Memory => merge.apply(&mut image.memory),
            Space::Disk => {
                self.disk.apply_merge(merge);
                merge.apply(&mut image.disk);
            }
        });
    }
}
