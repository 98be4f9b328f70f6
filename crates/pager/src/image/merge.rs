//! Merges some of an image's layers into a new one.
//!
//! Merging the smallest bounds the layers of an image, however many generations made it. Merging
//! [sparse](super::sparse) ones rewrites the little that an image still uses of them, so that their
//! objects can be collected.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use forkyard_snapshot_format::{PAGE_BYTES, Page};
use futures::{TryStreamExt, stream};
use parking_lot::Mutex;
use rangemap::RangeSet;
use tokio::task::block_in_place;

use crate::error::Error;
use crate::image::{Extents, PendingRead};
use crate::layer::{Layer, Prefer, Space, SpillSpace};

/// The most layers that an image's memory may have. Its disk may have as many again.
pub const MAX_LAYERS: usize = 64;

/// One read covers this many addresses, so that scattered pages share their requests to the store.
const PAGES_A_READ: Page = 256;
/// Reads run in parallel, because the old layers may be only in the store.
const READS_AT_ONCE: usize = 32;
/// While memory is short, the new layer is spilled after this many reads.
const READS_A_SPILL: usize = 8;

/// One new layer that takes over the pages which an image used from some old ones.
pub struct Merge {
    old: BTreeSet<Arc<Layer>>,
    new: Arc<Layer>,
    /// The pages that `new` has so far.
    copied: Mutex<RangeSet<Page>>,
}

impl Merge {
    pub fn new(old: BTreeSet<Arc<Layer>>, empty: Layer) -> Self {
        Self { old, new: Arc::new(empty), copied: Mutex::default() }
    }

    /// Halves the number of layers by merging the smallest. Returns `None` while there is room for
    /// another layer.
    pub async fn of_smallest(
        extents: &Extents,
        spill: &Arc<SpillSpace>,
        empty_layer: impl FnOnce() -> Result<Layer, Error>,
    ) -> Result<Option<Self>, Error> {
        let mut layers: Vec<_> = extents.layers().into_iter().collect();
        if layers.len() < MAX_LAYERS {
            return Ok(None);
        }
        layers.sort_by_key(|(_, pages)| *pages);
        layers.truncate(layers.len() - MAX_LAYERS / 2 + 1);
        let old = layers.into_iter().map(|(layer, _)| layer.clone()).collect();
        let merge = Self::new(old, empty_layer()?);
        merge.copy(extents, usize::MAX, spill).await?;
        Ok(Some(merge))
    }

    /// Copies the pages that `extents` have from the old layers, up to about `most_pages`. A merge
    /// whose copy was cut short can still be applied, and then replaces only what it has.
    pub async fn copy(
        &self,
        extents: &Extents,
        most_pages: usize,
        spill: &Arc<SpillSpace>,
    ) -> Result<(), Error> {
        let reads_done = AtomicUsize::new(0);
        let old = extents.iter().filter(|(_, layer)| self.old.contains(*layer));
        let old: Extents = old.map(|(range, layer)| (range, layer.clone())).collect();
        let copy = async |read: Range<Page>| {
            tokio::task::coop::consume_budget().await;
            let bytes = PendingRead::start(&old, read.clone())?.finish().await?;
            for (range, _) in old.within(read.clone()) {
                let bytes = &bytes[(range.start - read.start) as usize * PAGE_BYTES..];
                self.new.write(range.start, &bytes[..range.len() * PAGE_BYTES])?;
                self.copied.lock().insert(range);
            }
            // The budget knows nothing of the new layer until it is in an image.
            let is_due = reads_done.fetch_add(1, Relaxed) % READS_A_SPILL == READS_A_SPILL - 1;
            if is_due && self.new.space() == Space::Memory && spill.is_wanted.load(Relaxed) {
                block_in_place(|| self.new.evict(&RangeSet::new(), spill, Prefer::QuickRelief));
            }
            Ok(())
        };
        let reads =
            stream::iter(plan_reads(&old, most_pages).into_iter().map(Ok).collect::<Vec<_>>());
        reads.try_for_each_concurrent(READS_AT_ONCE, copy).await
    }

    /// Points `extents` at the new layer. They must be the extents that this merge was copied from,
    /// or a later state of them.
    pub fn apply(&self, extents: &mut Extents) {
        let copied = self.copied.lock();
        let found = copied.iter().flat_map(|range| extents.within(range.clone()));
        let merged = found.filter(|(_, layer)| self.old.contains(*layer));
        let merged: Vec<_> = merged.map(|(range, _)| range).collect();
        extents.overlay(merged, &self.new);
    }
}

/// Covers `extents` with reads, until those have `most_pages` of their pages.
fn plan_reads(extents: &Extents, most_pages: usize) -> Vec<Range<Page>> {
    let mut reads = Vec::new();
    let mut pages = 0;
    let mut end = 0;
    while pages < most_pages
        && let Some((first, _)) = extents.within(end..Page::MAX).next()
    {
        for (range, _) in extents.within(first.start..first.start.saturating_add(PAGES_A_READ)) {
            pages += range.len();
            end = range.end;
        }
        reads.push(first.start..end);
    }
    reads
}
