//! Counts the rows in each state, without reading them all.

use crate::Catalog;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct RegionCounts {
    pub paused: usize,
    /// The number of runs on silent workers.
    pub unknown: usize,
    pub pending_snapshots: usize,
    pub silent_workers: usize,
}

impl Catalog {
    pub fn region_counts(&self) -> RegionCounts {
        let paused = self.index.by_start.count(&(None, Some(true)));
        let mut region_counts = RegionCounts { paused, ..RegionCounts::default() };
        for worker in self.workers() {
            region_counts.pending_snapshots += self.index.pending_on.count(&worker.offer.name);
            if worker.silent {
                region_counts.silent_workers += 1;
                region_counts.unknown += self.index.runs_on.count(&worker.offer.name);
            }
        }
        region_counts
    }
}
