//! What a region needs of its store.

use anyhow::Result;
use forkyard_api_types::{StoreInventory, StoredObject};
use forkyard_model::{Blob, LayerUse, Object};
use forkyard_store::{Location, NeededObjects};
use reqwest::Method;

use super::Api;

impl Api {
    /// Also returns the store's location, if the control nodes know it.
    pub async fn needs(&self) -> Result<(NeededObjects, Option<Location>)> {
        let inventory: StoreInventory =
            self.call(self.request(Method::GET, "/region/store")).await?;
        let layer = |it: &StoredObject| Ok(LayerUse { id: it.id.parse()?, stored_bytes: it.bytes });
        let blob = |it: &StoredObject| Ok(Blob { id: it.id.parse()?, bytes: it.bytes });
        let durable = inventory.snapshots.iter().map(|it| {
            Ok((it.snapshot_id, it.manifest, it.layers.iter().map(layer).collect::<Result<_>>()?))
        });
        let layers = inventory.pinned_layers.iter().map(|id| Ok(Object::Layer(id.parse()?)));
        let manifests = inventory.pinned_manifests.iter().map(|id| Ok(Object::Manifest(*id)));
        let blobs = inventory.pinned_blobs.iter().map(|id| Ok(Object::Blob(*id)));
        let needs = NeededObjects {
            cluster: inventory.cluster_id,
            ancestors: inventory.ancestors,
            durable: durable.collect::<Result<_>>()?,
            blobs: inventory.blobs.iter().map(blob).collect::<Result<_>>()?,
            pinned: layers.chain(manifests).chain(blobs).collect::<Result<_>>()?,
            held: inventory.held,
        };
        Ok((needs, inventory.store.map(Location::try_from).transpose()?))
    }
}
