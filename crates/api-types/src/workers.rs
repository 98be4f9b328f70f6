//! Workers, their drains, and the moves that a drain makes.

use forkyard_model::{SandboxId, WorkerName};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Extensible, WorkerMemory};

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Worker {
    pub name: String,
    #[schema(value_type = WorkerState)]
    pub state: Extensible<WorkerState>,
    pub draining: bool,
    /// Says why the worker takes no new work.
    pub refusing: Option<String>,
    /// The worker last renewed its lease this long ago. The age is null if this leader has had no
    /// renewal from it.
    pub lease_age_ms: Option<u64>,
    pub sandboxes: usize,
    /// The worker keeps the objects of this many snapshots from being collected.
    pub holds: usize,
    pub supported_level: u32,
    /// The worker's sandboxes may reserve this much in all.
    pub capacity: WorkerResources,
    pub reserved: WorkerResources,
    /// The memory is as of the last renewal. It is null if the worker is silent, or has not
    /// reported it to this leader.
    pub memory: Option<WorkerMemory>,
    /// The worker runs its guests with `qemu` or `firecracker`.
    pub vmm: String,
}

#[derive(PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum WorkerState {
    Answering,
    Silent,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = WorkerRoom)]
pub struct WorkerResources {
    pub vcpus: u64,
    #[serde(rename = "memoryMiB")]
    pub memory_mib: u64,
}

/// Shows what is still on a worker.
#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = Remaining)]
pub struct DrainStatus {
    pub worker: Worker,
    pub sandboxes: Vec<RemainingSandbox>,
    /// The worker has yet to put this many snapshots in the store.
    pub uploads: usize,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = Resident)]
pub struct RemainingSandbox {
    #[serde(rename = "sandboxID")]
    #[schema(value_type = String)]
    pub sandbox_id: SandboxId,
    /// Says what keeps the sandbox from moving now.
    pub obstacle: Option<String>,
}

/// Shows how far a sandbox's last move has got.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = Passage)]
pub struct MoveStatus {
    #[serde(rename = "sandboxID")]
    pub sandbox_id: String,
    #[schema(value_type = MoveState)]
    pub state: Extensible<MoveState>,
    /// The sandbox runs on this worker, or ran on it last.
    #[serde(rename = "workerID")]
    #[schema(value_type = String)]
    pub worker_id: WorkerName,
    /// The sandbox was last moved off this worker.
    #[schema(value_type = Option<String>)]
    pub from: Option<WorkerName>,
    /// This long passed from the order to stop the sandbox on its old worker until it was ready on
    /// the new one.
    pub paused_ms: Option<u64>,
    /// The new worker took this much of `pausedMs` to start the sandbox.
    pub start_ms: Option<u64>,
    /// Says what went wrong, if the sandbox is paused and nobody asked for the pause.
    #[serde(rename = "setback")]
    pub last_failure: Option<String>,
}

/// The state is `unknown` while the sandbox's worker is silent.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = PassageState)]
pub enum MoveState {
    Moving,
    Running,
    Paused,
    Unknown,
}
