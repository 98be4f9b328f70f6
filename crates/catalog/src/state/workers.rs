//! The rows of workers and of their holds. They are stored, so a field keeps its name and
//! meaning for good.

use std::collections::BTreeMap;
use std::sync::Arc;

use forkyard_model::{
    Capabilities, Compat, Incarnation, LayerUse, Object, Resources, Revision, SnapshotId, TeamName,
    UnixMillis, WorkerName,
};
use serde::{Deserialize, Serialize};

/// Where gateways reach a worker, each as `host:port`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Addresses {
    pub rpc: String,
    pub proxy: String,
}

/// What a worker says of itself when it starts.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offer {
    pub name: WorkerName,
    pub incarnation: Incarnation,
    pub addresses: Addresses,
    /// The `host:port` of the worker's metrics page.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub metrics: Option<String>,
    pub capacity: Resources,
    pub compat: Compat,
    /// What the worker can give its guests. This is absent below format level 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "abilities")]
    pub capabilities: Option<Arc<Capabilities>>,
    /// The highest format level that the worker understands.
    pub level: u32,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Worker {
    pub offer: Arc<Offer>,
    /// Whether the worker's lease has lapsed. Its sandboxes may still be running, but it gets no
    /// new ones.
    pub silent: bool,
    /// The last entry that changed the worker's assignment.
    pub revision: Revision,
    /// The entry that began the worker's incarnation.
    pub registered: Revision,
    /// The last entry that changed `silent`.
    pub judged: Revision,
    /// Since when the worker's sandboxes are being moved off it. A draining worker gets no new
    /// ones.
    pub draining: Option<UnixMillis>,
}

/// The first format level at which a hold may be narrowed to layers, and counts towards a quota.
pub(crate) const LAYER_HOLDS_LEVEL: u32 = 2;

/// Keeps objects that are named after `snapshot` from collection while `worker` may use them,
/// whatever becomes of the snapshot's row. A hold covers all such objects until it is narrowed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hold {
    pub snapshot: SnapshotId,
    pub worker: WorkerName,
    pub since: Revision,
    /// The team whose stored bytes include `layers`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub team: Option<TeamName>,
    /// The covered layers that are known to be in the store.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub layers: Vec<LayerUse>,
    /// Whether the hold covers nothing but `layers`. A narrowed hold never gains a layer.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub narrowed: bool,
}

impl Hold {
    /// The objects that a narrowed hold keeps.
    pub fn objects(&self) -> impl Iterator<Item = Object> {
        self.layers.iter().map(|layer| Object::Layer(layer.id))
    }

    /// What is left of the hold if its worker uses only these of the snapshot's layers.
    pub(crate) fn narrowed_to(&self, used: &[LayerUse]) -> Option<Self> {
        let is_covered = |layer: &&LayerUse| {
            !self.narrowed || self.layers.iter().any(|covered| covered.id == layer.id)
        };
        let layers: Vec<_> = used.iter().filter(is_covered).copied().collect();
        (!layers.is_empty()).then(|| Self { layers, narrowed: true, ..self.clone() })
    }
}

/// Groups layers by the snapshot that they are named after, in order and without repeats.
pub(crate) fn by_snapshot(layers: &[LayerUse]) -> BTreeMap<SnapshotId, Vec<LayerUse>> {
    let distinct: BTreeMap<_, _> = layers.iter().map(|layer| (layer.id, *layer)).collect();
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (id, layer) in distinct {
        groups.entry(id.snapshot).or_default().push(layer);
    }
    groups
}
