//! Tracks how a guest's memory is cut into mappings in its VMM. A process may have only 65,530.

use std::ops::Range;

use forkyard_snapshot_format::Page;
use rangemap::RangeMap;

/// Remapping after captures stops at this many mappings. Further pages stay private, which costs
/// only memory.
pub const MAX_MAPPINGS: usize = 32_768;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Anonymous memory in which the kernel supplies zeros, with no trip to the pager.
    Zeros,
    /// Anonymous memory that the pager fills.
    Copied,
    /// The file of the layer with this serial.
    Layer(u64),
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Mapping {
    /// Keeps neighbours apart: the kernel may not have merged them, and some calls cannot cross.
    serial: u64,
    kind: Kind,
}

/// The mappings that a VMM has now.
pub struct Mappings {
    map: RangeMap<Page, Mapping>,
    serial: u64,
}

impl Mappings {
    pub fn new(pages: Page) -> Self {
        Self { map: [(0..pages, Mapping { serial: 0, kind: Kind::Zeros })].into(), serial: 0 }
    }

    pub fn add(&mut self, range: Range<Page>, kind: Kind) {
        self.serial += 1;
        self.map.insert(range, Mapping { serial: self.serial, kind });
    }

    pub fn is_full(&self) -> bool {
        self.map.len() >= MAX_MAPPINGS
    }

    /// Returns the part of `range` in each mapping, and that mapping's kind.
    pub fn split(&self, range: Range<Page>) -> impl Iterator<Item = (Range<Page>, Kind)> {
        self.map.overlapping(range.clone()).map(move |(pages, mapping)| {
            (pages.start.max(range.start)..pages.end.min(range.end), mapping.kind)
        })
    }
}
