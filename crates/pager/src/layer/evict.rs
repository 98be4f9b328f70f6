//! Takes pages out of a layer's file: for good if nothing uses them (*trimming*), and otherwise
//! until a guest next touches them (*eviction*).
//!
//! A page is evicted only if it can be had again. Either it has been *spilled* to the host's disk,
//! or it is *dropped* because the store has it.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use forkyard_snapshot_format::{Chunk, Mask, PAGE_BYTES, Page};
use rangemap::RangeSet;

use super::chunks::{Known, drop_page_cache};
use super::spill::{SpillFile, SpillSpace};
use super::{Layer, Space, State};
use crate::stats;

/// Each batch waits once for the disk, and its memory is freed when it is done.
const CHUNKS_A_BATCH: usize = 128;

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
        let mut wasteful = self.state.lock().chunks.iter().collect::<Vec<_>>();
        wasteful.retain(|(chunk, known)| {
            let used = chunk.mask_of(used);
            used.is_empty() || !known.data.without(used).is_empty()
        });
        for (chunk, _) in wasteful {
            let mut state = self.state.lock();
            // An imported image cannot be trimmed, and need not be.
            if state.fixed_layout.is_some()
                || self.trim_chunk(&mut state, chunk, chunk.mask_of(used)).is_err()
            {
                return;
            }
        }
    }

    /// Makes `pages` zeros. The layer must not be in any image yet.
    pub fn discard(&self, pages: Range<Page>) -> io::Result<()> {
        let mut state = self.state.lock();
        Chunk::covering(pages).try_for_each(|(chunk, unused)| {
            let data = state.chunks.get(chunk).unwrap_or_default().data;
            self.trim_chunk(&mut state, chunk, data.without(unused))
        })
    }

    fn trim_chunk(&self, state: &mut State, chunk: Chunk, used: Mask) -> io::Result<()> {
        let chunks = &mut state.chunks;
        chunks.punch(&self.file, chunk, Mask::ALL.without(used))?;
        let Some(Known { data, resident }) = chunks.get(chunk).filter(|_| !used.is_empty()) else {
            chunks.set(chunk, None);
            return Ok(());
        };
        // A later manifest may use the other pages of a layer that exists elsewhere too.
        if self.stored.get().is_none() && self.remote.is_none() {
            chunks.set(chunk, Some(Known { data: data & used, resident }));
        }
        // A spilled chunk that is mostly waste comes back, to be spilled again without the waste.
        if chunks.spilled.mask(chunk).count() > 2 * (chunks.spilled.mask(chunk) & used).count() {
            chunks.restore(&self.file, chunk, used)?;
            chunks.spilled.remove(chunk);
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
        let mut spill_file = self.evicting.lock();
        let mut unwanted = self.loose(kept);
        unwanted.sort_unstable_by_key(|(chunk, _)| *chunk);
        let mut freed = 0;
        for batch in unwanted.chunks(CHUNKS_A_BATCH) {
            let drops = {
                let state = self.state.lock();
                self.may_drop(&state) && (state.is_from_store || prefer == Prefer::QuickRelief)
            };
            if !drops && let Err(error) = self.spill(batch, &mut spill_file, space) {
                tracing::warn!(%error, "cannot spill memory");
            }
            freed += batch.iter().map(|(chunk, pages)| self.punch(*chunk, *pages)).sum::<u64>();
        }
        freed
    }

    fn may_drop(&self, state: &State) -> bool {
        self.stored.get().is_some() && !state.only_local
    }

    /// Writes to the spill file those chunks of `batch` that it does not have yet.
    fn spill(
        &self,
        batch: &[(Chunk, Mask)],
        file: &mut Option<Arc<SpillFile>>,
        space: &Arc<SpillSpace>,
    ) -> io::Result<()> {
        if space.room_bytes() < PAGE_BYTES as u64 {
            return Ok(());
        }
        let mut contents = Vec::new();
        for &(chunk, _) in batch {
            let chunks = &mut self.state.lock().chunks;
            if chunks.spilled.mask(chunk).is_empty() {
                let pages = chunks.read(&self.file, chunk, Mask::ALL)?;
                // A merge writes pages of zeros too. They need no place anywhere.
                let zeros = chunks.resident(chunk).without(pages.mask());
                chunks.punch(&self.file, chunk, zeros)?;
                let known = chunks.get(chunk);
                chunks.set(chunk, known.map(|it| Known { data: it.data.without(zeros), ..it }));
                contents.extend(Some(pages).filter(|pages| !pages.mask().is_empty()));
            }
        }
        if contents.is_empty() {
            return Ok(());
        }
        let file = match file {
            Some(file) => file,
            None => file.insert(SpillFile::new(space)?.into()),
        };
        let records = file.write(&contents)?;
        drop_page_cache(&file.file);
        for (chunk, record) in records {
            let chunks = &mut self.state.lock().chunks;
            match chunks.get(chunk) {
                Some(_) => chunks.spilled.insert(file, chunk, record),
                None => file.erase(chunk),
            }
        }
        Ok(())
    }

    /// Frees those of `pages` that can be had again, and returns their size.
    fn punch(&self, chunk: Chunk, pages: Mask) -> u64 {
        let mut state = self.state.lock();
        if state.pins > 0 {
            return 0;
        }
        let spilled = pages & state.chunks.spilled.mask(chunk);
        let dropped = if self.may_drop(&state) { pages.without(spilled) } else { Mask::NONE };
        let mut punch = |pages| bytes(state.chunks.punch(&self.file, chunk, pages).unwrap_or(0));
        let spilled_bytes = punch(spilled);
        let dropped_bytes = punch(dropped);
        stats::SPILLED.increment(spilled_bytes);
        stats::DROPPED.increment(dropped_bytes);
        spilled_bytes + dropped_bytes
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
