//! Shrinks a running VM, and forgets what its guest has freed.
//!
//! A shrink takes three steps, and the guest is stopped only for a moment of the first.
//! 1. **Write back.** The dirty pages go into a new layer, as in a capture, and `base` gets that
//!    layer. No snapshot is made. `base` is then of no one instant, but the VM still equals `base`
//!    plus its dirty pages, which is all that the next capture needs.
//! 2. **Drop.** The guest's private copies of clean pages are dropped, and `base` backs them.
//! 3. **Mark.** The pages are marked as *cold*, so that the budget may evict them from their layers.
//!    A page is cold until the guest next touches it.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use forkyard_snapshot_format::{PAGE_BYTES, Page, pages_in, pieces};
use rangemap::RangeSet;

use super::Vm;
use crate::error::Error;
use crate::image::Extents;
use crate::memory::{Backing, GuestMemory};

/// A capture waits while one piece is dropped, so a piece is small.
const PAGES_A_PIECE: Page = 4096;

/// Each write-back adds a layer. They are merged at the next capture, or when there are this many.
const MERGE_AT_LAYERS: usize = 128;
/// A snapshot can name only 256 layers, so write-backs stop here if the merge waits for the store.
const MAX_WRITTEN_LAYERS: usize = 180;

impl Vm {
    pub fn pages(&self) -> Page {
        pages_in(self.shape.memory_mib)
    }

    /// Whether the VM has a guest.
    pub fn is_bound(&self) -> bool {
        self.is_bound.load(Ordering::Acquire)
    }

    /// Takes away the guest's pages in `within`, except its working set. Without `write_back`, its
    /// dirty pages stay. Returns about how many bytes it took, or `None` if the VM is too busy. This
    /// call blocks.
    pub fn shrink(
        self: &Arc<Self>,
        within: Range<Page>,
        write_back: bool,
    ) -> Result<Option<u64>, Error> {
        let memory = self.memory()?;
        // The slot keeps the VM from being closed meanwhile.
        let Ok(_slot) = self.copy_slots.try_acquire() else { return Ok(None) };
        if self.failure.check().is_err() {
            return Ok(None);
        }
        let mut cold = RangeSet::from([within.clone()]);
        self.working_set()?.chunks().iter().for_each(|chunk| cold.remove(chunk.pages()));
        let layers = self.base.lock().memory.layers().len();
        if layers >= MERGE_AT_LAYERS {
            tokio::spawn(self.clone().merge_written_layers());
        }
        let write_back = write_back && layers < MAX_WRITTEN_LAYERS;
        if write_back && memory.can_shrink() && !self.write_back(&**memory, &cold)? {
            return Ok(None);
        }
        for piece in cold
            .iter()
            .filter(|_| memory.can_shrink())
            .flat_map(|range| pieces(range.clone(), PAGES_A_PIECE))
        {
            let _guard = self.capture_lock.lock();
            let base = self.base.lock().clone();
            // After a failure, nothing can be known of the VMM's mappings.
            memory.drop_clean(piece, &base.memory).inspect_err(|it| self.failure.raise(it))?;
        }
        Ok(Some((memory.mark_cold(&cold) * PAGE_BYTES) as u64))
    }

    /// Returns false if the VMM could not be halted.
    fn write_back(&self, memory: &dyn GuestMemory, within: &RangeSet<Page>) -> Result<bool, Error> {
        let mut written_back = self.capture_lock.lock();
        let Some(capture) = memory.write_back(within)? else { return Ok(false) };
        // The image keeps the new layer from being trimmed during the copy.
        let image = self.rebase(|image| capture.apply(&mut image.memory));
        written_back.extend(capture.pages.iter().cloned());
        drop(written_back);
        let copied =
            memory.copy(&capture, &|| true).inspect_err(|_| self.remove_lost_capture(&capture));
        self.snapshots.discard(image);
        copied.map(|()| true)
    }

    /// Takes away what an emulator has translated for the guest, and returns the serials of the layers
    /// that have it. This call blocks.
    pub fn shrink_emulator(&self) -> Result<Vec<u64>, Error> {
        let memory = self.memory()?;
        let slot = self.copy_slots.try_acquire().ok();
        let slot = slot.filter(|_| memory.can_shrink() && self.failure.check().is_ok());
        let code = slot.map(|_slot| memory.drop_code(&self.snapshots)).transpose()?;
        Ok(code.unwrap_or_default().layers().into_keys().map(|layer| layer.serial()).collect())
    }

    /// After a failure the layers stay, and the next shrink or capture tries again.
    async fn merge_written_layers(self: Arc<Self>) {
        let Ok(_alone) = self.merging.try_lock() else { return };
        tokio::select! {
            _ = self.limit_layers() => {}
            _ = self.failure.raised() => {}
        }
    }

    /// Takes what the guest has freed or discarded out of `base`, so that it can be trimmed without
    /// waiting for a capture.
    pub fn forget_freed(&self) {
        let faults = self.memory.get().and_then(|memory| memory.fault_handler());
        let _guard = self.capture_lock.lock();
        let freed = faults.map(|it| std::mem::take(&mut it.state.lock().freed)).unwrap_or_default();
        let has_freed = |base: &Extents| freed.iter().any(|it| base.within(it.clone()).count() > 0);
        let base = self.base.lock().clone();
        if self.disk.take_discarded() || has_freed(&base.memory) {
            self.rebase(|image| {
                freed.iter().for_each(|range| image.memory.remove(range.clone()));
                // This is read under the lock of `base`, or it could undo a capture of the disk.
                image.disk = self.disk.below_head();
            });
        }
    }

    /// The pages that the guest has from layers, or would get from them if it touched them.
    pub fn backing(&self) -> Backing {
        self.memory.get().map(|memory| memory.backing()).unwrap_or_default()
    }

    /// The serials of the layers that the VM's memory is made of.
    pub fn layers(&self) -> Vec<u64> {
        let base = self.base.lock().clone();
        let faults = self.memory.get().and_then(|memory| memory.fault_handler());
        let backing = faults.map(|faults| faults.backing()).unwrap_or_default();
        let layers = base.memory.layers().into_keys().chain(backing.layers().into_keys());
        layers.map(|layer| layer.serial()).collect()
    }
}
