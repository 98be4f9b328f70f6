//! Captures a VM's dirty pages while it goes on running.
//!
//! Only [`Memory::freeze`] needs the VM stopped. It write-protects the dirty pages, so each keeps
//! its contents until it has been copied: by [`Memory::settle`], by a child that needs it, or by
//! the fault of a write to it.

use std::ops::Range;
use std::sync::Arc;

use forkyard_image::{Chunk, Page};
use rangemap::RangeSet;

use super::{Memory, State};
use crate::error::{Doing, Error};
use crate::layer::Layer;

/// A smaller run of pages frees too little to be worth two more mappings.
const MIN_REMAPPED_PAGES: usize = 16;

/// The guest's faults wait while one piece is remapped, so a piece is small.
const PAGES_A_PIECE: Page = 2048;

/// What a VM had written since its last capture.
#[derive(Clone)]
pub struct Capture {
    pub layer: Arc<Layer>,
    pub ranges: Vec<Range<Page>>,
}

impl Memory {
    /// The VM must be stopped, and its last capture settled.
    pub fn freeze(&self) -> Result<Capture, Error> {
        let layer = Layer::memory(self.pages)?;
        let mut state = self.state.lock();
        let ranges = self.pagemap.dirty(self.process.address, self.pages);
        let ranges = ranges.doing("find the guest's dirty pages")?;
        let mut windows = ranges.iter().flat_map(|range| state.windows.split(range.clone()));
        let protected =
            windows.try_for_each(|(part, _)| self.userfault.protect(self.addresses(part)));
        drop(windows);
        if let Err(error) = protected.doing("write-protect the guest's memory") {
            self.thaw(&mut state, &ranges);
            return Err(error);
        }
        // These are private now, so they will not fault again until they are remapped.
        ranges.iter().for_each(|range| state.backing.remove(range.clone()));
        let chunks = ranges.iter().cloned().flat_map(Chunk::covering);
        let layer = Arc::new(layer.capturing(self.process.clone(), chunks));
        state.copying = Some((layer.clone(), ranges.iter().cloned().collect::<RangeSet<_>>()));
        Ok(Capture { layer, ranges })
    }

    /// Copies the capture, then frees the VM's own copy of each page that it has not written since.
    ///
    /// After an error the capture is lost, and its pages are dirty again for the next one.
    pub fn settle(&self, capture: &Capture) -> Result<(), Error> {
        if let Err(error) = capture.layer.copy_all() {
            self.thaw(&mut self.state.lock(), &capture.ranges);
            return Err(error);
        }
        let large = capture.ranges.iter().filter(|range| range.len() >= MIN_REMAPPED_PAGES);
        let mut pieces = large.flat_map(|range| {
            let starts = range.clone().step_by(PAGES_A_PIECE as usize);
            starts.map(|start| start..range.end.min(start + PAGES_A_PIECE))
        });
        if let Err(error) = pieces.try_for_each(|piece| self.remap(&capture.layer, piece)) {
            // The capture is whole, but nothing can be known of this VM's mappings any more.
            self.alarm.raise(&error);
        }
        self.state.lock().copying = None;
        Ok(())
    }

    /// Answers a write to a clean page.
    pub(super) fn let_write(&self, state: &mut State, page: Page) -> Result<(), Error> {
        if let Some((layer, clean)) = &mut state.copying {
            layer.rescue(Chunk::of(page));
            clean.remove(page..page + 1);
        }
        self.userfault.unprotect(self.addresses(page..page + 1)).doing("let the guest write")
    }

    /// The guest keeps running. It cannot write a clean page without the lock that is held here,
    /// and a write that is waiting for it goes to the new mapping instead.
    fn remap(&self, layer: &Arc<Layer>, piece: Range<Page>) -> Result<(), Error> {
        let mut state = self.state.lock();
        let clean = state.copying.iter().flat_map(|(_, clean)| clean.overlapping(&piece));
        let runs = clean.map(|run| run.start.max(piece.start)..run.end.min(piece.end));
        let runs: Vec<_> = runs.filter(|run| run.len() >= MIN_REMAPPED_PAGES).collect();
        if runs.is_empty() || state.windows.is_full() {
            return Ok(());
        }
        // Short of descriptors, it only keeps its own copy.
        let Ok(file) = layer.read_only() else { return Ok(()) };
        state.backing.overlay(runs.iter().cloned(), layer);
        self.map(&mut state, &file, &runs)?;
        self.userfault.wake(self.addresses(piece)).doing("wake the guest")?;
        drop(state);
        self.premap(runs.into_iter().flat_map(Chunk::covering).map(|(chunk, _)| chunk))
    }

    fn thaw(&self, state: &mut State, ranges: &[Range<Page>]) {
        state.copying = None;
        let mut windows = ranges.iter().flat_map(|range| state.windows.split(range.clone()));
        let lifted =
            windows.try_for_each(|(part, _)| self.userfault.unprotect(self.addresses(part)));
        // A page left protected would pass for clean, and be missing from every later snapshot.
        if let Err(error) = lifted.doing("undo a failed capture") {
            self.alarm.raise(&error);
        }
    }
}
