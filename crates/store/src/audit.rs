//! Checks the store against the catalog: every durable snapshot and blob is whole, and nothing else
//! is there.
//!
//! The region goes on meanwhile. An object is needed from before it is written, so one that is
//! listed first and then found not to be needed is an orphan. An audit reads no cache, and changes
//! nothing.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use forkyard_model::{Blob, BlobId, ClusterId, LayerUse, Object, SnapshotId};
use forkyard_snapshot_format::LayerRef;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};

use crate::layer::REQUESTS_AT_ONCE;
use crate::{Error, KeyCounts, Keyring, Listed, Location, Store};

const SNAPSHOTS_AT_ONCE: usize = 4;
const LAYERS_AT_ONCE: usize = 4;

/// The objects that the catalog needs, as of one entry of its log.
#[derive(Debug, Clone)]
pub struct NeededObjects {
    pub cluster: ClusterId,
    pub ancestors: Vec<ClusterId>,
    /// Each snapshot's id, the id of its manifest, and its layers.
    pub durable: Vec<(SnapshotId, SnapshotId, Vec<LayerUse>)>,
    pub blobs: Vec<Blob>,
    /// Objects that pending snapshots, narrowed holds, claims and backups keep.
    pub pinned: Vec<Object>,
    /// The snapshots that are held whole. Workers may use any object that is named after one.
    pub held: Vec<SnapshotId>,
}

#[derive(Debug, Default)]
pub struct Audit {
    pub snapshots: usize,
    /// The layers that were found whole, and their size.
    pub layers: usize,
    pub bytes: u64,
    /// The damaged snapshots, each with its cause.
    pub damaged: Vec<(SnapshotId, String)>,
    pub blobs: usize,
    pub damaged_blobs: Vec<(BlobId, String)>,
    /// The objects under the region's own prefix that nothing needs. The collector deletes those
    /// that have a `name`.
    pub orphans: Vec<Listed>,
    /// The objects under the ancestors' prefixes that nothing needs. They may be in use until those
    /// regions are retired.
    pub leftovers: Vec<Listed>,
    /// How many objects are under each key, in all those prefixes, whether or not they are needed.
    pub keys: KeyCounts,
}

/// Audits the store. `needs` asks the leader, and is called up to three times. A store that cannot
/// be read is an error, and never damage.
pub async fn audit<E, F>(
    location: &Location,
    keyring: Arc<Keyring>,
    needs: impl Fn() -> F,
) -> Result<Audit, E>
where
    F: Future<Output = Result<NeededObjects, E>>,
    E: From<Error>,
{
    let NeededObjects { cluster, ancestors, .. } = needs().await?;
    let store = Store::open(location, &cluster.to_string())?.with_keyring(keyring);
    let mut audit = Audit { orphans: store.list().try_collect().await?, ..Audit::default() };
    for &region in &ancestors {
        audit.leftovers.extend(store.of(region).list().try_collect::<Vec<_>>().await?);
    }
    audit.keys = store.key_counts(&[&[cluster], &ancestors[..]].concat()).await?;

    let NeededObjects { durable, blobs, pinned, held, .. } = needs().await?;
    let used = durable.iter().flat_map(|(_, manifest, layers)| {
        layers.iter().map(|layer| Object::Layer(layer.id)).chain([Object::Manifest(*manifest)])
    });
    let (used, held): (HashSet<_>, HashSet<_>) = (
        used.chain(pinned).chain(blobs.iter().map(|it| Object::Blob(it.id))).collect(),
        held.into_iter().collect(),
    );
    let is_needed = |object| {
        used.contains(&object) || Object::snapshot(object).is_some_and(|it| held.contains(&it))
    };
    for listed in [&mut audit.orphans, &mut audit.leftovers] {
        listed.retain(|it| it.name.is_none_or(|name| name.object().is_some_and(|o| !is_needed(o))));
        listed.sort_by(|a, b| a.key.cmp(&b.key));
    }

    audit.snapshots = durable.len();
    verify(&store, durable, &mut audit).await?;
    audit.blobs = blobs.len();
    audit.damaged_blobs = damaged_blobs(&store, blobs).await?;
    if audit.damaged.len() + audit.damaged_blobs.len() > 0 {
        // What was deleted meanwhile may have been collected too.
        let NeededObjects { durable, blobs, .. } = needs().await?;
        let left: HashSet<_> = blobs.iter().map(|blob| blob.id).collect();
        audit.damaged_blobs.retain(|(id, _)| left.contains(id));
        let left: HashSet<_> = durable.iter().map(|(id, ..)| *id).collect();
        audit.damaged.retain(|(id, _)| left.contains(id));
        audit.damaged.sort();
        audit.damaged.dedup_by_key(|(id, _)| *id);
    }
    Ok(audit)
}

