//! Takes pages out of a layer's file: for good if nothing uses them (*trimming*), and otherwise
//! until a guest next touches them (*eviction*).
//!
//! A page is evicted only if it can be had again. Either it has been *spilled* to the host's disk,
//! or it is *dropped* because the store has it.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use forkyard_snapshot_format::{Chunk, Mask, PAGE_BYTES, Page, Pages, pieces};
use rangemap::RangeSet;

use super::chunks::{Known, drop_page_cache};
use super::spill::{SpillFile, SpillSpace, Spilled};
use super::{Layer, Space, State};
use crate::stats;

/// Each batch waits once for the disk, and its memory is freed when it is done.
const CHUNKS_A_BATCH: usize = 128;

/// Guests' faults and reads wait while one piece is trimmed.
const PAGES_A_TRIM: Page = 2048;

/// What to do with pages that both a spill file and the store could give back.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Prefer {
    /// Spills the pages that were captured here, which the host's cache does not have.
    QuickReturn,
    /// Drops all that the store has, which frees memory at once.
    QuickRelief,
}

/// Where some of a layer's pages are.
#[derive(Clone, Copy, Default)]
pub struct Whereabouts {
    pub resident_bytes: u64,
    pub spilled_bytes: u64,
}

/// Keeps a layer's pages from being evicted.
pub struct Pinned<'a>(&'a Layer);

impl Drop for Pinned<'_> {
    fn drop(&mut self) {
        self.0.state.lock().pins -= 1;
    }
}

fn bytes(pages: usize) -> u64 {
    (pages * PAGE_BYTES) as u64
}

impl Layer {
    /// Frees the pages that are not in `used`. A VM's private copies of them stay.
    pub fn trim(&self, used: &RangeSet<Page>) {
        let state = self.state.lock();
        let here = state
            .chunks
            .iter()
            .map(|(chunk, it)| (chunk, it.resident | state.chunks.spilled.mask(chunk)));
        let here: Vec<_> = here.collect();
        drop(state);
        let mut unused = RangeSet::new();
        for (chunk, pages) in here {
            let used = chunk.mask_of(used);
            if used.is_empty() || !pages.without(used).is_empty() {
                unused.extend(chunk.runs(Mask::ALL.without(used)));
            }
        }
        for piece in unused.into_iter().flat_map(|range| pieces(range, PAGES_A_TRIM)) {
            let mut state = self.state.lock();
            // An imported image cannot be trimmed, and need not be.
            if state.fixed_layout.is_some() || self.forget(&mut state, piece).is_err() {
                return;
            }
        }
    }

    /// Makes `pages` zeros. The layer must not be in any image yet.
    pub fn discard(&self, pages: Range<Page>) -> io::Result<()> {
        self.forget(&mut self.state.lock(), pages)
    }

    fn forget(&self, state: &mut State, pages: Range<Page>) -> io::Result<()> {
        let chunks = &mut state.chunks;
        chunks.punch(&self.file, pages.clone())?;
        // A later manifest may use these pages of a layer that exists elsewhere too.
        let is_only_here = self.stored.get().is_none() && self.remote.is_none();
        for (chunk, gone) in Chunk::covering(pages) {
            chunks.spilled.retain(chunk, Mask::ALL.without(gone));
            let known = chunks.get(chunk).filter(|_| gone != Mask::ALL);
            let zeros = if is_only_here { gone } else { Mask::NONE };
            chunks.set(chunk, known.map(|it| Known { data: it.data.without(zeros), ..it }));
        }
        Ok(())
    }

