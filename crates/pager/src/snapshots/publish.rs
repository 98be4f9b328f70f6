//! Uploads a snapshot to the store.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use backon::Retryable;
use forkyard_model::{LayerId, LayerUse, SnapshotId};
use forkyard_snapshot_format::{Chunk, LayerRef, Manifest};
use futures::{StreamExt, TryStreamExt, stream};

use super::{LocalSnapshots, Snapshot};
use crate::error::Error;
use crate::image::Extents;
use crate::layer::Layer;
use crate::outage;

const UPLOADS_AT_ONCE: usize = 8;

/// An upload buffers up to five of its parts, which is this much for all but the largest layers.
const UPLOAD_BYTES: u64 = 80 << 20;

/// How many layers the host uploads at once. Their buffers come too suddenly for the budget to make
/// room, so they must fit in the worker's reserve.
pub fn uploads_at_once(memory_reserve_bytes: u64) -> usize {
    ((memory_reserve_bytes / UPLOAD_BYTES) as usize).saturating_sub(1).clamp(2, UPLOADS_AT_ONCE)
}

impl LocalSnapshots {
    /// Uploads the layers that are not stored yet, and then the manifest.
    pub async fn publish(self: &Arc<Self>, id: SnapshotId) -> Result<Vec<LayerUse>, Error> {
        let snapshot = self.get_or_load(id).await?;
        // What no image uses any more need not be uploaded.
        self.trim().await?;
        // An attempt that was given up may yet land, so a later one must write the same frames.
        self.fix_layouts(&snapshot);
        // A borrowed layer is its lender's to upload.
        for remote in snapshot.image.remote_snapshots() {
            remote.wait_until_stored().await?;
        }
        // Merging keeps an image to far fewer layers than an id has parts.
        let uploads =
            snapshot.layers().into_iter().zip(0..=u8::MAX).map(|((layer, first), part)| {
                self.upload(layer, LayerId { snapshot: id, part }, first)
            });
        let uploads = stream::iter(uploads.collect::<Vec<_>>()).buffer_unordered(UPLOADS_AT_ONCE);
        let manifest = snapshot.manifest(id, uploads.boxed().try_collect().await?)?;
        self.store.put_manifest(&manifest).await?;
        Ok(manifest.layers.values().map(LayerRef::usage).collect())
    }

    /// Publishes as [`Self::publish`] does, but tries again for as long as the store is down.
    pub async fn publish_with_retries(
        self: &Arc<Self>,
        id: SnapshotId,
    ) -> Result<Vec<LayerUse>, Error> {
        let attempt = || async {
            self.fix_layouts(&*self.get_or_load(id).await?);
            self.publish(id).await
        };
        attempt
            .retry(outage::backoff())
            .when(Error::is_transient)
            .notify(|error, _| {
                let error = forkyard_rpc::chain(error);
                tracing::warn!(snapshot = %id, error, "cannot upload a snapshot yet");
            })
            .await
    }

    pub(super) fn fix_layouts(&self, snapshot: &Snapshot) -> BTreeMap<Arc<Layer>, LayerRef> {
        let fix_layout = |(layer, first): (Arc<Layer>, Arc<HashSet<Chunk>>)| {
            let reference = layer.fix_layout(&first);
            self.named_layers.lock().insert(reference.id, Arc::downgrade(&layer));
            (layer, reference)
        };
        snapshot.layers().into_iter().map(fix_layout).collect()
    }

    async fn upload(
        &self,
        layer: Arc<Layer>,
        id: LayerId,
        first: Arc<HashSet<Chunk>>,
    ) -> Result<(Arc<Layer>, LayerRef), Error> {
        let _slot = match layer.stored() {
            None => Some(self.upload_slots.acquire().await),
            Some(_) => None,
        };
        let reference = layer.upload(id, &first, &self.store, &self.cache).await?;
        self.named_layers.lock().insert(reference.id, Arc::downgrade(&layer));
        Ok((layer, reference))
    }
}

impl Snapshot {
    /// Returns each layer, with the chunks that go first in its object.
    fn layers(&self) -> Vec<(Arc<Layer>, Arc<HashSet<Chunk>>)> {
        let hot = Arc::new(self.working_set.chunks().into_iter().collect::<HashSet<_>>());
        let memory = self.image.memory.layers().into_keys().map(|l| (l.clone(), hot.clone()));
        let disk = self.image.disk.layers().into_keys().map(|l| (l.clone(), Arc::default()));
        memory.chain(disk).collect()
    }

    pub(super) fn manifest(
        &self,
        id: SnapshotId,
        layers: BTreeMap<Arc<Layer>, LayerRef>,
    ) -> Result<Manifest, Error> {
        let name = |extents: &Extents| {
            let named = extents.iter().map(|(range, layer)| Some((range, layers.get(layer)?.id)));
            named.collect::<Option<_>>().ok_or(Error::Misuse("the snapshot has too many layers"))
        };
        Ok(Manifest {
            snapshot: id,
            shape: self.shape,
            memory: name(&self.image.memory)?,
            disk: name(&self.image.disk)?,
            layers: layers.values().map(|reference| (reference.id, *reference)).collect(),
            working_set: self.working_set.chunks(),
            devices: self.devices.clone(),
        })
    }
}
