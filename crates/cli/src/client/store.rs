//! What a region needs of its store.

use anyhow::Result;
use forkyard_model::{Blob, BlobId, ClusterId, LayerUse, Object, SnapshotId};
use forkyard_store::{Location, Needs};
use reqwest::Method;
use serde::Deserialize;

use super::Api;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct StoreNeeds {
    #[serde(rename = "clusterID")]
    cluster_id: ClusterId,
    store: Option<Location>,
    ancestors: Vec<ClusterId>,
    snapshots: Vec<StoredSnapshot>,
    blobs: Vec<Blob>,
    pinned_blobs: Vec<BlobId>,
    pinned_layers: Vec<String>,
    pinned_manifests: Vec<SnapshotId>,
    held: Vec<SnapshotId>,
}

#[derive(Deserialize)]
struct StoredSnapshot {
    #[serde(rename = "snapshotID")]
    snapshot_id: SnapshotId,
    manifest: SnapshotId,
    layers: Vec<StoredLayer>,
}

#[derive(Deserialize)]
struct StoredLayer {
    id: String,
    bytes: u64,
}

impl Api {
    /// With the store, if the control nodes know it.
    pub async fn needs(&self) -> Result<(Needs, Option<Location>)> {
        let it: StoreNeeds = self.call(self.request(Method::GET, "/region/store")).await?;
        let usage = |it: &StoredLayer| Ok(LayerUse { id: it.id.parse()?, stored_bytes: it.bytes });
        let durable = it.snapshots.iter().map(|it| {
            Ok((it.snapshot_id, it.manifest, it.layers.iter().map(usage).collect::<Result<_>>()?))
        });
        let layers = it.pinned_layers.iter().map(|id| Ok(Object::Layer(id.parse()?)));
        let manifests = it.pinned_manifests.iter().map(|id| Ok(Object::Manifest(*id)));
        let needs = Needs {
            cluster: it.cluster_id,
            ancestors: it.ancestors,
            durable: durable.collect::<Result<_>>()?,
            blobs: it.blobs,
            pinned: layers
                .chain(manifests)
                .chain(it.pinned_blobs.iter().map(|id| Ok(Object::Blob(*id))))
                .collect::<Result<_>>()?,
            held: it.held,
        };
        Ok((needs, it.store))
    }
}
