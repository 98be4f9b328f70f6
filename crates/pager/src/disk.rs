//! One VM's disk: the layers of its snapshot, under a head layer that takes its writes.
//!
//! The head belongs to this VM alone. A capture rotates it: the head becomes one more immutable
//! layer and a new head is started, so nothing is copied. Nothing is synced either, because a disk
//! outlives its host only as a snapshot.

mod import;
mod reclaim;
mod throttle;

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use forkyard_snapshot_format::{CHUNK_BYTES, PAGE_BYTES, Page, offset_of, pieces};
pub use import::import;
use parking_lot::Mutex;
pub use reclaim::{BALLAST_BYTES, SpaceReclaimer};
pub use throttle::Throttle;

use crate::error::Error;
use crate::image::merge::Merge;
use crate::image::{Extents, PendingRead};
use crate::layer::Layer;
use crate::{outage, stats};

const TRY_AGAIN_AFTER: Duration = Duration::from_millis(100);

/// The disk's reads and writes wait while one piece is discarded.
const PAGES_A_DISCARD: Page = 8192;

pub struct Disk {
    state: Mutex<State>,
    reclaimer: Arc<SpaceReclaimer>,
    /// Each write that waits for space on the host's disk has a clone, so the count tells whether
    /// any waits.
    waiting_writes: Arc<()>,
}

struct State {
    /// Which layer has each page, the head among them.
    extents: Extents,
    head: Arc<Layer>,
    /// Whether pages below the head have been discarded since this was last asked.
    has_discarded: bool,
}

/// Returns the pages that cover a range of bytes, and the offset of its first byte within them.
pub fn covering(offset: u64, length: usize) -> (Range<Page>, usize) {
    let page = PAGE_BYTES as u64;
    let end = (offset + length as u64).div_ceil(page);
    ((offset / page) as Page..end as Page, (offset % page) as usize)
}

impl Disk {
    /// Makes a disk that reads as zeros until it is bound.
    pub fn new(head: Layer, reclaimer: Arc<SpaceReclaimer>) -> Self {
        let state =
            State { extents: Extents::default(), head: Arc::new(head), has_discarded: false };
        Self { state: Mutex::new(state), reclaimer, waiting_writes: Arc::default() }
    }

    pub fn bind(&self, extents: Extents) {
        self.state.lock().extents = extents;
    }

    /// Makes the head immutable and starts `next_head`. Returns the disk as it is now, and how many
    /// pages have been written since the last rotation. The VM must be stopped, with no write in
    /// flight.
    pub fn rotate_head(&self, next_head: Layer) -> (Extents, usize) {
        let mut state = self.state.lock();
        let old_head = std::mem::replace(&mut state.head, Arc::new(next_head));
        let written = state.extents.layers().get(&old_head).copied().unwrap_or(0);
        (state.extents.clone(), written)
    }

    /// The pages that the disk still has from its immutable layers.
    pub fn below_head(&self) -> Extents {
        let state = self.state.lock();
        let below = state.extents.iter().filter(|(_, layer)| **layer != state.head);
        below.map(|(range, layer)| (range, layer.clone())).collect()
    }

    pub fn take_discarded(&self) -> bool {
        std::mem::take(&mut self.state.lock().has_discarded)
    }

    pub fn age_page_cache(&self) {
        let head = self.state.lock().head.clone();
        head.age_page_cache();
    }

    /// Makes bytes that lie within the disk read as zeros, and frees the whole pages among them.
    pub async fn discard(&self, bytes: Range<u64>) -> Result<(), Error> {
        let page = PAGE_BYTES as u64;
        let start = bytes.start.next_multiple_of(page).min(bytes.end);
        let end = (bytes.end - bytes.end % page).max(start);
        for edge in [bytes.start..start, end..bytes.end] {
            self.write(edge.start, &vec![0; (edge.end - edge.start) as usize]).await?;
        }
        for piece in pieces((start / page) as Page..(end / page) as Page, PAGES_A_DISCARD) {
            tokio::task::block_in_place(|| self.state.lock().discard(piece));
        }
        Ok(())
    }

    pub fn apply_merge(&self, merge: &Merge) {
        merge.apply(&mut self.state.lock().extents);
    }