async fn verify(
    store: &Store,
    durable: Vec<(SnapshotId, SnapshotId, Vec<LayerUse>)>,
    audit: &mut Audit,
) -> Result<(), Error> {
    let manifests = stream::iter(durable).map(|(id, manifest, layers)| async move {
        let found = store.manifest(manifest).await.map(|it| it.layers.into_values().collect());
        let found = separate_damage(found)?.and_then(|found| same_layers(found, &layers));
        Ok::<_, Error>((id, found))
    });
    let mut manifests = manifests.buffer_unordered(SNAPSHOTS_AT_ONCE).boxed();
    let mut users = HashMap::<LayerRef, Vec<SnapshotId>>::new();
    while let Some((id, found)) = manifests.try_next().await? {
        match found {
            Ok(layers) => layers.into_iter().for_each(|it| users.entry(it).or_default().push(id)),
            Err(cause) => audit.damaged.push((id, cause)),
        }
    }

    let layers = stream::iter(users).map(|(layer, users)| async move {
        Ok::<_, Error>((separate_damage(verify_layer(store, layer).await)?, users))
    });
    let mut layers = layers.buffer_unordered(LAYERS_AT_ONCE).boxed();
    while let Some((found, users)) = layers.try_next().await? {
        match found {
            Ok(bytes) => {
                audit.layers += 1;
                audit.bytes += bytes;
            }
            Err(cause) => audit.damaged.extend(users.into_iter().map(|id| (id, cause.clone()))),
        }
    }
    Ok(())
}

async fn damaged_blobs(store: &Store, blobs: Vec<Blob>) -> Result<Vec<(BlobId, String)>, Error> {
    let checks = stream::iter(blobs).map(|blob| async move {
        let read = store.read_blob(blob, 0..blob.bytes).try_for_each(async |_| Ok(())).await;
        Ok(separate_damage(read)?.err().map(|cause| (blob.id, cause)))
    });
    checks
        .buffered(LAYERS_AT_ONCE)
        .try_filter_map(|found| std::future::ready(Ok(found)))
        .try_collect()
        .boxed()
        .await
}

/// The collector goes by the catalog's list, so a layer that it lacks would be deleted.
fn same_layers(manifest: Vec<LayerRef>, catalog: &[LayerUse]) -> Result<Vec<LayerRef>, String> {
    let entry = |layer: LayerUse| (layer.id, layer.stored_bytes);
    let stored: BTreeSet<_> = manifest.iter().map(LayerRef::usage).map(entry).collect();
    let listed: BTreeSet<_> = catalog.iter().copied().map(entry).collect();
    match stored.symmetric_difference(&listed).next() {
        Some((id, _)) => Err(format!("its manifest and the catalog disagree about layer {id}")),
        None => Ok(manifest),
    }
}

/// Decodes every frame, keeping none, and returns the layer's size.
async fn verify_layer(store: &Store, layer: LayerRef) -> Result<u64, Error> {
    let requests =
        store.each_request(layer, |location, frame| location.decode(frame).map(drop)).await?;
    requests.buffer_unordered(REQUESTS_AT_ONCE).try_for_each(async |_| Ok(())).boxed().await?;
    Ok(layer.usage().stored_bytes)
}

/// Tells what is wrong with an object from what kept it from being read.
fn separate_damage<T>(outcome: Result<T, Error>) -> Result<Result<T, String>, Error> {
    match outcome {
        Err(error @ Error::Missing { .. }) => Ok(Err(error.to_string())),
        Err(ref error @ Error::Damaged { ref source, .. }) => Ok(Err(format!("{error}: {source}"))),
        outcome => outcome.map(Ok),
    }
}
