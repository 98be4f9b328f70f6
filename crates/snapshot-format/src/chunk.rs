//! Pages, and the aligned groups of 16 in which they are copied, compressed and fetched.

use std::ops::{BitAnd, BitOr, BitOrAssign, Range};

use rangemap::RangeSet;
use serde::{Deserialize, Serialize};

pub const PAGE_BYTES: usize = 4096;
pub const CHUNK_PAGES: u32 = 16;
pub const CHUNK_BYTES: usize = CHUNK_PAGES as usize * PAGE_BYTES;

/// A page's number in its address space, which can therefore have 16 TiB.
pub type Page = u32;

pub fn offset_of(page: Page) -> u64 {
    u64::from(page) * PAGE_BYTES as u64
}

/// How many pages an address space of this size has.
pub fn pages_in(mib: u32) -> Page {
    mib.saturating_mul((1 << 20) / PAGE_BYTES as u32)
}

/// Cuts `range` into pieces of at most `pages`.
pub fn pieces(range: Range<Page>, pages: Page) -> impl Iterator<Item = Range<Page>> {
    range.clone().step_by(pages as usize).map(move |first| first..range.end.min(first + pages))
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Chunk(pub u32);

impl Chunk {
    pub fn of(page: Page) -> Self {
        Self(page / CHUNK_PAGES)
    }

    pub fn pages(self) -> Range<Page> {
        self.0 * CHUNK_PAGES..(self.0 + 1) * CHUNK_PAGES
    }

    /// The chunks that `range` touches, each with the part of it that is touched.
    pub fn covering(range: Range<Page>) -> impl Iterator<Item = (Self, Mask)> {
        let end = if range.is_empty() { 0 } else { range.end.div_ceil(CHUNK_PAGES) };
        (range.start / CHUNK_PAGES..end).map(Self).map(move |chunk| (chunk, chunk.mask(&range)))
    }

    /// The pages of this chunk that lie in `range`.
    pub fn mask(self, range: &Range<Page>) -> Mask {
        let own = self.pages();
        let below = |page: Page| (1u32 << (page.clamp(own.start, own.end) - own.start)) - 1;
        Mask((below(range.end) & !below(range.start)) as u16)
    }

    /// The pages of this chunk that are among `pages`.
    pub fn mask_of(self, pages: &RangeSet<Page>) -> Mask {
        pages.overlapping(self.pages()).fold(Mask::NONE, |mask, range| mask | self.mask(range))
    }

    /// The runs of consecutive pages in `mask`.
    pub fn runs(self, mask: Mask) -> impl Iterator<Item = Range<Page>> {
        let first = self.pages().start;
        let mut left = u32::from(mask.0);
        std::iter::from_fn(move || {
            let start = (left != 0).then(|| left.trailing_zeros())?;
            let end = start + (left >> start).trailing_ones();
            left &= !0 << end;
            Some(first + start..first + end)
        })
    }
}

/// Some of the pages of a chunk. Bit 0 is its first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mask(pub u16);

impl Mask {
    pub const NONE: Self = Self(0);
    pub const ALL: Self = Self(u16::MAX);

    pub fn is_empty(self) -> bool {
        self == Self::NONE
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    pub fn has(self, page: Page) -> bool {
        self.0 & 1 << (page % CHUNK_PAGES) != 0
    }

    pub fn count(self) -> usize {
        self.0.count_ones() as usize
    }
}

impl BitAnd for Mask {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl BitOr for Mask {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitOrAssign for Mask {
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}

/// The contents of one chunk, with its pages of zeros left out.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Pages {
    pub(crate) chunk: Chunk,
    pub(crate) mask: Mask,
    /// The pages in `mask`, back to back.
    pub(crate) bytes: Vec<u8>,
}

impl Pages {
    pub fn zeros(chunk: Chunk) -> Self {
        Self { chunk, mask: Mask::NONE, bytes: Vec::new() }
    }

    /// Undoes [`Self::bytes`]. Returns `None` if `bytes` are not as long as the pages in `mask`.
    pub fn from_bytes(chunk: Chunk, mask: Mask, bytes: Vec<u8>) -> Option<Self> {
        (bytes.len() == mask.count() * PAGE_BYTES).then_some(Self { chunk, mask, bytes })
    }

    /// The pages that are not zeros, back to back.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Makes zeros of the pages that are not in `kept`.
    pub fn only(&self, kept: Mask) -> Self {
        let runs: Vec<_> = self.runs(kept).map(|(_, bytes)| bytes).collect();
        Self { chunk: self.chunk, mask: self.mask & kept, bytes: runs.concat() }
    }

    /// Returns `None` for a page of zeros.
    pub fn page(&self, page: Page) -> Option<&[u8]> {
        self.runs(self.chunk.mask(&(page..page + 1))).next().map(|(_, bytes)| bytes)
    }

    /// Collects the pages in `wanted`. `read` fills its buffer from the page given onwards.
    pub fn gather<E>(
        chunk: Chunk,
        wanted: Mask,
        mut read: impl FnMut(Page, &mut [u8]) -> Result<(), E>,
    ) -> Result<Self, E> {
        static ZEROS: [u8; PAGE_BYTES] = [0; PAGE_BYTES];
        let mut bytes = vec![0; wanted.count() * PAGE_BYTES];
        let mut mask = Mask::NONE;
        for run in chunk.runs(wanted) {
            let start = mask.count() * PAGE_BYTES;
            read(run.start, &mut bytes[start..start + run.len() * PAGE_BYTES])?;
            for (page, at) in run.zip((start..).step_by(PAGE_BYTES)) {
                if bytes[at..at + PAGE_BYTES] != ZEROS {
                    if at != mask.count() * PAGE_BYTES {
                        bytes.copy_within(at..at + PAGE_BYTES, mask.count() * PAGE_BYTES);
                    }
                    mask |= chunk.mask(&(page..page + 1));
                }
            }
        }
        bytes.truncate(mask.count() * PAGE_BYTES);
        Ok(Self { chunk, mask, bytes })
    }

    pub fn chunk(&self) -> Chunk {
        self.chunk
    }

    /// The pages that are not zeros.
    pub fn mask(&self) -> Mask {
        self.mask
    }

    /// The runs of pages in `within` that are not zeros, each with its first page.
    pub fn runs(&self, within: Mask) -> impl Iterator<Item = (Page, &[u8])> {
        self.chunk.runs(self.mask & within).map(|run| {
            let start = (self.mask & self.chunk.mask(&(0..run.start))).count() * PAGE_BYTES;
            (run.start, &self.bytes[start..start + run.len() * PAGE_BYTES])
        })
    }
}
