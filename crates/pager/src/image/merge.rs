//! Merges some of an image's layers into a new one.
//!
//! Merging the smallest bounds the layers of an image, however many generations made it. Merging
//! sparse ones rewrites the little that an image still uses of large stored layers, so that their
//! objects can be collected.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use forkyard_model::SnapshotId;
use forkyard_snapshot_format::{Page, pieces};
use futures::{TryStreamExt, stream};

use crate::error::Error;
use crate::image::{Extents, PendingRead};
use crate::layer::Layer;

/// The most layers that an image's memory may have. Its disk may have as many again.
pub const MAX_LAYERS: usize = 64;

/// A stored layer is sparse if the image uses under one in this many of its chunks.
const SPARSE_ONE_IN: u64 = 4;
/// An object that wastes less is not worth a rewrite.
const MIN_WASTED_BYTES: u64 = 4 << 20;
/// One capture rewrites at most 128 MiB, unless a single layer needs more. Later captures do the
/// rest.
const MAX_COMPACTED_CHUNKS: u64 = 2048;

const PAGES_A_READ: Page = 256;
/// Reads run in parallel, because the smallest layers are the most scattered and may be only in the
/// store.
const READS_AT_ONCE: usize = 32;

/// One new layer that has all the pages which an image used from some old ones.
pub struct Merge {
    old: BTreeSet<Arc<Layer>>,
    new: Arc<Layer>,
}

impl Merge {
    /// Halves the number of layers by merging the smallest. Returns `None` while there is room for
    /// another layer.
    pub async fn of_smallest(
        extents: &Extents,
        empty_layer: impl FnOnce() -> Result<Layer, Error>,
    ) -> Result<Option<Self>, Error> {
        let mut layers: Vec<_> = extents.layers().into_iter().collect();
        if layers.len() < MAX_LAYERS {
            return Ok(None);
        }
        layers.sort_by_key(|(_, pages)| *pages);
        layers.truncate(layers.len() - MAX_LAYERS / 2 + 1);
        let old = layers.into_iter().map(|(layer, _)| layer.clone()).collect();
        Self::build(extents, old, empty_layer()?).await.map(Some)
    }

    /// Merges the sparse stored layers, except those named after a snapshot in `exempt`. Returns
    /// `None` if there are none.
    pub async fn of_sparse(
        extents: &Extents,
        exempt: &[SnapshotId],
        empty_layer: impl FnOnce() -> Result<Layer, Error>,
    ) -> Result<Option<Self>, Error> {
        let mut sparse = Vec::new();
        for (layer, chunks) in extents.chunks(0..Page::MAX) {
            let Some(stored) = layer.stored() else { continue };
            let used = chunks.len() as u64;
            let all = u64::from(stored.frames());
            if used * SPARSE_ONE_IN < all
                && stored.usage().stored_bytes / all * (all - used) > MIN_WASTED_BYTES
                && !exempt.contains(&stored.id.snapshot)
            {
                sparse.push((used, layer.clone()));
            }
        }
        sparse.sort();
        let mut old = BTreeSet::new();
        let mut chunks = 0;
        for (used, layer) in sparse {
            chunks += used;
            if old.is_empty() || chunks <= MAX_COMPACTED_CHUNKS {
                old.insert(layer);
            }
        }
        if old.is_empty() {
            return Ok(None);
        }
        Self::build(extents, old, empty_layer()?).await.map(Some)
    }

    async fn build(
        extents: &Extents,
        old: BTreeSet<Arc<Layer>>,
        new: Layer,
    ) -> Result<Self, Error> {
        let merge = Self { old, new: Arc::new(new) };
        let ranges = merge.ranges(extents).into_iter();
        let pieces = ranges.flat_map(|range| pieces(range, PAGES_A_READ));
        let copy = async |piece: Range<Page>| {
            tokio::task::coop::consume_budget().await;
            merge.new.write(piece.start, &PendingRead::start(extents, piece)?.finish().await?)
        };
        let pieces = stream::iter(pieces.map(Ok).collect::<Vec<_>>());
        pieces.try_for_each_concurrent(READS_AT_ONCE, copy).await?;
        Ok(merge)
    }

    /// Points `extents` at the new layer. They must be the extents that this merge was made from,
    /// or a later state of them.
    pub fn apply(&self, extents: &mut Extents) {
        extents.overlay(self.ranges(extents), &self.new);
    }

    fn ranges(&self, extents: &Extents) -> Vec<Range<Page>> {
        let merged = extents.iter().filter(|(_, layer)| self.old.contains(*layer));
        merged.map(|(range, _)| range).collect()
    }
}
