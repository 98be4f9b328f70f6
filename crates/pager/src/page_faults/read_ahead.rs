//! Decides what is fetched along with a page that a guest has missed.
//!
//! Guests walk physical memory downwards as often as upwards, so no direction is assumed.

use std::collections::HashMap;
use std::ops::Range;

use forkyard_snapshot_format::Page;

/// After this many misses in one aligned 2 MiB, the rest of it is fetched.
const MISSES: u8 = 4;
const BLOCK_PAGES: Page = 512;

/// A guest that has had this many blocks is reading in bulk, which no start or small command does.
/// Then one miss near such a block fetches an aligned 8 MiB, and round trips no longer set its pace.
const BULK_BLOCKS: usize = 16;
const SWEEP_BLOCKS: u32 = 4;

#[derive(Default)]
pub struct ReadAhead {
    /// By block.
    misses: HashMap<u32, u8>,
    whole_blocks: usize,
}

impl ReadAhead {
    /// Counts a miss, and returns the pages that are now worth fetching.
    pub fn after_miss(&mut self, page: Page) -> Range<Page> {
        let block = page / BLOCK_PAGES;
        let sweep = block - block % SWEEP_BLOCKS;
        let mut near = sweep.saturating_sub(SWEEP_BLOCKS)..sweep + 2 * SWEEP_BLOCKS;
        let is_whole = |block| self.misses.get(&block) == Some(&MISSES);
        let blocks = if self.whole_blocks >= BULK_BLOCKS && near.any(is_whole) {
            self.misses.extend((sweep..sweep + SWEEP_BLOCKS).map(|block| (block, MISSES)));
            sweep..sweep + SWEEP_BLOCKS
        } else {
            let misses = self.misses.entry(block).or_default();
            self.whole_blocks += usize::from(*misses == MISSES - 1);
            *misses = MISSES.min(*misses + 1);
            block..block + u32::from(*misses == MISSES)
        };
        blocks.start * BLOCK_PAGES..blocks.end * BLOCK_PAGES
    }
}

#[test]
fn it_reads_further_ahead_only_beside_a_bulk_read() {
    let mut ahead = ReadAhead::default();
    let mut miss = |block: u32| ahead.after_miss(block * BLOCK_PAGES + 7).len() / 512;
    for block in (84..100).rev() {
        assert_eq!([(); 4].map(|()| miss(block)), [0, 0, 0, 1]);
    }
    assert_eq!([83, 79, 100, 500].map(miss), [4, 4, 4, 0]);
}
