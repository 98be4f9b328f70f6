//! Decides which extents of a snapshot are mapped into a VMM, and which are copied when they are
//! touched.

use std::collections::HashSet;
use std::ops::Range;

use forkyard_snapshot_format::{Chunk, Extents, Page};

/// A smaller extent is cheaper to copy when it is touched than to map for every child.
const MIN_SHARED_PAGES: usize = 4;
const MAX_SHARED: usize = 4096;
/// This many more extents are mapped, however small, if they lie in the working set and so will be
/// touched.
const MAX_HOT: usize = 2048;

/// A smaller run of zeros is not worth a mapping that saves its faults the trip to the pager.
const MIN_ZERO_PAGES: Page = 64;
const MAX_ZEROS: Page = 2048;

/// The mappings for a snapshot. What is in neither list is zeros that the kernel serves.
pub struct Plan<'a, L> {
    /// Mapped from the layer's file, so that clean pages exist once on the host.
    pub shared: Vec<(Range<Page>, &'a L)>,
    /// Anonymous, and filled by the pager page by page.
    pub copied: Vec<Range<Page>>,
}

impl<'a, L: Clone + Ord> Plan<'a, L> {
    pub fn of(extents: &'a Extents<L>, pages: Page, hot: &HashSet<Chunk>) -> Self {
        let mut lengths: Vec<_> = extents.iter().map(|(range, _)| range.len()).collect();
        lengths.sort_unstable_by(|a, b| b.cmp(a));
        let min_shared =
            lengths.get(MAX_SHARED).map_or(0, |length| length + 1).max(MIN_SHARED_PAGES);
        let min_zeros = MIN_ZERO_PAGES.max(pages / MAX_ZEROS);

        let mut plan = Self { shared: Vec::new(), copied: Vec::new() };
        let mut hot_places = 0..MAX_HOT;
        for (range, layer) in extents.iter() {
            let mut is_hot =
                || hot.contains(&Chunk::of(range.start)) && hot_places.next().is_some();
            if range.len() >= min_shared || is_hot() {
                plan.shared.push((range, layer));
                continue;
            }
            let last_shared = plan.shared.last().map_or(0, |(shared, _)| shared.end);
            match plan.copied.last_mut() {
                Some(last) if last.end > last_shared && range.start - last.end < min_zeros => {
                    last.end = range.end;
                }
                _ => plan.copied.push(range),
            }
        }
        plan
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::page_faults::mappings::MAX_MAPPINGS;

    #[test]
    fn a_small_extent_is_copied_and_never_across_a_shared_one() {
        let extents: Extents<_> =
            [(0..1, 'a'), (3..4, 'b'), (4..20, 'a'), (20..21, 'b'), (900..902, 'a')]
                .into_iter()
                .collect();
        let plan = Plan::of(&extents, 1024, &HashSet::new());
        assert_eq!(plan.shared, [(4..20, &'a')]);
        assert_eq!(plan.copied, [0..4, 20..21, 900..902]);
        let plan = Plan::of(&extents, 1024, &[Chunk(0)].into());
        assert_eq!((plan.shared.len(), plan.copied), (3, vec![20..21, 900..902]));
    }

    #[test]
    fn the_most_fragmented_memory_fits_a_process() {
        let pages = 16 << 20;
        for (stride, length) in [(5, 4), (70, 1), (100, 8), (9000, 2)] {
            let starts = (0..pages - stride).step_by(stride as usize).take(200_000);
            let extents: Extents<_> = starts.map(|at| (at..at + length + at % 2, at % 3)).collect();
            let plan = Plan::of(&extents, pages, &(0..pages / 16).map(Chunk).collect());
            assert!(2 * (plan.shared.len() + plan.copied.len()) < MAX_MAPPINGS, "stride {stride}");
        }
    }
}
