//! Which run a task is to own, and where that run comes from.

use std::collections::BTreeMap;
use std::sync::Arc;

use forkyard_catalog::RunOrder;
use forkyard_encryption::Keys;
use forkyard_model::{
    Contents, Epoch, Mount, SandboxId, SnapshotId, TeamName, TemplateName, TokenDigest, Trace,
};

use crate::machine::{MachineRecord, MachineSpec, RunRecord};
use crate::snapshot::Snapshot;

#[derive(Clone)]
pub struct RunIdentity {
    pub sandbox: SandboxId,
    pub epoch: Epoch,
    pub token: TokenDigest,
}

impl From<&RunOrder> for RunIdentity {
    fn from(order: &RunOrder) -> Self {
        Self { sandbox: order.sandbox.clone(), epoch: order.epoch, token: order.token }
    }
}

impl From<&RunRecord> for RunIdentity {
    fn from(record: &RunRecord) -> Self {
        Self { sandbox: record.sandbox.clone(), epoch: record.epoch, token: record.token }
    }
}

pub enum Origin {
    /// The run is new, and starts from `snapshot`.
    Ordered { order: Box<OpenedOrder>, snapshot: Arc<Snapshot> },
    /// The run is new, but this worker will not start it.
    Refused { reason: String },
    /// An earlier worker started the run.
    Adopted {
        machine: MachineRecord,
        /// The pause that the guest was left stopped for, if that is captured and still ordered.
        paused_for: Option<SnapshotId>,
    },
}

/// What a start needs from a [`RunOrder`], with the sealed variables decrypted. This type is
/// neither `Debug` nor `Serialize`, so that the variables reach no log and no message.
pub struct OpenedOrder {
    pub team: TeamName,
    pub template: TemplateName,
    pub spec: MachineSpec,
    pub contents: Contents,
    pub env: BTreeMap<String, String>,
    pub mounts: Vec<Mount>,
    pub ordered_by: Option<Trace>,
    /// Whether the run takes the memory of an earlier run of its sandbox, as in a rollback.
    pub replaces_a_run: bool,
}

impl OpenedOrder {
    pub fn open(
        order: &RunOrder,
        replaces_a_run: bool,
        keys: &Keys,
    ) -> Result<Self, forkyard_encryption::Error> {
        Ok(Self {
            team: order.team.clone(),
            template: order.template.clone(),
            spec: MachineSpec { shape: order.shape, hardware: order.hardware.clone() },
            contents: order.contents,
            env: keys.open_env(&order.team, &order.sealed_env)?,
            mounts: order.mounts.clone(),
            ordered_by: order.ordered_by,
            replaces_a_run,
        })
    }
}