    /// Returns `None` unless all of `ranges` is resident.
    pub fn pin(&self, ranges: &[Range<Page>]) -> Option<Pinned<'_>> {
        let mut state = self.state.lock();
        let is_resident = |(chunk, wanted): (Chunk, Mask)| {
            let known = state.chunks.get(chunk);
            known.is_some_and(|it| (it.data & wanted).without(it.resident).is_empty())
        };
        ranges.iter().cloned().flat_map(Chunk::covering).all(is_resident).then(|| {
            state.pins += 1;
            Pinned(self)
        })
    }

    /// Drops no page from now on, and returns those chunks of `wanted` that this host lacks. Once
    /// there are none, the layer's object may be collected.
    pub fn keep_local(&self, mut wanted: BTreeMap<Chunk, Mask>) -> BTreeMap<Chunk, Mask> {
        let mut state = self.state.lock();
        state.only_local = true;
        wanted.retain(|chunk, mask| !state.chunks.has(*chunk, *mask));
        wanted
    }

    pub fn whereabouts(&self, pages: &RangeSet<Page>) -> Whereabouts {
        let state = self.state.lock();
        let mut found = Whereabouts::default();
        for (chunk, mask) in pages.iter().cloned().flat_map(Chunk::covering) {
            found.resident_bytes += bytes((state.chunks.resident(chunk) & mask).count());
            found.spilled_bytes += bytes((state.chunks.only_spilled(chunk) & mask).count());
        }
        found
    }

    /// The size of the pages that are spilled and not resident.
    pub fn spilled_bytes(&self) -> u64 {
        let chunks = &self.state.lock().chunks;
        bytes(chunks.iter().map(|(chunk, _)| chunks.only_spilled(chunk).count()).sum())
    }

    /// The size of the resident pages outside `kept`.
    pub fn loose_bytes(&self, kept: &RangeSet<Page>) -> u64 {
        bytes(self.loose(kept).iter().map(|(_, pages)| pages.count()).sum())
    }

    fn loose(&self, kept: &RangeSet<Page>) -> Vec<(Chunk, Mask)> {
        let known: Vec<_> = self.state.lock().chunks.iter().collect();
        let loose =
            known.into_iter().map(|(chunk, it)| (chunk, it.resident.without(chunk.mask_of(kept))));
        loose.filter(|(_, pages)| !pages.is_empty()).collect()
    }

    /// Evicts what it can of the pages outside `kept`, and returns the bytes that it has freed. The
    /// layer must be of memory.
    pub fn evict(&self, kept: &RangeSet<Page>, space: &Arc<SpillSpace>, prefer: Prefer) -> u64 {
        let _alone = self.evicting.lock();
        let mut unwanted = self.loose(kept);
        unwanted.sort_unstable_by_key(|(chunk, _)| *chunk);
        let mut freed = 0;
        for batch in unwanted.chunks(CHUNKS_A_BATCH) {
            let drops = {
                let state = self.state.lock();
                self.may_drop(&state) && (state.is_from_store || prefer == Prefer::QuickRelief)
            };
            if !drops && let Err(error) = self.spill(batch, space) {
                tracing::warn!(%error, "cannot spill memory");
            }
            freed += self.punch(batch);
        }
        freed
    }

    fn may_drop(&self, state: &State) -> bool {
        self.stored.get().is_some() && !state.only_local
    }

    /// Writes to the spill file those chunks of `batch` that it does not have yet.
    fn spill(&self, batch: &[(Chunk, Mask)], space: &Arc<SpillSpace>) -> io::Result<()> {
        let room = space.room_bytes();
        let mut state = self.state.lock();
        let spilled = &mut state.chunks.spilled;
        let new = batch.iter().map(|(chunk, _)| *chunk).filter(|it| spilled.mask(*it).is_empty());
        let new: Vec<_> = new.collect();
        if new.is_empty() || room < PAGE_BYTES as u64 {
            return Ok(());
        }
        let file = spilled.file.clone().map_or_else(|| SpillFile::new(space), Ok)?;
        spilled.file = Some(file.clone());
        drop(state);
        let read = |chunk: Chunk| {
            let chunks = &mut self.state.lock().chunks;
            let pages = chunks.read(&self.file, chunk, Mask::ALL)?;
            // A merge writes pages of zeros too. They need no place anywhere.
            let zeros = chunks.resident(chunk).without(pages.mask());
            chunk.runs(zeros).try_for_each(|run| chunks.punch(&self.file, run).map(drop))?;
            let known = chunks.get(chunk);
            chunks.set(chunk, known.map(|it| Known { data: it.data.without(zeros), ..it }));
            Ok(pages)
        };
        let records = file.append(new.into_iter().map(read), room)?;
        let chunks = &mut self.state.lock().chunks;
        for (chunk, record) in records {
            // Some of the pages may have been trimmed meanwhile.
            chunks.spilled.records.insert(chunk, record);
            chunks.spilled.retain(chunk, chunks.resident(chunk));
        }
        Ok(())
    }

    /// Frees those pages of `batch` that can be had again, and returns their size.
    fn punch(&self, batch: &[(Chunk, Mask)]) -> u64 {
        let mut state = self.state.lock();
        let may_drop = self.may_drop(&state);
        let mut spilled = RangeSet::new();
        let mut dropped = RangeSet::new();
        for &(chunk, pages) in batch.iter().filter(|_| state.pins == 0) {
            let in_file = pages & state.chunks.spilled.mask(chunk);
            spilled.extend(chunk.runs(in_file));
            dropped.extend(chunk.runs(pages.without(in_file)).filter(|_| may_drop));
        }
        let mut punch = |pages: RangeSet<Page>, counter: &metrics::Counter| {
            let freed = pages.into_iter().flat_map(|run| state.chunks.punch(&self.file, run));
            let freed = bytes(freed.sum());
            counter.increment(freed);
            freed
        };
        punch(spilled, &stats::SPILLED) + punch(dropped, &stats::DROPPED)
    }

    /// Rewrites the spill file if it is mostly waste. The old file takes its space until that is done.
    pub fn compact_spill_file(&self, space: &Arc<SpillSpace>) -> io::Result<()> {
        let _alone = self.evicting.lock();
        let old =
            Some(&self.state.lock().chunks.spilled).filter(|it| it.is_mostly_waste()).cloned();
        let Some(old) = old.filter(|it| space.has_room_to_rewrite(it.live_bytes())) else {
            return Ok(());
        };
        let mut live = Vec::from_iter(old.records.keys().copied());
        live.sort_unstable();
        let mut new = Spilled::default();
        for batch in live.chunks(CHUNKS_A_BATCH) {
            let file = new.file.clone().map_or_else(|| SpillFile::new(space), Ok)?;
            let read = |chunk: &Chunk| Ok::<Pages, _>(old.read(*chunk)?.only(old.mask(*chunk)));
            new.records.extend(file.append(batch.iter().map(read), u64::MAX)?);
            new.file = Some(file);
        }
        let spilled = &mut self.state.lock().chunks.spilled;
        live.into_iter().for_each(|chunk| new.retain(chunk, spilled.mask(chunk)));
        *spilled = new;
        Ok(())
    }

    /// Has the kernel drop its cache of this layer's file on the disk, if that file has not been
    /// used lately. Call it at intervals.
    pub fn age_page_cache(&self) {
        let spill_file = {
            let chunks = &mut self.state.lock().chunks;
            if !chunks.age_page_cache() {
                return;
            }
            chunks.spilled.file.clone()
        };
        match self.space {
            Space::Disk => drop_page_cache(&self.file),
            Space::Memory => spill_file.iter().for_each(|it| drop_page_cache(&it.file)),
        }
    }
}
