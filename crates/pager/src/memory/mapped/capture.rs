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
use rangemap::RangeSet;

use super::MappedMemory;
use crate::error::Error;
use crate::layer::Layer;
use crate::memory::Capture;
use crate::page_faults::State;

/// A smaller run of pages frees too little to be worth two more mappings.
const MIN_REMAPPED_PAGES: usize = 16;

/// The guest's faults wait while one piece is protected or remapped, so a piece is small.
pub const PAGES_A_PIECE: Page = 2048;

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

    /// Captures the dirty pages in `within`. The VM must be stopped.
    pub(super) fn capture_dirty(
        &self,
        state: &mut State,
        within: &RangeSet<Page>,
    ) -> Result<Capture, Error> {
        let layer = Layer::memory(self.pages)?;
        for stretch in RangeSet::from_iter(self.unprotected()?).intersection(within) {
            self.protect_range(state, stretch)?;
        }
        let pages: RangeSet<_> = state.uncaptured.intersection(within).collect();
        within.iter().for_each(|range| state.uncaptured.remove(range.clone()));
        // These pages are private now, so they will not fault again until they are remapped.
        pages.iter().for_each(|range| state.backing.remove(range.clone()));
        let layer = Arc::new(layer.capturing(self.process.clone(), pages.clone()));
        state.copying.insert(layer.clone(), pages.clone());
        Ok(Capture { layer, pages, freed: std::mem::take(&mut state.freed), only_in: None })
    }

    /// Halts the VMM for as long as it takes to capture the dirty pages in `within`.
    pub(super) fn capture_running(
        &self,
        within: &RangeSet<Page>,
    ) -> Result<Option<Capture>, Error> {
        let halt = self.brake.halt();
        let mut state = self.faults.state.lock();
        let halt = halt.filter(|halt| halt.is_unbroken());
        halt.map(|_halt| self.capture_dirty(&mut state, within)).transpose()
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

    /// Copies and remaps a piece at a time, so that the pages are never all in memory twice. After
    /// an error the capture is lost, and its pages are dirty again for the next one.
    pub(super) fn copy_and_remap(
        &self,
        capture: &Capture,
        frees_all: &dyn Fn() -> bool,
    ) -> Result<(), Error> {
        let Capture { layer, pages, .. } = capture;
        let mut has_remapped = false;
        let mut can_remap = true;
        let mut pieces = pieces(0..self.pages, PAGES_A_PIECE).filter(|piece| pages.overlaps(piece));
        let copied = pieces.try_for_each(|piece| {
            layer.copy_range(piece.clone())?;
            has_remapped = true;
            let remap = || {
                self.remap_piece(layer, piece.clone())?;
                if self.drops_pages && frees_all() {
                    self.drop_copied_pages(layer, piece)
                } else {
                    Ok(())
                }
            };
            if can_remap && let Err(error) = remap() {
                // The capture may yet be whole, but nothing can be known of this VM's mappings.
                self.faults.failure.raise(&error);
                can_remap = false;
            }
            Ok(())
        });
        let copied = copied.and_then(|()| layer.copy_all());
        let state = &mut *self.faults.state.lock();
        let clean = state.copying.remove(layer).unwrap_or_default();
        if let Err(error) = &copied {
            state.uncaptured.extend(clean);
            // The VM no longer has the pages that were remapped, so no capture could be whole. A
            // copy fails part of the way only if the VMM has ended, or the kernel is out of memory.
            if has_remapped {
                self.faults.failure.raise(error);
            }
        }
        copied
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
        // It does so too if some of the pages have been evicted already.
        let Some(pinned) = layer.pin(&runs) else { return Ok(()) };
        state.backing.overlay(runs.iter().cloned(), layer);
        runs.iter().for_each(|run| state.cold.remove(run.clone()));
        self.map(&mut state, &file, layer.serial(), &runs)?;
        runs.iter().try_for_each(|run| self.faults.register(run.clone(), Report::File))?;
        drop(pinned);
        self.faults.userfault.wake(self.faults.addresses(piece)).context("wake the guest")?;
        drop(state);
        self.faults.premap(runs.into_iter().flat_map(Chunk::covering).map(|(chunk, _)| chunk))
    }
}
