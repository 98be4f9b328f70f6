//! The rows of snapshots. They are stored, so a field keeps its name and meaning for good.

use std::sync::Arc;

use forkyard_model::{
    Compat, Contents, Epoch, LayerUse, Object, Revision, SandboxId, Shape, SnapshotId,
    SnapshotName, Spec, TeamName, TemplateName, Trace, UnixMillis, WorkerName,
};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    pub id: SnapshotId,
    /// The snapshot's owner. A build of `base` has no owner, and every team may use it.
    pub team: Option<TeamName>,
    /// The snapshot whose manifest this one reads. That is itself, unless it was kept of a paused
    /// sandbox.
    pub manifest: SnapshotId,
    pub shape: Shape,
    pub compat: Compat,
    /// The worker that made the snapshot.
    pub origin: WorkerName,
    /// The snapshot's layers in the store. While it is pending, these are the layers of the
    /// snapshot that it descends from.
    pub layers: Vec<LayerUse>,
    pub contents: Contents,
    /// The order to capture the snapshot, until the snapshot is durable.
    pub pending: Option<Pending>,
    /// This is present while a user keeps the snapshot. Any other snapshot goes when nothing uses
    /// it.
    pub kept: Option<Kept>,
}

impl Snapshot {
    pub fn objects(&self) -> impl Iterator<Item = Object> {
        let layers = self.layers.iter().map(|layer| Object::Layer(layer.id));
        layers.chain([Object::Manifest(self.manifest)])
    }

    /// What is left of the snapshot for a use that takes no more than `contents`.
    pub(crate) fn cut_to(&self, contents: Contents) -> Self {
        Self { contents: self.contents.cut_to(contents), ..self.clone() }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Kept {
    /// A name moves to the newest snapshot that is given it, once that snapshot is durable.
    pub name: Option<SnapshotName>,
    pub source: SandboxId,
    pub template: TemplateName,
    /// The source's spec. Sandboxes that are created from the snapshot start with its environment.
    pub spec: Arc<Spec>,
    pub created_at: UnixMillis,
    /// When the snapshot's TTL passes, which may be `NEVER`. Publishing puts this off by the time
    /// that the upload took.
    pub expires_at: UnixMillis,
}

/// A snapshot that exists on its origin alone, and the order to capture it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pending {
    pub source: SandboxId,
    pub epoch: Epoch,
    /// Whether the origin is to upload the snapshot, for a pause, a user, or a child on another
    /// worker.
    pub publish: bool,
    /// The entry that gave the order.
    pub ordered: Revision,
    /// A snapshot that the origin was borrowing when this one was ordered. The borrowed snapshot's
    /// layers are not known until it is published, so its row must outlive this order.
    pub borrows: Option<SnapshotId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ordered_by: Option<Trace>,
}
