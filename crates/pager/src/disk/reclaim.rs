//! What the pager gives up when the host's disk is full: its cache, and then a ballast.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use forkyard_store::Cache;
use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, fallocate, statvfs};

/// Or a quarter of the reserve, if that is less.
const BALLAST_BYTES: u64 = 64 << 20;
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

    /// Takes the ballast whenever there is none and the disk has its reserve.
    pub async fn keep_ballast(self: Arc<Self>, reserve_bytes: u64) {
        loop {
            let reclaimer = self.clone();
            // Without one, a full disk only makes guests wait sooner.
            _ = tokio::task::spawn_blocking(move || reclaimer.take_ballast(reserve_bytes)).await;
            tokio::time::sleep(RESTORE_EVERY).await;
        }
    }

    fn take_ballast(&self, reserve_bytes: u64) -> io::Result<()> {
        let (disk, bytes) = (statvfs(&self.dir)?, BALLAST_BYTES.min(reserve_bytes / 4));
        let has_space = disk.f_bavail * disk.f_frsize > reserve_bytes.saturating_add(bytes);
        if has_space && self.ballast.lock().is_none() {
            let ballast = tempfile::tempfile_in(&self.dir)?;
            fallocate(&ballast, FallocateFlags::empty(), 0, bytes)?;
            *self.ballast.lock() = Some(ballast);
        }
        Ok(())
    }

    /// Says whether there was anything in it.
    pub fn empty_cache(&self) -> bool {
        let had_any = !self.cache.layers().is_empty();
        self.cache.shrink();
        had_any
    }

    /// Says whether there was anything left to give up.
    pub fn reclaim(&self) -> bool {
        self.empty_cache() || self.ballast.lock().take().is_some()
    }
}
