use std::collections::BTreeMap;
use std::ops::Range;

use rangemap::RangeMap;

use crate::{Chunk, Mask, Page};

/// Which layer has each page of an address space. A page that none has is zeros.
///
/// A lookup is one step, however many generations made the map.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Extents<L: Clone + Ord>(RangeMap<Page, L>);

impl<L: Clone + Ord> Default for Extents<L> {
    fn default() -> Self {
        Self(RangeMap::new())
    }
}

impl<L: Clone + Ord> FromIterator<(Range<Page>, L)> for Extents<L> {
    fn from_iter<I: IntoIterator<Item = (Range<Page>, L)>>(extents: I) -> Self {
        Self(extents.into_iter().collect())
    }
}

impl<L: Clone + Ord> Extents<L> {
    /// Lays `layer` over whatever had these ranges. No range may be empty.
    pub fn overlay(&mut self, ranges: impl IntoIterator<Item = Range<Page>>, layer: &L) {
        self.0.extend(ranges.into_iter().map(|range| (range, layer.clone())));
    }

    pub fn remove(&mut self, range: Range<Page>) {
        self.0.remove(range);
    }

    pub fn get(&self, page: Page) -> Option<&L> {
        self.0.get(&page)
    }

    /// The extents in address order, with neighbours of one layer joined.
    pub fn iter(&self) -> impl Iterator<Item = (Range<Page>, &L)> {
        self.0.iter().map(|(range, layer)| (range.clone(), layer))
    }

    /// The extents that touch `range`, cut to it.
    pub fn within(&self, range: Range<Page>) -> impl Iterator<Item = (Range<Page>, &L)> {
        self.0.overlapping(range.clone()).map(move |(extent, layer)| {
            (extent.start.max(range.start)..extent.end.min(range.end), layer)
        })
    }

    /// The pages of `range` by the layer and chunk that have them.
    pub fn chunks(&self, range: Range<Page>) -> BTreeMap<&L, BTreeMap<Chunk, Mask>> {
        let mut layers = BTreeMap::<_, BTreeMap<_, Mask>>::new();
        for (extent, layer) in self.within(range) {
            let chunks = layers.entry(layer).or_default();
            for (chunk, mask) in Chunk::covering(extent) {
                *chunks.entry(chunk).or_default() |= mask;
            }
        }
        layers
    }

    /// The layers in use, and how many pages each has.
    pub fn layers(&self) -> BTreeMap<&L, usize> {
        let mut layers = BTreeMap::new();
        for (range, layer) in self.iter() {
            *layers.entry(layer).or_default() += range.len();
        }
        layers
    }
}
