//! Finds the pages that a guest has freed, under a VMM that maps its snapshot as a file.
//!
//! Firecracker maps anonymous memory over each range that its guest reports as free. It tells
//! nobody, and does not count the range as changed. So the pager looks for the gaps between the
//! mappings of the file, and takes each page there that the VMM does not have for zeros.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek};
use std::ops::Range;

use forkyard_snapshot_format::{PAGE_BYTES, Page};
use forkyard_sys::mapping::MEMORY_FILE;
use forkyard_sys::pagemap::Pagemap;
use rangemap::RangeSet;

use crate::stats;

pub struct FreedPages {
    maps: File,
    pagemap: Pagemap,
    /// The pages that were free at the last capture, and that have therefore left the VM's image.
    known: RangeSet<Page>,
}

/// Pages of the guest's, and the address that its first page would have in the same mapping.
#[derive(Debug, Clone, PartialEq, Eq)]
struct Mapping {
    origin: u64,
    pages: Range<Page>,
}

impl FreedPages {
    pub fn of(pid: i32) -> io::Result<Self> {
        let maps = File::open(format!("/proc/{pid}/maps"))?;
        Ok(Self { maps, pagemap: Pagemap::of(pid)?, known: RangeSet::new() })
    }

    /// Returns which of the guest's `pages` have become free since the last call. The VM must be
    /// stopped.
    pub fn take(&mut self, pages: Page) -> io::Result<RangeSet<Page>> {
        self.maps.rewind()?;
        let mut free = RangeSet::new();
        for gap in gaps(BufReader::new(&self.maps), pages)? {
            free.extend(self.pagemap.absent(gap.origin, gap.pages)?);
        }
        let new = RangeSet::from_iter(free.iter().flat_map(|range| self.known.gaps(range)));
        new.iter()
            .for_each(|range| stats::FREED_MEMORY.increment((range.len() * PAGE_BYTES) as u64));
        self.known = free;
        Ok(new)
    }
}

/// The gaps that have one region of the file on both sides. A gap at the edge of a region is left
/// out, since its address cannot be told, and a wrong address would erase pages that are in use.
fn gaps(maps: impl BufRead, pages: Page) -> io::Result<Vec<Mapping>> {
    let mut mappings = Vec::new();
    for line in maps.split(b'\n') {
        mappings.extend(parse(&line?).filter(|mapping| mapping.pages.end <= pages));
    }
    // In this order no two gaps overlap, however a hostile VMM has mapped the file.
    mappings.sort_by_key(|mapping| mapping.pages.start);
    let between = |[before, after]: &[Mapping; 2]| {
        let gap = Mapping { origin: before.origin, pages: before.pages.end..after.pages.start };
        (before.origin == after.origin && !gap.pages.is_empty()).then_some(gap)
    };
    Ok(mappings.array_windows().filter_map(between).collect())
}

/// Parses a line of `/proc/PID/maps`, if it is of the guest's file.
fn parse(line: &[u8]) -> Option<Mapping> {
    let line = str::from_utf8(line).ok()?.strip_suffix(MEMORY_FILE)?.strip_suffix('/')?;
    let mut numbers = line.split(' ').step_by(2).take(2).flat_map(|field| field.split('-'));
    let mut next = || u64::from_str_radix(numbers.next()?, 16).ok();
    let [start, end, offset] = [next()?, next()?, next()?];
    let page = |offset: u64| Page::try_from(offset / PAGE_BYTES as u64).ok();
    let pages = page(offset)?..page(offset.checked_add(end - start)?)?;
    Some(Mapping { origin: start.checked_sub(offset)?, pages })
}

#[test]
fn a_gap_counts_only_within_one_region() {
    // The guest's pages 8 to 15 lie below its pages 0 to 7.
    let maps = "\
        100000-101000 rw-p 00008000 00:2a 5     /files/memory\n\
        101000-103000 rw-p 00000000 00:00 0 \n\
        103000-108000 rw-p 0000b000 00:2a 5     /files/memory\n\
        108000-10a000 rw-p 00000000 00:2a 5     /files/memory\n\
        10a000-10b000 rw-p 00000000 00:00 0 \n\
        10b000-10e000 rw-p 00003000 00:2a 5     /files/memory\n\
        10e000-110000 rw-p 00000000 00:00 0 \n\
        110000-111000 rw-p 00008000 00:2b 6     /guest-memory\n\
        118000-119000 rw-p 00020000 00:2a 5     /files/memory\n";
    let expected =
        [Mapping { origin: 0x108000, pages: 2..3 }, Mapping { origin: 0xf8000, pages: 9..11 }];
    assert_eq!(gaps(maps.as_bytes(), 16).unwrap(), expected);
}
