//! A worker's whole desired state, as it pulls it.

use std::collections::BTreeMap;

use forkyard_model::{
    Contents, Epoch, Incarnation, Revision, SandboxId, Shape, SnapshotId, TemplateName,
    TokenDigest, WorkerName,
};
use serde::{Deserialize, Serialize};

use crate::{Catalog, Rejection};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Assignment {
    pub revision: Revision,
    pub runs: Vec<RunOrder>,
    pub captures: Vec<CaptureOrder>,
    /// The templates that this worker can restore, so that it can be ready for them.
    pub templates: Vec<TemplateOrder>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunOrder {
    pub sandbox: SandboxId,
    pub epoch: Epoch,
    pub template: TemplateName,
    /// The one whose manifest it starts from.
    pub snapshot: SnapshotId,
    /// Until it is, the run waits: for the capture if that is on this worker, else for the upload.
    pub durable: bool,
    pub contents: Contents,
    /// The pause that it is in. Its guest stays stopped from that capture until this changes.
    pub pausing: Option<SnapshotId>,
    /// Oldest first.
    pub checkpoints: Vec<SnapshotId>,
    pub shape: Shape,
    pub env: BTreeMap<String, String>,
    pub token: TokenDigest,
}

/// Stands for as long as the snapshot is pending. The worker carries it out once.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CaptureOrder {
    pub snapshot: SnapshotId,
    pub source: SandboxId,
    pub epoch: Epoch,
    pub contents: Contents,
    pub publish: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TemplateOrder {
    pub name: TemplateName,
    pub snapshot: SnapshotId,
    pub shape: Shape,
}

impl Catalog {
    pub fn assignment(
        &self,
        name: &WorkerName,
        incarnation: Incarnation,
    ) -> Result<Assignment, Rejection> {
        let worker = self.incarnate(name, incarnation)?;
        let runs = self.index.runs_on.get(name).filter_map(|id| {
            let sandbox = self.sandbox(id).ok()?;
            let snapshot = self.snapshot(sandbox.snapshot)?;
            Some(RunOrder {
                sandbox: id.clone(),
                epoch: sandbox.epoch,
                template: sandbox.template.clone(),
                snapshot: snapshot.manifest,
                durable: snapshot.pending.is_none(),
                contents: snapshot.contents.cut_to(sandbox.contents()),
                pausing: sandbox.pausing(),
                checkpoints: sandbox.checkpoints.iter().map(|c| c.snapshot).collect(),
                shape: sandbox.shape,
                env: sandbox.spec.env.clone(),
                token: sandbox.token,
            })
        });
        let captures = self.index.pending_on.get(name).filter_map(|&snapshot| {
            let pending = self.snapshot(snapshot)?.pending.as_ref()?;
            let source = pending.source.clone();
            let contents = self.snapshot(snapshot)?.contents;
            Some(CaptureOrder {
                snapshot,
                source,
                contents,
                epoch: pending.epoch,
                publish: pending.publish,
            })
        });
        let templates = self.templates().filter_map(|template| {
            let mut builds = self.builds_of(template);
            let build = builds.find(|build| build.compat == worker.offer.compat)?;
            let name = template.name.clone();
            Some(TemplateOrder { name, snapshot: build.id, shape: build.shape })
        });
        Ok(Assignment {
            revision: worker.revision,
            runs: runs.collect(),
            captures: captures.collect(),
            templates: templates.collect(),
        })
    }
}
