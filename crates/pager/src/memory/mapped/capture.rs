//! The steps of a capture, for mapped memory. `vm/capture.rs` describes them in order.
//!
//! A captured page is write-protected, so it keeps its contents until it has been copied: by the
//! copy step, by a child that needs it, or by the fault of a write to it.
//!
//! Captures may overlap. A page is clean in one of them at most: to be in a later capture it had to
//! be written, and so copied into the earlier one.

use std::ops::Range;
use std::sync::Arc;

use forkyard_snapshot_format::{Chunk, Page, pieces};
use forkyard_sys::IoContext;
use forkyard_sys::userfault::Report;
use parking_lot::MutexGuard;

use super::MappedMemory;
use crate::error::Error;
use crate::layer::Layer;
use crate::memory::Capture;
use crate::page_faults::State;

/// A smaller run of pages frees too little to be worth two more mappings.
const MIN_REMAPPED_PAGES: usize = 16;

/// The guest's faults wait while one piece is protected or remapped, so a piece is small.
const PAGES_A_PIECE: Page = 2048;

impl MappedMemory {
    /// Protects the dirty pages a piece at a time, while the guest runs. Pages that it writes
    /// meanwhile are protected again when the capture is taken.
    pub(super) fn write_protect_dirty(&self) -> Result<(), Error> {
        let mut pieces = self.unprotected()?.into_iter().flat_map(|s| pieces(s, PAGES_A_PIECE));
        pieces.try_for_each(|piece| {
            let mut state = self.faults.state.lock();
            let protected = self.protect_range(&mut state, piece);
            MutexGuard::unlock_fair(state);
            protected
        })
    }

    /// The VM must be stopped.
    pub(super) fn capture_dirty(&self) -> Result<Capture, Error> {
        let layer = Layer::memory(self.pages)?;
        let mut state = self.faults.state.lock();
        for stretch in self.unprotected()? {
            self.protect_range(&mut state, stretch)?;
        }
        let pages = std::mem::take(&mut state.uncaptured);
        // These pages are private now, so they will not fault again until they are remapped.
        pages.iter().for_each(|range| state.backing.remove(range.clone()));
        let layer = Arc::new(layer.capturing(self.process.clone(), pages.clone()));
        state.copying.insert(layer.clone(), pages.clone());
        Ok(Capture { layer, pages, only_in: None })
    }

    fn unprotected(&self) -> Result<Vec<Range<Page>>, Error> {
        let unprotected = self.pagemap.unprotected(self.process.address, self.pages);
        Ok(unprotected.context("scan the guest's memory")?)
    }

    fn protect_range(&self, state: &mut State, within: Range<Page>) -> Result<(), Error> {
        let dirty = self.pagemap.dirty(self.process.address, within);
        for range in dirty.context("find the guest's dirty pages")? {
            // The range is recorded before it is protected, or a failure could leave a page that
            // passes for clean.
            state.uncaptured.insert(range.clone());
            let mut mappings = state.mappings.split(range);
            let protected = mappings.try_for_each(|(part, _)| {
                self.faults.userfault.protect(self.faults.addresses(part))
            });
            protected.context("write-protect the guest's memory")?;
        }
        Ok(())
    }

    /// After an error the capture is lost, and its pages are dirty again for the next one.
    pub(super) fn copy_pending(&self, capture: &Capture) -> Result<(), Error> {
        if let Err(error) = capture.layer.copy_all() {
            let state = &mut *self.faults.state.lock();
            state.uncaptured.extend(state.copying.remove(&capture.layer).unwrap_or_default());
            return Err(error);
        }
        Ok(())
    }

    pub(super) fn remap_clean(&self, capture: &Capture) {
        let large = capture.pages.iter().filter(|range| range.len() >= MIN_REMAPPED_PAGES);
        let mut pieces = large.flat_map(|range| pieces(range.clone(), PAGES_A_PIECE));
        if let Err(error) = pieces.try_for_each(|piece| self.remap_piece(&capture.layer, piece)) {
            // The capture is whole, but nothing can be known of this VM's mappings any more.
            self.faults.failure.raise(&error);
        }
        self.faults.state.lock().copying.remove(&capture.layer);
    }

    /// Remaps one piece while the guest runs. The guest cannot write a clean page while `state` is
    /// locked, and a write that waits for the lock goes to the new mapping instead.
    fn remap_piece(&self, layer: &Arc<Layer>, piece: Range<Page>) -> Result<(), Error> {
        let mut state = self.faults.state.lock();
        let clean =
            state.copying.get(layer).into_iter().flat_map(|clean| clean.overlapping(&piece));
        let runs = clean.map(|run| run.start.max(piece.start)..run.end.min(piece.end));
        let runs: Vec<_> = runs.filter(|run| run.len() >= MIN_REMAPPED_PAGES).collect();
        if runs.is_empty() || state.mappings.is_full() {
            return Ok(());
        }
        // If the pager is short of descriptors, the VM only keeps its own copy.
        let Ok(file) = layer.read_only() else { return Ok(()) };
        state.backing.overlay(runs.iter().cloned(), layer);
        self.map(&mut state, &file, &runs)?;
        runs.iter().try_for_each(|run| self.faults.register(run.clone(), Report::File))?;
        self.faults.userfault.wake(self.faults.addresses(piece)).context("wake the guest")?;
        drop(state);
        self.faults.premap(runs.into_iter().flat_map(Chunk::covering).map(|(chunk, _)| chunk))
    }
}
