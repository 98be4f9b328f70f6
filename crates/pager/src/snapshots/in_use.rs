//! Finds the objects in the store that this host still depends on. The others may be collected.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use forkyard_rpc::pager::InUse;
use forkyard_snapshot_format::{Chunk, Mask, Page};
use tokio::time::timeout;

use super::LocalSnapshots;
use super::trim::alive;
use crate::image::Extents;
use crate::layer::Layer;

/// A worker asks again no sooner than this, and the fetch then goes on from where it stopped.
const FETCH_FOR: Duration = Duration::from_secs(3);
/// A guest's fault may have to wait for the batch that has its chunk, so a batch is small.
const CHUNKS_A_FETCH: usize = 64;

impl LocalSnapshots {
    /// Returns the snapshots that this host has or borrows from, and the stored layers that may yet
    /// be read or be put in a manifest. It starts to fetch the pages that would let it give up more
    /// layers. This call blocks.
    ///
    /// As in [`super::trim`], what is alive at the start covers all that is made later. The
    /// snapshots are read first, so one that is released meanwhile has left its layers in an image.
    pub fn in_use(&self) -> InUse {
        let mut whole = BTreeSet::from_iter(self.ids());
        let (images, fault_handlers) = {
            let mut tracked = self.tracked.lock();
            (alive(&mut tracked.images), alive(&mut tracked.fault_handlers))
        };
        let extents = images.iter().flat_map(|image| [&image.memory, &image.disk]);
        let mut used: BTreeSet<_> =
            extents.flat_map(|it| it.layers().into_keys()).cloned().collect();
        // A VM goes on mapping a layer that has been merged, but needs its object only for faults.
        let mut lacking = Vec::new();
        for backing in fault_handlers.iter().map(|handler| handler.backing()) {
            let merged = backing.iter().filter(|(_, layer)| {
                !used.contains(*layer) && (layer.stored().is_some() || layer.remote().is_some())
            });
            let merged: Extents = merged.map(|(range, layer)| (range, layer.clone())).collect();
            for (layer, wanted) in merged.chunks(0..Page::MAX) {
                let missing = layer.keep_local(wanted);
                if !missing.is_empty() {
                    used.insert(layer.clone());
                    lacking.push((layer.clone(), missing));
                }
            }
        }
        if !lacking.is_empty() {
            tokio::spawn(timeout(FETCH_FOR, fetch(lacking)));
            // A fetch brings whole chunks, of which a VM may map little.
            self.needs_trim.notify_one();
        }
        let mut layers = BTreeMap::new();
        for layer in used {
            match layer.stored() {
                Some(stored) => _ = layers.insert(stored.id, stored.usage()),
                // A borrowed layer's id is unknown until its lender has stored it.
                None => whole.extend(layer.remote().map(|remote| remote.snapshot())),
            }
        }
        layers.retain(|id, _| !whole.contains(&id.snapshot));
        whole.extend(layers.keys().map(|id| id.snapshot));
        InUse {
            snapshots: whole.into_iter().collect(),
            only_layers: layers.into_values().collect(),
            cached: self.cache.layers(),
        }
    }
}

/// A failure is not reported, because it only leaves a layer in use.
async fn fetch(lacking: Vec<(Arc<Layer>, BTreeMap<Chunk, Mask>)>) {
    for (layer, chunks) in lacking {
        for batch in Vec::from_iter(chunks).chunks(CHUNKS_A_FETCH) {
            if layer.fetch(&batch.iter().copied().collect()).await.is_err() {
                break;
            }
        }
    }
}
