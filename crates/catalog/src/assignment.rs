//! A worker's whole desired state.

pub(crate) mod update;

use std::collections::BTreeMap;
use std::sync::Arc;

use forkyard_model::{
    Contents, Epoch, Incarnation, Mount, Network, Revision, SandboxId, Sealed, SecretRef, Shape,
    SnapshotId, TeamName, TemplateName, TokenDigest, Trace, VirtualHardware, WorkerName,
};
use serde::{Deserialize, Serialize};

use crate::{Catalog, Rejection, Snapshot};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Assignment {
    pub revision: Revision,
    /// In the order of their ids, as the captures are.
    pub runs: Vec<RunOrder>,
    pub captures: Vec<CaptureOrder>,
    /// The templates that this worker can restore, so that it can be ready for them.
    pub templates: Vec<TemplateOrder>,
    /// The region's format level. A leader that knows only level 1 leaves it at zero.
    #[serde(default)]
    pub level: u32,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunOrder {
    pub sandbox: SandboxId,
    pub epoch: Epoch,
    pub template: TemplateName,
    /// The one whose manifest it starts from.
    pub snapshot: SnapshotId,
    #[serde(rename = "whereabouts")]
    pub snapshot_location: SnapshotLocation,
    pub contents: Contents,
    /// The pause that it is in. Its guest stays stopped from that capture until this changes.
    pub pausing: Option<SnapshotId>,
    /// It may be restored elsewhere, so it serves only while the worker's fence is open.
    pub fenced: bool,
    /// Oldest first.
    pub checkpoints: Vec<SnapshotId>,
    pub shape: Shape,
    /// What its VMM must build. With none, it is what the worker's kind has at format level 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hardware: Option<Arc<VirtualHardware>>,
    /// Its sealed values open for this team alone.
    pub team: TeamName,
    pub sealed_env: BTreeMap<String, Sealed>,
    /// Empty until the worker has opened `sealed_env`.
    #[serde(skip)]
    pub env: BTreeMap<String, String>,
    pub egress: EgressOrder,
    pub mounts: Vec<Mount>,
    pub token: TokenDigest,
    pub parent: Option<SandboxId>,
    pub ordered_by: Option<Trace>,
}

/// What a run may reach, and the headers that its requests are given.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct EgressOrder {
    /// It rises whenever the rest changes.
    pub revision: Revision,
    pub network: Arc<Network>,
    /// Those that the rules name, and that exist.
    pub secrets: BTreeMap<SecretRef, Sealed>,
}

/// Where a run finds its snapshot.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum SnapshotLocation {
    Store,
    /// Its own worker captures it.
    Here,
    /// Another worker captures it, and serves it until it is uploaded.
    Lent(Lender),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lender {
    pub worker: WorkerName,
    pub address: String,
    /// The revision of its assignment that brought the order to capture.
    pub revision: Revision,
}

/// Stands for as long as the snapshot is pending. The worker carries it out once.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CaptureOrder {
    pub snapshot: SnapshotId,
    pub source: SandboxId,
    pub epoch: Epoch,
    pub contents: Contents,
    pub publish: bool,
    /// Children on other workers run from it before it is stored, so its upload must not give up.
    pub lent: bool,
    /// It is for the store and no child waits for it, so it may take the time to shed sparse layers.
    pub compact: bool,
    pub ordered_by: Option<Trace>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TemplateOrder {
    pub name: TemplateName,
    pub snapshot: SnapshotId,
    pub shape: Shape,
    /// The name of its [`Edition`](crate::Edition).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub edition: Option<String>,
    /// As in a [`RunOrder`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hardware: Option<Arc<VirtualHardware>>,
}

impl Catalog {
    pub fn assignment(
        &self,
        name: &WorkerName,
        incarnation: Incarnation,
    ) -> Result<Assignment, Rejection> {
        let worker = self.incarnate(name, incarnation)?;
        let offer = &worker.offer;
        let runs = self.index.runs_on.get(name).filter_map(|id| {
            let sandbox = self.sandbox(id).ok()?;
            let snapshot = self.snapshot(sandbox.snapshot)?;
            let contents = snapshot.contents.cut_to(sandbox.contents());
            let hardware = match contents {
                Contents::Everything => offer.hardware_for(&snapshot.compat),
                Contents::DiskOnly => offer.hardware_for(&offer.running(sandbox, snapshot)),
            };
            Some(RunOrder {
                sandbox: id.clone(),
                epoch: sandbox.epoch,
                template: sandbox.template.clone(),
                snapshot: snapshot.manifest,
                snapshot_location: self.snapshot_location(snapshot, name)?,
                contents,
                pausing: sandbox.pausing(),
                fenced: sandbox.spec.policy.failover,
                checkpoints: sandbox.checkpoints.iter().map(|c| c.snapshot).collect(),
                shape: sandbox.shape,
                hardware,
                team: sandbox.team.clone(),
                sealed_env: sandbox.spec.env.clone(),
                env: BTreeMap::new(),
                egress: EgressOrder {
                    revision: sandbox.egress_revision,
                    network: sandbox.spec.network.clone(),
                    secrets: self.secrets_for(&sandbox.team, &sandbox.spec.network),
                },
                mounts: sandbox.spec.mounts.clone(),
                token: sandbox.token,
                parent: sandbox.parent.clone(),
                ordered_by: sandbox.ordered_by,
            })
        });
        let captures = self.index.pending_on.get(name).filter_map(|&snapshot| {
            let pending = self.snapshot(snapshot)?.pending.as_ref()?;
            let source = pending.source.clone();
            let (contents, lent) = (self.snapshot(snapshot)?.contents, self.is_lent(snapshot));
            Some(CaptureOrder {
                snapshot,
                source,
                contents,
                epoch: pending.epoch,
                publish: pending.publish,
                lent,
                compact: pending.publish && !lent,
                ordered_by: pending.ordered_by,
            })
        });
        let templates = self.templates().filter_map(|template| {
            let build = offer.choose(self.builds_of(template))?;
            let hardware = offer.hardware_for(&build.compat);
            let name = template.name.clone();
            let edition = template.editions.get(&build.id).cloned();
            Some(TemplateOrder { name, snapshot: build.id, shape: build.shape, edition, hardware })
        });
        Ok(Assignment {
            revision: worker.revision,
            runs: runs.collect(),
            captures: captures.collect(),
            templates: templates.collect(),
            level: self.level(),
        })
    }

    fn snapshot_location(
        &self,
        snapshot: &Snapshot,
        asking: &WorkerName,
    ) -> Option<SnapshotLocation> {
        Some(match &snapshot.pending {
            None => SnapshotLocation::Store,
            Some(_) if snapshot.origin == *asking => SnapshotLocation::Here,
            Some(order) => SnapshotLocation::Lent(Lender {
                worker: snapshot.origin.clone(),
                address: self.worker(&snapshot.origin)?.offer.addresses.rpc.clone(),
                revision: order.ordered,
            }),
        })
    }
}
