//! What the catalog needs of the store, for checking one against the other.

use axum::Json;
use forkyard_model::Object;
use forkyard_rpc::control::{Inventory, Stored};
use serde::Serialize;
use utoipa::ToSchema;

use super::{Answer, Operator, failed};

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct StoreNeeds {
    #[serde(rename = "clusterID")]
    cluster_id: String,
    /// As the leader's config has it.
    store: Option<String>,
    /// The regions whose objects this one has inherited, newest first.
    ancestors: Vec<String>,
    /// Every durable one, whether it is kept, a template's or a sandbox's.
    snapshots: Vec<StoredSnapshot>,
    /// Volumes' files, and builds' uploads and logs.
    blobs: Vec<StoredLayer>,
    /// Those that pending snapshots, uploads and backups keep.
    pinned_blobs: Vec<String>,
    pinned_layers: Vec<String>,
    pinned_manifests: Vec<String>,
    /// Workers may use any object that is named after one of these snapshots.
    held: Vec<String>,
}

#[derive(Serialize, ToSchema)]
pub struct StoredSnapshot {
    #[serde(rename = "snapshotID")]
    snapshot_id: String,
    manifest: String,
    layers: Vec<StoredLayer>,
}

#[derive(Serialize, ToSchema)]
pub struct StoredLayer {
    id: String,
    bytes: u64,
}

impl From<Stored> for StoredSnapshot {
    fn from(Stored { snapshot, manifest, layers }: Stored) -> Self {
        let layers =
            layers.iter().map(|it| StoredLayer { id: it.id.to_string(), bytes: it.stored_bytes });
        let (snapshot_id, manifest) = (snapshot.to_string(), manifest.to_string());
        Self { snapshot_id, manifest, layers: layers.collect() }
    }
}

/// List the objects that the region needs in its store
#[utoipa::path(get, path = "/region/store",
    responses((status = 200, description = "As of one entry of the log", body = StoreNeeds)),
)]
pub async fn get_store(Operator { control, .. }: Operator) -> Answer<Json<StoreNeeds>> {
    let Inventory { cluster, store, ancestors, durable, blobs, pinned, held } =
        control.inventory(()).await.map_err(failed)?;
    let [mut pinned_layers, mut pinned_manifests, mut pinned_blobs] = [const { Vec::new() }; 3];
    for object in pinned {
        match object {
            Object::Blob(id) => pinned_blobs.push(id.to_string()),
            Object::Layer(id) => pinned_layers.push(id.to_string()),
            Object::Manifest(id) => pinned_manifests.push(id.to_string()),
        }
    }
    Ok(Json(StoreNeeds {
        cluster_id: cluster.to_string(),
        store,
        ancestors: ancestors.iter().map(ToString::to_string).collect(),
        snapshots: durable.into_iter().map(Into::into).collect(),
        blobs: blobs
            .iter()
            .map(|it| StoredLayer { id: it.id.to_string(), bytes: it.bytes })
            .collect(),
        pinned_blobs,
        pinned_layers,
        pinned_manifests,
        held: held.iter().map(ToString::to_string).collect(),
    }))
}
