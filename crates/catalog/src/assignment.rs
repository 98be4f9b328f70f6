//! What a worker is ordered to run and capture: its whole desired state, derived from the catalog.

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
    /// The runs are sorted by sandbox id, and the captures by snapshot id.
    pub runs: Vec<RunOrder>,
    pub captures: Vec<CaptureOrder>,
    /// The templates that the worker can restore, so that it can prepare to start them.
    pub templates: Vec<TemplateOrder>,
    /// The region's format level. A leader that knows only level 1 sends none, which reads as zero.
    #[serde(default)]
    pub level: u32,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunOrder {
    pub sandbox: SandboxId,
    pub epoch: Epoch,
    pub template: TemplateName,
    /// The snapshot whose manifest the run starts from.
    pub snapshot: SnapshotId,
    #[serde(rename = "whereabouts")]
    pub snapshot_location: SnapshotLocation,
    pub contents: Contents,
    /// The snapshot of the pause that the sandbox is in. The guest stays stopped from that capture
    /// until this field changes.
    pub pausing: Option<SnapshotId>,
    /// Whether the sandbox may be restored elsewhere. If so, this run serves only while the
    /// worker's fence is open.
    pub fenced: bool,
    /// The sandbox's checkpoints, oldest first.
    pub checkpoints: Vec<SnapshotId>,
    pub shape: Shape,
    /// The hardware that the VMM must build. `None` means what the worker's kind has at format
    /// level 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hardware: Option<Arc<VirtualHardware>>,
    /// The run's sealed values open for this team alone.
    pub team: TeamName,
    pub sealed_env: BTreeMap<String, Sealed>,
    pub egress: EgressOrder,
    pub mounts: Vec<Mount>,
    pub token: TokenDigest,
    pub parent: Option<SandboxId>,
    pub ordered_by: Option<Trace>,
}

/// What a run may reach, and the headers that its requests are given.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct EgressOrder {
    /// The revision rises whenever the network policy or one of the secrets changes.
    pub revision: Revision,
    pub network: Arc<Network>,
    /// The values of the secrets that the header rules name, and that exist.
    pub secrets: BTreeMap<SecretRef, Sealed>,
}

/// Where a run finds its snapshot.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum SnapshotLocation {
    Store,
    /// The run's own worker captures the snapshot.
    Here,
    /// Another worker captures the snapshot, and serves it until it is uploaded.
    Lent(Lender),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lender {
    pub worker: WorkerName,
    pub address: String,
    /// The revision of the lender's assignment that brought the order to capture.
    pub revision: Revision,
}

/// An order to capture a run. It stands for as long as the snapshot is pending, and the worker
/// carries it out once.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CaptureOrder {
    pub snapshot: SnapshotId,
    pub source: SandboxId,
    pub epoch: Epoch,
    pub contents: Contents,
    pub publish: bool,
    /// Whether children on other workers run from the snapshot before it is stored. If so, the
    /// upload must not give up.
    pub lent: bool,
    /// Whether the capture may take the time to shed sparse layers. It may if the snapshot is for
    /// the store and no child waits for it.
    pub compact: bool,
    /// Whether the capture is an autosave, which should not disturb the guest.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_autosave: bool,
    pub ordered_by: Option<Trace>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TemplateOrder {
    pub name: TemplateName,
    pub snapshot: SnapshotId,
    pub shape: Shape,
    /// The name of the build's [`Edition`](crate::Edition).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub edition: Option<String>,
    /// The hardware that the VMM must build, as in [`RunOrder::hardware`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hardware: Option<Arc<VirtualHardware>>,
}

impl Catalog {
    pub fn assignment(
        &self,
        name: &WorkerName,
        incarnation: Incarnation,
    ) -> Result<Assignment, Rejection> {
        let worker = self.current_worker(name, incarnation)?;
        let offer = &worker.offer;
        let runs = self.index.runs_on.get(name).filter_map(|id| {
            let sandbox = self.sandbox(id).ok()?;
            let snapshot = self.snapshot(sandbox.snapshot)?;
            let contents = sandbox.contents_of(snapshot);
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
            let contents = self.snapshot(snapshot)?.contents;
            let lent = self.is_lent(snapshot);
            let save = self.sandbox(&source).ok().and_then(|sandbox| sandbox.saves.under_way);
            Some(CaptureOrder {
                snapshot,
                source,
                contents,
                epoch: pending.epoch,
                publish: pending.publish,
                lent,
                compact: pending.publish && !lent,
                is_autosave: save.is_some_and(|save| save.snapshot == snapshot),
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
