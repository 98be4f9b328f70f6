//! Bounds the layers of an image, however many generations made it, by merging the smallest.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use forkyard_image::{Page, pieces};
use futures::{TryStreamExt, stream};

use crate::error::Error;
use crate::image::{Extents, Reading};
use crate::layer::Layer;

/// For memory and for disk, each on its own.
pub const MAX_LAYERS: usize = 64;

const PAGES_A_READ: Page = 256;
/// The smallest layers are the most scattered, and may be in the store alone.
const READS_AT_ONCE: usize = 32;

/// One new layer that has all the pages which an image used from some old ones.
pub struct Fold {
    old: BTreeSet<Arc<Layer>>,
    new: Arc<Layer>,
}

impl Fold {
    /// `None` while there is room for another layer. Otherwise it halves their number.
    pub async fn of(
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
        let fold = Self { old, new: Arc::new(empty_layer()?) };
        let ranges = fold.ranges(extents).into_iter();
        let pieces = ranges.flat_map(|range| pieces(range, PAGES_A_READ));
        let copy = async |piece: Range<Page>| {
            tokio::task::coop::consume_budget().await;
            fold.new.write(piece.start, &Reading::start(extents, piece)?.finish().await?)
        };
        let pieces = stream::iter(pieces.map(Ok).collect::<Vec<_>>());
        pieces.try_for_each_concurrent(READS_AT_ONCE, copy).await?;
        Ok(Some(fold))
    }

    /// `extents` must be those that it was made of, or a later state of them.
    pub fn apply(&self, extents: &mut Extents) {
        extents.overlay(self.ranges(extents), &self.new);
    }

    fn ranges(&self, extents: &Extents) -> Vec<Range<Page>> {
        let folded = extents.iter().filter(|(_, layer)| self.old.contains(*layer));
        folded.map(|(range, _)| range).collect()
    }
}
