//! How many rows are in each state, counted without reading them all.

use crate::Catalog;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Census {
    pub paused: usize,
    /// The runs on silent workers.
    pub unknown: usize,
    pub pending_snapshots: usize,
    pub silent_workers: usize,
}

impl Catalog {
    pub fn census(&self) -> Census {
        let paused = self.index.by_start.count(&(None, Some(true)));
        let mut census = Census { paused, ..Census::default() };
        for worker in self.workers() {
            census.pending_snapshots += self.index.pending_on.count(&worker.offer.name);
            if worker.silent {
                census.silent_workers += 1;
                census.unknown += self.index.runs_on.count(&worker.offer.name);
            }
        }
        census
    }
}