    /// Starts a read of whole pages, and returns the offset of the wanted bytes within them. The
    /// bytes must lie within the disk.
    pub fn read(&self, offset: u64, length: usize) -> Result<(PendingRead, usize), Error> {
        let (pages, skip) = covering(offset, length);
        Ok((PendingRead::start(&self.state.lock().extents, pages)?, skip))
    }

    /// Makes the usual write, which never waits. Returns `None` if `bytes` cover only part of a
    /// page, or if the host's disk is full; the caller then uses [`Self::write`].
    pub fn write_at_once(&self, offset: u64, bytes: &[u8]) -> Option<Result<(), Error>> {
        let written = self.write_whole_pages(offset, bytes);
        written.filter(|written| !written.as_ref().is_err_and(Error::is_lack_of_space))
    }

    fn write_whole_pages(&self, offset: u64, bytes: &[u8]) -> Option<Result<(), Error>> {
        let (pages, _) = covering(offset, bytes.len());
        if bytes.is_empty() {
            return Some(Ok(()));
        }
        (bytes.len() == pages.len() * PAGE_BYTES).then(|| self.state.lock().write(pages, bytes))
    }

    /// Makes any write that lies within the disk. A failed write loses the guest, so this waits for
    /// space as long as a read waits for the store.
    pub async fn write(&self, offset: u64, bytes: &[u8]) -> Result<(), Error> {
        let began = Instant::now();
        let mut waiting_writes = None;
        loop {
            match self.try_write(offset, bytes).await {
                Err(error) if error.is_lack_of_space() && began.elapsed() < outage::LONGEST => {}
                written => return written,
            }
            let reclaimer = self.reclaimer.clone();
            if !tokio::task::spawn_blocking(move || reclaimer.reclaim()).await? {
                if waiting_writes.replace(self.waiting_writes.clone()).is_none() {
                    tracing::warn!("the host's disk is full, and a guest waits");
                }
                tokio::time::sleep(TRY_AGAIN_AFTER).await;
            }
        }
    }

    /// Fails if a write is waiting for space, because a VM cannot be stopped until its writes are
    /// done.
    pub fn check_not_waiting(&self) -> Result<(), Error> {
        if Arc::strong_count(&self.waiting_writes) > 1 { Err(Error::DiskFull) } else { Ok(()) }
    }

    async fn try_write(&self, offset: u64, bytes: &[u8]) -> Result<(), Error> {
        if let Some(written) = self.write_whole_pages(offset, bytes) {
            return written;
        }
        let (pages, skip) = covering(offset, bytes.len());
        let edges = [pages.start, pages.end - 1];
        let mut before = Vec::new();
        for page in edges {
            let (read, _) = self.read(offset_of(page), PAGE_BYTES)?;
            before.push(read.finish().await?);
        }
        let mut state = self.state.lock();
        let mut whole = vec![0; pages.len() * PAGE_BYTES];
        for (page, before) in edges.into_iter().zip(before) {
            // Another write may have changed the rest of the page meanwhile; it is then local.
            let now = PendingRead::start(&state.extents, page..page + 1)?;
            whole[(page - pages.start) as usize * PAGE_BYTES..][..PAGE_BYTES]
                .copy_from_slice(now.done().unwrap_or(&before));
        }
        whole[skip..][..bytes.len()].copy_from_slice(bytes);
        state.write(pages, &whole)
    }
}

impl State {
    fn write(&mut self, pages: Range<Page>, bytes: &[u8]) -> Result<(), Error> {
        // A guest erases its files with large writes of zeros. A hole costs more than a small write.
        if bytes.len() >= CHUNK_BYTES
            && bytes.as_chunks().0.iter().all(|page| *page == [0; PAGE_BYTES])
        {
            self.discard(pages);
            return Ok(());
        }
        self.head.write(pages.start, bytes)?;
        self.extents.overlay([pages], &self.head);
        Ok(())
    }

    fn discard(&mut self, pages: Range<Page>) {
        for (range, layer) in self.extents.within(pages.clone()) {
            stats::FREED_DISK.increment((range.len() * PAGE_BYTES) as u64);
            if *layer == self.head {
                // After a failure the space stays taken, until the head is a layer and is trimmed.
                _ = layer.discard(range);
            } else {
                self.has_discarded = true;
            }
        }
        self.extents.remove(pages);
    }
}
