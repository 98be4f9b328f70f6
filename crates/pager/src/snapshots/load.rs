//! Brings snapshots to this host: from the store, or from the worker that is still uploading one.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use forkyard_catalog::Lender;
use forkyard_model::{LayerId, SnapshotId};
use forkyard_snapshot_format::{Extents, LayerRef, Manifest, Page};
use forkyard_store::StoredLayer;
use futures::future::join_all;

use super::{LocalSnapshots, Snapshot};
use crate::error::Error;
use crate::image::Image;
use crate::layer::{Layer, Space};
use crate::remote_snapshot::{LenderReply, RemoteSnapshot};
use crate::working_set::WorkingSet;

/// A borrowed layer and one of its pages. The stored manifest's entry for that page gives the
/// layer's lasting id.
type BorrowedLayer = (Weak<Layer>, Space, Page);

impl LocalSnapshots {
    /// Returns a snapshot, and loads it from the store unless this host has it already.
    pub async fn get_or_load(&self, id: SnapshotId) -> Result<Arc<Snapshot>, Error> {
        self.await_compaction(id).await;
        let load = async || Ok(self.load(self.store.manifest(id).await?, None)?.0);
        let cell = self.by_id.lock().entry(id).or_default().clone();
        cell.get_or_try_init(load).await.cloned()
    }

    /// Loads a snapshot from `lender`, as soon as the lender has captured it.
    pub async fn borrow(self: &Arc<Self>, id: SnapshotId, lender: Lender) -> Result<(), Error> {
        let borrow = async || {
            let remote =
                Arc::new(RemoteSnapshot::new(id, lender, &self.lenders, self.store.clone())?);
            let loaded = self.load(remote.draft().await?, Some(&remote));
            // Another draft may have come to share a layer that was made before the failure.
            let (snapshot, layers) = loaded.inspect_err(|error| remote.finish(Err(error)))?;
            let snapshots = self.clone();
            tokio::spawn(async move {
                remote.finish(snapshots.switch_to_store(&remote, layers).await.as_ref().copied())
            });
            Ok(snapshot)
        };
        let cell = self.by_id.lock().entry(id).or_default().clone();
        cell.get_or_try_init(borrow).await.map(drop)
    }

    /// Has the borrowed layers read from the store once they are there.
    async fn switch_to_store(
        &self,
        remote: &RemoteSnapshot,
        layers: Vec<BorrowedLayer>,
    ) -> Result<(), Error> {
        while layers.iter().any(|(layer, ..)| layer.strong_count() > 0) {
            let LenderReply::Stored(manifest) = remote.await_upload().await? else { continue };
            for (layer, space, page) in &layers {
                let Some(layer) = layer.upgrade() else { continue };
                let id = extents_of(&manifest, *space).get(*page);
                let id = id.ok_or(Error::Misuse("a manifest differs from its draft"))?;
                layer.found_in_store(self.stored_layer(manifest.layers[id]));
                self.named_layers.lock().insert(*id, Arc::downgrade(&layer));
            }
            break;
        }
        Ok(())
    }

    fn load(
        &self,
        manifest: Manifest,
        remote: Option<&Arc<RemoteSnapshot>>,
    ) -> Result<(Arc<Snapshot>, Vec<BorrowedLayer>), Error> {
        let mut borrowed = Vec::new();
        let mut resolve = |space| {
            let mut named_layers = self.named_layers.lock();
            let mut layers = BTreeMap::new();
            for (range, id) in extents_of(&manifest, space).iter() {
                // A layer is on this host once, whether it was fetched or was captured here.
                if let Some(layer) = named_layers.get(id).and_then(Weak::upgrade) {
                    layers.insert(id, layer);
                    continue;
                }
                let empty = self.empty_layer(space, manifest.shape)?;
                let reference = manifest.layers[id];
                let layer = match remote.filter(|_| reference.is_placeholder()) {
                    Some(remote) => Arc::new(empty.borrowed_as(*id, remote.clone())),
                    None => Arc::new(empty),
                };
                match layer.remote() {
                    Some(_) => borrowed.push((Arc::downgrade(&layer), space, range.start)),
                    None => layer.found_in_store(self.stored_layer(reference)),
                }
                named_layers.insert(*id, Arc::downgrade(&layer));
                layers.insert(id, layer);
            }
            let extents = extents_of(&manifest, space).iter();
            Ok::<_, Error>(extents.map(|(range, id)| (range, layers[id].clone())).collect())
        };
        let image = Image { memory: resolve(Space::Memory)?, disk: resolve(Space::Disk)? };
        let working_set = WorkingSet::new(manifest.working_set);
        let snapshot =
            Snapshot::new(manifest.shape, self.track_image(image), manifest.devices, working_set);
        Ok((Arc::new(snapshot), borrowed))
    }

    fn stored_layer(&self, reference: LayerRef) -> StoredLayer {
        StoredLayer::new(reference, self.store.clone(), self.cache.clone())
    }
}

fn extents_of(manifest: &Manifest, space: Space) -> &Extents<LayerId> {
    match space {
        Space::Memory => &manifest.memory,
        Space::Disk => &manifest.disk,
    }
}

impl Snapshot {
    /// Brings the working set onto the host. A failure is left for a fault to meet and report.
    pub async fn prefetch(&self) {
        let mut wanted = BTreeMap::<_, BTreeMap<_, _>>::new();
        for chunk in self.working_set.chunks() {
            for (layer, pages) in self.image.memory.chunks(chunk.pages()) {
                wanted.entry(layer).or_default().extend(pages);
            }
        }
        let fetches: Vec<_> = wanted.iter().map(|(layer, chunks)| layer.fetch(chunks)).collect();
        if let Some(error) = join_all(fetches).await.into_iter().find_map(Result::err) {
            tracing::warn!(error = forkyard_rpc::chain(&error), "cannot prefetch a working set");
        }
    }
}
