//! Gives the host back the disk blocks and the memory that the guest no longer needs.
//!
//! The kernel reports free memory by itself. The agent adds what the kernel would not do: it
//! discards the disk's free blocks, drops the page cache, and waits for the reports before a
//! snapshot. One thread does this in the background, and each flush has a thread of its own. A
//! step that fails only costs the host space, so no failure is reported.

mod cache;
mod discard_drive;
mod disk;
mod free_pages;
mod schedule;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use schedule::Schedule;

/// A smaller cache is not worth reading again after the guest has been idle.
const MIN_IDLE_CACHE_BYTES: u64 = 16 << 20;
/// Reports come 2 s after a free, and less memory than this is uploaded sooner.
const MIN_SNAPSHOT_SAVING_BYTES: u64 = 32 << 20;

/// A guest is busy if its commands use a quarter of a processor over this time.
const BUSY_WINDOW: Duration = Duration::from_millis(100);

/// Whether the guest had a cache worth exempting when its disk was last seen in use. A child goes by
/// this, since a look of its own would slow its start.
static HAD_CACHE: AtomicBool = AtomicBool::new(false);

pub struct Reclaimer {
    /// Whether this run makes a template, whose cache is warmed for its sandboxes to share.
    is_in_a_build: Arc<AtomicBool>,
    /// Whether this run may have a parent's cache that is not exempt yet.
    may_have_inherited: bool,
    /// Tells the background thread to exempt that cache.
    inherited: Sender<()>,
}

impl Reclaimer {
    pub fn start() -> io::Result<Self> {
        // A kernel that lacks either setting still works.
        _ = free_pages::configure();
        _ = cache::enable_accounting();
        _ = discard_drive::open();
        let is_in_a_build = Arc::<AtomicBool>::default();
        let (inherited, receiver) = mpsc::channel();
        let shared = is_in_a_build.clone();
        thread::Builder::new().spawn(move || work_in_background(&receiver, &shared))?;
        Ok(Self { is_in_a_build, may_have_inherited: false, inherited })
    }

    pub fn begin_run(&mut self, is_new_sandbox: bool, is_in_a_build: bool) {
        // A template's cache became exempt before its capture.
        let is_from_a_template = self.is_in_a_build.swap(is_in_a_build, Ordering::Relaxed);
        self.may_have_inherited =
            is_new_sandbox && !is_from_a_template && HAD_CACHE.load(Ordering::Relaxed);
    }

    /// Call this after each reply to the host, so that the work does not delay a handshake.
    pub fn exempt_inherited_cache(&mut self) {
        if std::mem::take(&mut self.may_have_inherited) {
            _ = self.inherited.send(());
        }
    }

    /// Returns the work of one flush, which blocks. With `with_memory`, the flush also keeps unneeded
    /// memory out of the snapshot that follows.
    pub fn flush(&self, with_memory: bool) -> impl FnOnce() + use<> {
        let is_in_a_build = self.is_in_a_build.load(Ordering::Relaxed);
        move || {
            if with_memory && free_pages::are_reported() {
                _ = release_memory(is_in_a_build);
            }
            rustix::fs::sync();
            _ = disk::trim(true);
        }
    }
}

fn release_memory(is_in_a_build: bool) -> io::Result<()> {
    if is_in_a_build {
        _ = cache::exempt();
    } else {
        let has_cache = cache::droppable_bytes() >= MIN_SNAPSHOT_SAVING_BYTES;
        let is_worthwhile =
            has_cache || free_pages::unreported_bytes()? >= MIN_SNAPSHOT_SAVING_BYTES;
        // A busy guest would read its cache again at once, and goes on freeing memory.
        if !is_worthwhile || is_busy() {
            return Ok(());
        }
        if has_cache {
            cache::drop_unmapped()?;
        }
    }
    free_pages::await_reports(MIN_SNAPSHOT_SAVING_BYTES)
}

fn is_busy() -> bool {
    let before = cache::users_cpu_time();
    thread::sleep(BUSY_WINDOW);
    cache::users_cpu_time().saturating_sub(before) > BUSY_WINDOW / 4
}

fn work_in_background(inherited: &Receiver<()>, is_in_a_build: &AtomicBool) {
    let mut schedule = Schedule::default();
    // Without reports, the host would keep the pages of a cache that was dropped.
    let is_reported = free_pages::are_reported();
    let has_cache = || is_reported && cache::droppable_bytes() >= MIN_IDLE_CACHE_BYTES;
    let mut last_traffic = None;
    loop {
        match inherited.recv_timeout(schedule::PERIOD) {
            Ok(()) => {
                HAD_CACHE.store(false, Ordering::Relaxed);
                _ = has_cache().then(cache::exempt);
            }
            Err(RecvTimeoutError::Timeout) => {
                let Ok(traffic) = disk::traffic() else { continue };
                if last_traffic.replace(traffic) != Some(traffic) {
                    HAD_CACHE.store(has_cache(), Ordering::Relaxed);
                }
                let due = schedule.next(traffic, cache::users_cpu_time);
                if due.drop_cache && !is_in_a_build.load(Ordering::Relaxed) && has_cache() {
                    _ = cache::drop_unmapped();
                }
                if due.trim {
                    _ = disk::trim(false);
                }
            }
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}
