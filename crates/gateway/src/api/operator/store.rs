//! What the catalog needs of the store, for checking one against the other.

use axum::Json;
use forkyard_api_types::{StoreInventory, StoredObject, StoredSnapshot};
use forkyard_model::Object;
use forkyard_rpc::control::{Inventory, Stored};

use super::{Answer, Operator, failed};

fn describe(Stored { snapshot, manifest, layers }: Stored) -> StoredSnapshot {
    let layers =
        layers.iter().map(|it| StoredObject { id: it.id.to_string(), bytes: it.stored_bytes });
    StoredSnapshot { snapshot_id: snapshot, manifest, layers: layers.collect() }
}

/// List the objects that the region needs in its store
#[utoipa::path(get, path = "/region/store",
    responses((status = 200, description = "The objects that are needed as of one entry of the Raft log", body = StoreInventory)),
)]
pub async fn get_store(Operator { control, .. }: Operator) -> Answer<Json<StoreInventory>> {
    let Inventory { cluster, store, ancestors, durable, blobs, pinned, held } =
        control.inventory(()).await.map_err(failed)?;
    let mut pinned_layers = Vec::new();
    let mut pinned_manifests = Vec::new();
    let mut pinned_blobs = Vec::new();
    for object in pinned {
        match object {
            Object::Blob(id) => pinned_blobs.push(id),
            Object::Layer(id) => pinned_layers.push(id.to_string()),
            Object::Manifest(id) => pinned_manifests.push(id),
        }
    }
    Ok(Json(StoreInventory {
        cluster_id: cluster,
        store,
        ancestors,
        snapshots: durable.into_iter().map(describe).collect(),
        blobs: blobs
            .iter()
            .map(|it| StoredObject { id: it.id.to_string(), bytes: it.bytes })
            .collect(),
        pinned_blobs,
        pinned_layers,
        pinned_manifests,
        held: held.into_iter().collect(),
    }))
}
