//! The chunks of memory that a new run fetches first.

use std::collections::HashSet;
use std::sync::Arc;

use forkyard_snapshot_format::Chunk;
use parking_lot::Mutex;

/// A working set has at most 64 MiB, which bounds what a cold host fetches before anything has
/// asked for it.
pub const MAX_WORKING_SET: usize = 1024;

/// The chunks of memory that runs have needed on their way to being ready, oldest finding first.
///
/// The runs that start from a snapshot add to its set. All the captures of one run share a copy of
/// that set, since the kernel and the agent stay at the same addresses down a lineage. So what one
/// child has had to wait for is ready for the children of later forks.
#[derive(Clone, Default)]
pub struct WorkingSet(Arc<Mutex<Vec<Chunk>>>);

impl WorkingSet {
    pub fn new(chunks: Vec<Chunk>) -> Self {
        let set = Self::default();
        set.extend(chunks);
        set
    }

    pub fn chunks(&self) -> Vec<Chunk> {
        self.0.lock().clone()
    }

    pub fn extend(&self, touched: Vec<Chunk>) {
        let mut chunks = self.0.lock();
        let mut known: HashSet<_> = chunks.iter().copied().collect();
        let room = MAX_WORKING_SET - chunks.len();
        chunks.extend(touched.into_iter().filter(|chunk| known.insert(*chunk)).take(room));
    }
}
