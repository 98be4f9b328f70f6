//! Tracks how a guest's memory is cut into mappings in its VMM. A process may have only 65,530.

use std::ops::Range;

use forkyard_snapshot_format::Page;
use rangemap::RangeMap;

/// Remapping after captures stops at this many mappings. Further pages stay private, which costs
/// only memory.
pub const MAX_MAPPINGS: usize = 32_768;

#[derive(Clone, Copy, PartialEq, Eq)]
struct Mapping {
    /// Keeps neighbours apart: the kernel may not have merged them, and some calls cannot cross.
    serial: u64,
    shared: bool,
}

/// The mappings that a VMM has now.
pub struct Mappings {
    map: RangeMap<Page, Mapping>,
    serial: u64,
}

impl Mappings {
    pub fn new(pages: Page) -> Self {
        Self { map: [(0..pages, Mapping { serial: 0, shared: false })].into(), serial: 0 }
    }

    pub fn add(&mut self, range: Range<Page>, shared: bool) {
        self.serial += 1;
        self.map.insert(range, Mapping { serial: self.serial, shared });
    }

    pub fn is_full(&self) -> bool {
        self.map.len() >= MAX_MAPPINGS
    }

    pub fn is_shared(&self, page: Page) -> bool {
        self.map.get(&page).is_some_and(|mapping| mapping.shared)
    }

    /// Returns the part of `range` in each mapping, and whether that mapping is shared.
    pub fn split(&self, range: Range<Page>) -> impl Iterator<Item = (Range<Page>, bool)> {
        self.map.overlapping(range.clone()).map(move |(mapping, kind)| {
            (mapping.start.max(range.start)..mapping.end.min(range.end), kind.shared)
        })
    }
}
