//! Chooses the layers to rewrite, so that an image's objects have at most twice its live pages.
//!
//! The store keeps a whole layer while any page of it is used. A page of a layer is *live* if the
//! image uses it, and is otherwise *waste*. Each layer that is chosen has more waste than live
//! pages, so a lineage never rewrites more than it has stored.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use forkyard_model::SnapshotId;
use forkyard_snapshot_format::{Chunk, Mask, Page};
use futures::future::try_join_all;

use super::Extents;
use crate::error::Error;
use crate::layer::Layer;

/// Up to 2 MiB of waste in all of a memory, or of a disk, is not worth a rewrite.
const TOLERATED_PAGES: u64 = 512;
/// A layer of which under one page in this many is live costs little to rewrite, so it is chosen
/// before the bound requires that.
const CHEAP_ONE_IN: u64 = 8;
/// One snapshot rewrites at most 256 MiB each of memory and disk. Later snapshots do the rest.
pub const MAX_REWRITTEN_PAGES: u64 = 65_536;

/// How many pages a layer's object has, and how many of them are live. Zeros count as neither.
#[derive(Debug, Clone, Copy)]
struct Fill {
    live: u64,
    all: u64,
}

impl Fill {
    fn of(object: &BTreeMap<Chunk, Mask>, used: &BTreeMap<Chunk, Mask>) -> Self {
        let live = used.iter().filter_map(|(chunk, used)| Some(*object.get(chunk)? & *used));
        Self {
            live: live.map(|pages| pages.count() as u64).sum(),
            all: object.values().map(|pages| pages.count() as u64).sum(),
        }
    }
}

/// Returns the layers to rewrite. Those named after a snapshot in `exempt` are left out of account.
pub async fn find(extents: &Extents, exempt: &[SnapshotId]) -> Result<BTreeSet<Arc<Layer>>, Error> {
    let mut measurements = Vec::new();
    for (layer, used) in extents.chunks(0..Page::MAX) {
        if layer.stored().is_none_or(|stored| !exempt.contains(&stored.id.snapshot)) {
            measurements.push(async move {
                let fill = Fill::of(&layer.object_pages().await?, &used);
                Ok::<_, Error>((layer.clone(), fill))
            });
        }
    }
    Ok(choose(try_join_all(measurements).await?).into_iter().collect())
}

/// Takes the sparsest layers first, because they free the most for each page that is copied.
fn choose<L>(mut layers: Vec<(L, Fill)>) -> Vec<L> {
    let live: u64 = layers.iter().map(|(_, fill)| fill.live).sum();
    let mut waste: u64 = layers.iter().map(|(_, fill)| fill.all - fill.live).sum();
    layers.retain(|(_, fill)| fill.all > 0);
    layers.sort_by(|(_, a), (_, b)| (a.live * b.all).cmp(&(b.live * a.all)));
    let mut chosen = Vec::new();
    let mut rewritten = 0;
    for (layer, fill) in layers {
        let allowed = if fill.live * CHEAP_ONE_IN < fill.all { 0 } else { live };
        rewritten += fill.live;
        let is_too_much = rewritten > MAX_REWRITTEN_PAGES && !chosen.is_empty();
        if waste <= allowed + TOLERATED_PAGES || is_too_much {
            break;
        }
        waste -= fill.all - fill.live;
        chosen.push(layer);
    }
    chosen
}

#[test]
fn the_sparsest_layers_are_chosen_until_the_waste_is_bounded() {
    let chosen = |fills: &[(u64, u64)]| {
        choose(fills.iter().map(|&(live, all)| Fill { live, all }).enumerate().collect())
    };
    // A guest that has overwritten most of a layer once is not made to wait for the rest.
    assert_eq!(chosen(&[(3000, 10_000), (7000, 7000)]), [0; 0]);
    assert_eq!(chosen(&[(3000, 10_000), (2000, 10_000), (7000, 7000)]), [1]);
    assert_eq!(chosen(&[(625, 10_000), (50_000, 50_000)]), [0]);
    assert_eq!(chosen(&[(1, 500), (0, 0)]), [0; 0]);
    // Small layers count together.
    assert_eq!(chosen(&[(1, 101); 60]).len(), 55);
    assert_eq!(chosen(&[(100_000, 1_000_000), (101_000, 1_000_000)]), [0]);
}
