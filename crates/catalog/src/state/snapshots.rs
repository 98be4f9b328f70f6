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
    /// A build of `base` has none, and is for all.
    pub team: Option<TeamName>,
    /// Whose manifest it reads: its own, unless it was kept of a paused sandbox.
    pub manifest: SnapshotId,
    pub shape: Shape,
    pub compat: Compat,
    /// The worker that made it.
    pub origin: WorkerName,
    /// Its layers in the store. While it is pending, those of the snapshot that it descends from.
    pub layers: Vec<LayerUse>,
    pub contents: Contents,
    /// Absent once it is durable.
    pub pending: Option<Pending>,
    /// Present while a user keeps it. Otherwise it goes when nothing uses it.
    pub kept: Option<Kept>,
}

impl Snapshot {
    pub fn objects(&self) -> impl Iterator<Item = Object> {
        let layers = self.layers.iter().map(|layer| Object::Layer(layer.id));
        layers.chain([Object::Manifest(self.manifest)])
    }

    /// What is left of it for a use that takes no more than `contents`.
    pub(crate) fn cut_to(&self, contents: Contents) -> Self {
        Self { contents: self.contents.cut_to(contents), ..self.clone() }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Kept {
    /// A name moves to the newest snapshot that is given it, once that one is durable.
    pub name: Option<SnapshotName>,
    pub source: SandboxId,
    pub template: TemplateName,
    /// The source's, whose environment the sandboxes created from it start with.
    pub spec: Arc<Spec>,
    pub created_at: UnixMillis,
    /// It may be `NEVER`. Publishing puts it off by the time that the upload took.
    pub expires_at: UnixMillis,
}

/// A snapshot that exists on its origin alone, and the order to capture it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pending {
    pub source: SandboxId,
    pub epoch: Epoch,
    /// Whether its origin is to upload it, for a pause, a user, or a child on another worker.
    pub publish: bool,
    /// The entry that gave the order.
    pub ordered: Revision,
    /// A snapshot that its origin was borrowing when this was ordered. Which layers that one has is
    /// not known until it is published, so this one holds it.
    pub borrows: Option<SnapshotId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ordered_by: Option<Trace>,
}
