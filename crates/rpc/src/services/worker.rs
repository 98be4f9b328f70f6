//! What gateways ask of a worker.
//!
//! A worker also has an HTTP/1.1 port, its proxy. A request there names its run in the headers
//! below and carries the sandbox's token; the worker checks both and passes it to the guest.

use std::time::Duration;

use forkyard_model::story::Line;
use forkyard_model::{Epoch, Revision, SandboxId, SnapshotId};
use serde::{Deserialize, Serialize};

include!(concat!(env!("OUT_DIR"), "/forkyard.v1.Worker.rs"));

pub const SANDBOX_HEADER: &str = "forkyard-sandbox";
pub const EPOCH_HEADER: &str = "forkyard-epoch";
/// The guest's port. Without it, the request is for the agent.
pub const PORT_HEADER: &str = "forkyard-port";
pub const TOKEN_HEADER: &str = "forkyard-token";

/// Marks a response that the worker made itself, which has an empty body. A guest cannot set this
/// header.
pub const REFUSAL_HEADER: &str = "forkyard-refusal";
/// The worker has no such run, or it has ended or is stopped for a pause. The guest has not seen
/// the request.
pub const REFUSAL_NO_RUN: &str = "no-run";
pub const REFUSAL_BAD_TOKEN: &str = "bad-token";
/// Nothing in the guest listens on that port.
pub const REFUSAL_PORT_CLOSED: &str = "port-closed";
/// The run has as many connections as it may.
pub const REFUSAL_BUSY: &str = "busy";
/// The guest did not answer, though it may have acted on the request.
pub const REFUSAL_NO_ANSWER: &str = "no-answer";

/// Waits until a run is ready or never will be.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct AwaitRun {
    pub sandbox: SandboxId,
    pub epoch: Epoch,
    /// The worker first waits for this revision of its assignment.
    pub revision: Revision,
}

/// Whether a run's network policy, as of the given revision, is enforced. For a run that is gone,
/// it counts as enforced.
pub type NetworkOutcome = Result<(), String>;

/// Waits until a snapshot that was ordered here has been captured or never will be.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct AwaitCapture {
    pub snapshot: SnapshotId,
    pub revision: Revision,
}

/// `None` if the order has been closed already.
pub type CaptureOutcome = Option<Result<(), String>>;

/// The lines of a sandbox's story that may not be in the store yet.
pub type Lines = Vec<Line>;

pub type SnapshotIds = Vec<SnapshotId>;

/// For each of those snapshots that was captured here, how much had changed since the one before.
pub type CapturedBytes = Vec<(SnapshotId, u64)>;

/// `None` unless the run was in the worker's last measurement. The worker does not wait for one.
pub type MeasuredMemory = Option<RunMemory>;

/// The fields are those of the pager's [`VmUsage`](crate::pager::VmUsage).
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct RunMemory {
    pub private_bytes: u64,
    pub shared_bytes: u64,
    pub spilled_bytes: u64,
    pub shrunk: bool,
    /// Why the guest is waiting for memory, if it is.
    pub waiting: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum RunOutcome {
    Ready(Timings),
    /// The worker ends the sandbox in the catalog with the same reason.
    Failed(String),
    /// The run is no longer assigned here. The catalog knows why.
    Gone,
}

/// Where a start's time went.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Timings {
    /// The time spent waiting for the snapshot's capture, for a VMM, and for the run's turn among
    /// its siblings.
    pub wait: Duration,
    /// The time spent mapping memory and loading the devices.
    pub restore: Duration,
    /// The time in which the guest took its new identity.
    pub handshake: Duration,
}
