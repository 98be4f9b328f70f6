//! Copies a capture's pending pages from its VM into its layer.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use forkyard_snapshot_format::{Chunk, Mask, PAGE_BYTES, Page, Pages, offset_of};
use parking_lot::MutexGuard;
use rangemap::RangeSet;

use super::{Layer, State};
use crate::error::Error;

/// The place from which a capture's pages are copied.
pub struct ProcessMemory {
    /// Either `/proc/PID/mem`, which unlike a pid can never come to mean another process, or a file
    /// to which the VMM has written its changes.
    pub file: File,
    /// The offset of the guest's first page in `file`.
    pub address: u64,
}

impl Layer {
    /// Marks `pages` as pending, to be copied from `source`.
    pub fn capturing(mut self, source: Arc<ProcessMemory>, pages: RangeSet<Page>) -> Self {
        let state = self.state.get_mut();
        state.source = Some(source);
        state.pending = pages;
        self
    }

    /// How much a capture has yet to copy into this layer.
    pub fn pending_bytes(&self) -> u64 {
        let state = self.state.lock();
        state.pending.iter().map(|pages| (pages.len() * PAGE_BYTES) as u64).sum()
    }

    /// Copies a chunk, so that the VM which is being captured may write to it. If the copy fails,
    /// the layer is lost but the VM is not.
    pub fn copy_before_write(&self, chunk: Chunk) {
        _ = self.copy(&mut self.state.lock(), chunk);
    }

    /// Blocks until nothing in `pages` is pending.
    pub fn copy_range(&self, pages: Range<Page>) -> Result<(), Error> {
        let mut state = self.state.lock();
        let next =
            |state: &State| Some(state.pending.overlapping(&pages).next()?.start.max(pages.start));
        while let Some(page) = next(&state) {
            self.copy(&mut state, Chunk::of(page))?;
            // Lets others take the lock, since a guest may be waiting for one chunk.
            MutexGuard::bump(&mut state);
        }
        Ok(())
    }

    /// Blocks until nothing is pending.
    pub fn copy_all(&self) -> Result<(), Error> {
        self.copy_range(0..Page::MAX)?;
        self.state.lock().source = None;
        Ok(())
    }

    /// Copies a chunk's pending pages. The layer stays locked throughout: otherwise a second,
    /// slower copy could see what the guest wrote after the first one let it go on.
    pub(super) fn copy(&self, state: &mut State, chunk: Chunk) -> Result<(), Error> {
        let wanted = chunk.mask_of(&state.pending);
        let Some(source) = state.source.clone().filter(|_| wanted != Mask::NONE) else {
            return Ok(());
        };
        if state.lost.is_none() {
            let read = |page, buffer: &mut [u8]| {
                source.file.read_exact_at(buffer, source.address + offset_of(page))
            };
            match Pages::gather(chunk, wanted, read)
                .and_then(|pages| state.chunks.write(&self.file, &pages, wanted))
            {
                Ok(()) => state.pending.remove(chunk.pages()),
                Err(error) => {
                    state.lost = Some(format!("the parent's memory could not be copied: {error}"));
                }
            }
        }
        state.lost.clone().map_or(Ok(()), |reason| Err(Error::Lost(reason)))
    }
}
