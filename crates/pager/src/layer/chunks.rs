//! Records which pages of a layer this host has, and where.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use forkyard_snapshot_format::{Chunk, Mask, PAGE_BYTES, Page, Pages, offset_of};
use rustix::fs::{Advice, fadvise, fallocate};

use super::spill::Spilled;
use super::{PUNCH, Space};

/// The sum over all layers of memory. The budget reads it too often to ask each layer.
static RESIDENT_PAGES: AtomicU64 = AtomicU64::new(0);

/// The memory that all this process's layers take.
pub fn resident_bytes() -> u64 {
    RESIDENT_PAGES.load(Relaxed) * PAGE_BYTES as u64
}

/// A chunk that has been captured, written or fetched here.
#[derive(Clone, Copy, Default)]
pub(super) struct Known {
    /// The pages that may not be zeros.
    pub data: Mask,
    /// Those of them that are in the layer's file. The rest are spilled, or only elsewhere.
    pub resident: Mask,
}

pub(super) struct Chunks {
    space: Space,
    known: HashMap<Chunk, Known>,
    pub spilled: Spilled,
    /// How often [`Self::age_page_cache`] has been called since the disk was last used.
    cache_age: u8,
}

impl Chunks {
    pub fn new(space: Space) -> Self {
        Self { space, known: HashMap::new(), spilled: Spilled::default(), cache_age: 0 }
    }

    pub fn get(&self, chunk: Chunk) -> Option<Known> {
        self.known.get(&chunk).copied()
    }

    pub fn iter(&self) -> impl Iterator<Item = (Chunk, Known)> {
        self.known.iter().map(|(chunk, known)| (*chunk, *known))
    }

    pub fn resident(&self, chunk: Chunk) -> Mask {
        self.get(chunk).unwrap_or_default().resident
    }

    /// The pages of `chunk` that are spilled, and not resident too.
    pub fn only_spilled(&self, chunk: Chunk) -> Mask {
        let Known { data, resident } = self.get(chunk).unwrap_or_default();
        (data & self.spilled.mask(chunk)).without(resident)
    }

    /// Whether the pages in `wanted` can be read with no fetch.
    pub fn has(&self, chunk: Chunk, wanted: Mask) -> bool {
        self.get(chunk).is_some_and(|Known { data, resident }| {
            (wanted & data).without(resident).without(self.spilled.mask(chunk)).is_empty()
        })
    }

    /// Changes what is known of a chunk, or with `None` forgets it.
    pub fn set(&mut self, chunk: Chunk, now: Option<Known>) {
        let before = match now {
            Some(known) => self.known.insert(chunk, known),
            None => self.known.remove(&chunk),
        };
        if self.space == Space::Memory {
            let pages = |known: Option<Known>| known.map_or(0, |it| it.resident.count() as u64);
            RESIDENT_PAGES.fetch_add(pages(now).wrapping_sub(pages(before)), Relaxed);
        }
        if now.is_none() {
            self.spilled.retain(chunk, Mask::NONE);
        }
    }

    /// Records that the pages in `written` are now in the layer's file.
    pub fn add(&mut self, chunk: Chunk, written: Mask) {
        let Known { data, resident } = self.get(chunk).unwrap_or_default();
        self.set(chunk, Some(Known { data: data | written, resident: resident | written }));
        self.cache_age = 0;
    }

    /// Writes into `file` those of `pages` that are in `wanted` and not resident yet.
    pub fn write(&mut self, file: &File, pages: &Pages, wanted: Mask) -> io::Result<()> {
        let missing = (pages.mask() & wanted).without(self.resident(pages.chunk()));
        for (page, bytes) in pages.runs(missing) {
            file.write_all_at(bytes, offset_of(page))?;
        }
        self.add(pages.chunk(), missing);
        Ok(())
    }

    /// Reads the pages in `wanted` that this host has, and leaves spilled ones out of memory.
    pub fn read(&mut self, file: &File, chunk: Chunk, wanted: Mask) -> io::Result<Pages> {
        let resident = wanted & self.resident(chunk);
        let spilled = wanted & self.only_spilled(chunk);
        let from_file = |page, buffer: &mut [u8]| file.read_exact_at(buffer, offset_of(page));
        if self.space == Space::Disk || !spilled.is_empty() {
            self.cache_age = 0;
        }
        if spilled.is_empty() {
            return Pages::gather(chunk, resident, from_file);
        }
        let from_spill = self.spilled.read(chunk)?;
        Pages::gather(chunk, resident | spilled, |first: Page, buffer| {
            for (page, buffer) in (first..).zip(buffer.chunks_mut(PAGE_BYTES)) {
                match from_spill.page(page) {
                    Some(bytes) => buffer.copy_from_slice(bytes),
                    None => from_file(page, buffer)?,
                }
            }
            Ok(())
        })
    }

    /// Brings the spilled pages in `wanted` back into the layer's file.
    pub fn restore(&mut self, file: &File, chunk: Chunk, wanted: Mask) -> io::Result<()> {
        let spilled = wanted & self.only_spilled(chunk);
        if spilled.is_empty() {
            Ok(())
        } else {
            self.write(file, &self.spilled.read(chunk)?, spilled)
        }
    }

    /// Takes `pages` out of the layer's file, and so out of every VMM that maps them. Returns how
    /// many were there.
    pub fn punch(&mut self, file: &File, pages: Range<Page>) -> io::Result<usize> {
        let resident = |(chunk, mask)| (self.resident(chunk) & mask).count();
        let count = Chunk::covering(pages.clone()).map(resident).sum();
        if count > 0 {
            fallocate(file, PUNCH, offset_of(pages.start), (pages.len() * PAGE_BYTES) as u64)?;
            for (chunk, mask) in Chunk::covering(pages) {
                if let Some(Known { data, resident }) = self.get(chunk) {
                    self.set(chunk, Some(Known { data, resident: resident.without(mask) }));
                }
            }
        }
        Ok(count)
    }

    /// Has the kernel drop its cache of the layer's disk file or spill file, on the second and third
    /// calls after that file was used. It takes two, because the first only starts to write back
    /// what is dirty.
    pub fn age_page_cache(&mut self) -> bool {
        self.cache_age = self.cache_age.saturating_add(1);
        matches!(self.cache_age, 2 | 3)
    }
}

pub(super) fn drop_page_cache(file: &File) {
    _ = fadvise(file, 0, None, Advice::DontNeed);
}

impl Drop for Chunks {
    fn drop(&mut self) {
        if self.space == Space::Memory {
            let pages = self.known.values().map(|known| known.resident.count() as u64);
            RESIDENT_PAGES.fetch_sub(pages.sum(), Relaxed);
        }
    }
}
