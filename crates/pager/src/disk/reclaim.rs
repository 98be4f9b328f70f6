//! Frees space when the host's disk is full: first the pager's cache, and then a ballast file that
//! it keeps for the purpose.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use forkyard_store::Cache;
use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, fallocate, statvfs};

/// The size of the ballast, unless a quarter of the worker's reserve is less.
pub const BALLAST_BYTES: u64 = 64 << 20;
const RESTORE_EVERY: Duration = Duration::from_secs(5);

pub struct SpaceReclaimer {
    dir: PathBuf,
    cache: Arc<Cache>,
    ballast: Mutex<Option<File>>,
}

impl SpaceReclaimer {
    pub fn new(dir: PathBuf, cache: Arc<Cache>) -> Self {
        Self { dir, cache, ballast: Mutex::default() }
    }

    /// Allocates the ballast whenever there is none and the disk has its reserve free.
    pub async fn keep_ballast(self: Arc<Self>, reserve_bytes: u64) {
        loop {
            let reclaimer = self.clone();
            // A failure is ignored: without a ballast, a full disk only makes guests wait sooner.
            _ = tokio::task::spawn_blocking(move || reclaimer.take_ballast(reserve_bytes)).await;
            tokio::time::sleep(RESTORE_EVERY).await;
        }
    }

    fn take_ballast(&self, reserve_bytes: u64) -> io::Result<()> {
        let disk = statvfs(&self.dir)?;
        let bytes = BALLAST_BYTES.min(reserve_bytes / 4);
        let has_space = disk.f_bavail * disk.f_frsize > reserve_bytes.saturating_add(bytes);
        if has_space && self.ballast.lock().is_none() {
            let ballast = tempfile::tempfile_in(&self.dir)?;
            fallocate(&ballast, FallocateFlags::empty(), 0, bytes)?;
            *self.ballast.lock() = Some(ballast);
        }
        Ok(())
    }

    /// Empties the cache, and returns whether it had anything.
    pub fn empty_cache(&self) -> bool {
        let had_any = !self.cache.layers().is_empty();
        self.cache.shrink();
        had_any
    }

    /// Frees some space, and returns whether there was any left to free.
    pub fn reclaim(&self) -> bool {
        self.empty_cache() || self.ballast.lock().take().is_some()
    }
}
