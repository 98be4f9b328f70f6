//! Moves snapshots between this host and the store.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Weak};

use forkyard_image::{Chunk, LayerRef, Manifest};
use forkyard_model::{LayerId, LayerUse, SnapshotId};
use forkyard_store::StoredLayer;
use futures::future::join_all;
use futures::{StreamExt, TryStreamExt, stream};

use super::{Library, Snapshot, WorkingSet};
use crate::error::Error;
use crate::image::{Extents, Image};
use crate::layer::{Layer, Space};

/// On the host. Each buffers up to 80 MiB, and each of its parts has 30 s on a link that all share.
pub const UPLOADS_AT_ONCE: usize = 8;

impl Library {
    /// Uploads the layers that are not stored yet, and then the manifest.
    pub async fn publish(self: &Arc<Self>, id: SnapshotId) -> Result<Vec<LayerUse>, Error> {
        let snapshot = self.snapshot(id).await?;
        // What no image uses any more need not be uploaded.
        self.trim().await?;

        let Image { memory, disk } = &*snapshot.image;
        let working_set = snapshot.working_set.chunks();
        let (hot, cold) = (working_set.iter().copied().collect(), HashSet::new());
        let layers = (memory.layers().into_keys().map(|layer| (layer, &hot)))
            .chain(disk.layers().into_keys().map(|layer| (layer, &cold)));
        // Folding keeps an image to far fewer layers than there are parts.
        let uploads = layers.zip(0..=u8::MAX).map(|((layer, first), part)| {
            self.upload(layer.clone(), LayerId { snapshot: id, part }, first)
        });
        let uploads = stream::iter(uploads.collect::<Vec<_>>()).buffer_unordered(UPLOADS_AT_ONCE);
        let layers: BTreeMap<_, _> = uploads.boxed().try_collect().await?;

        let name = |extents: &Extents| {
            let named = extents.iter().map(|(range, layer)| Some((range, layer.stored_id()?)));
            named.collect::<Option<_>>().ok_or(Error::Misuse("the snapshot has too many layers"))
        };
        let manifest = Manifest {
            snapshot: id,
            shape: snapshot.shape,
            layers,
            memory: name(memory)?,
            disk: name(disk)?,
            working_set,
            devices: snapshot.devices.clone(),
        };
        self.store.put_manifest(&manifest).await?;
        Ok(manifest.layers.values().map(LayerRef::usage).collect())
    }

    async fn upload(
        &self,
        layer: Arc<Layer>,
        id: LayerId,
        first: &HashSet<Chunk>,
    ) -> Result<(LayerId, LayerRef), Error> {
        let _turn = match layer.stored_id() {
            None => Some(self.uploads.acquire().await),
            Some(_) => None,
        };
        let reference = layer.upload(id, first, &self.store, &self.cache).await?;
        self.stored.lock().insert(reference.id, Arc::downgrade(&layer));
        Ok((reference.id, reference))
    }

    pub(super) async fn load(&self, id: SnapshotId) -> Result<Arc<Snapshot>, Error> {
        let manifest = self.store.manifest(id).await?;
        let resolve = |extents: &forkyard_image::Extents<LayerId>, space| {
            let mut layers = BTreeMap::new();
            for id in extents.layers().into_keys() {
                layers.insert(id, self.stored_layer(&manifest, id, space)?);
            }
            Ok::<_, Error>(extents.iter().map(|(range, id)| (range, layers[id].clone())).collect())
        };
        let memory = resolve(&manifest.memory, Space::Memory)?;
        let disk = resolve(&manifest.disk, Space::Disk)?;
        Ok(Arc::new(Snapshot {
            shape: manifest.shape,
            image: self.admit(Image { memory, disk }),
            devices: manifest.devices,
            working_set: WorkingSet::new(manifest.working_set),
        }))
    }

    /// The one copy on this host, whether it was fetched or was captured here in the first place.
    fn stored_layer(
        &self,
        manifest: &Manifest,
        id: &LayerId,
        space: Space,
    ) -> Result<Arc<Layer>, Error> {
        let mut stored = self.stored.lock();
        if let Some(layer) = stored.get(id).and_then(Weak::upgrade) {
            return Ok(layer);
        }
        let object = StoredLayer::new(manifest.layers[id], self.store.clone(), self.cache.clone());
        let layer = Arc::new(self.empty_layer(space, manifest.shape)?.stored_as(object));
        stored.insert(*id, Arc::downgrade(&layer));
        Ok(layer)
    }
}

impl Snapshot {
    /// Brings the working set onto the host. A failure is left for a fault to meet and report.
    pub async fn prefetch(&self) {
        let mut wanted = BTreeMap::<_, Vec<_>>::new();
        for chunk in self.working_set.chunks() {
            for layer in self.image.memory.chunks(chunk.pages()).into_keys() {
                wanted.entry(layer).or_default().push(chunk);
            }
        }
        let fetches: Vec<_> = wanted.iter().map(|(layer, chunks)| layer.fetch(chunks)).collect();
        if let Some(error) = join_all(fetches).await.into_iter().find_map(Result::err) {
            tracing::warn!(error = forkyard_rpc::chain(&error), "cannot prefetch a working set");
        }
    }
}
