//! A run, as seen by everything but the task that owns its machine.
//!
//! [`Run`] is a handle. Through it, the reconciler passes on the run's order, queues captures and
//! stops the run, and the servers wait for the run and reach its guest. None of them touches the
//! machine: only the task in [`owner`] does, whose header has the diagram of a run's states.

mod egress;
mod guest_state;
mod origin;
mod owner;
mod requests;
mod status;
mod story;
mod story_writer;
mod turns;

use std::sync::Arc;
use std::time::{Duration, Instant};

use egress::{NetworkPolicy, RunEgress};
use forkyard_catalog::RunOrder;
use forkyard_egress::Egress;
use forkyard_encryption::Keys;
use forkyard_model::{Epoch, TokenDigest};
use forkyard_rpc::worker::RunOutcome;
use futures::TryFutureExt;
pub use origin::{OpenedOrder, Origin, RunIdentity};
use owner::Owner;
pub use requests::SOURCE_ENDED;
use requests::{CaptureRequest, RequestSender};
use status::Status;
pub use story::Story;
pub use story_writer::Stories;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;
pub use turns::Turns;

use crate::control::gate::Gate;
use crate::control::membership::Membership;
use crate::guest::GuestClient;
use crate::host::pressure::Pressure;
use crate::machine::{CaptureOptions, MachineRecord, Spares};
use crate::snapshot::Snapshot;

/// How long a request waits at a shut fence: long enough for a renewal or two. The request is then
/// sent back to its gateway, since the sandbox may be running elsewhere.
const FENCE_WAIT: Duration = Duration::from_secs(2);

/// What all of a worker's runs share.
pub struct RunServices {
    pub turns: Arc<Turns>,
    pub pressure: Arc<Pressure>,
    pub spares: Arc<Spares>,
    pub membership: Arc<Membership>,
    pub egress: Arc<Egress>,
    pub stories: Stories,
}

pub struct Run {
    pub epoch: Epoch,
    pub token: TokenDigest,
    pub network: NetworkPolicy,
    pub story: Story,
    pub spawned_at: Instant,
    status: watch::Receiver<Status>,
    requests: RequestSender,
    gate: Gate,
}

impl Run {
    /// Spawns the task that owns the run. The task waits until `go_ahead` is cancelled, so that the
    /// caller can first give the run its order and its captures, or stop it.
    pub fn spawn(
        identity: RunIdentity,
        origin: Origin,
        go_ahead: CancellationToken,
        services: &RunServices,
    ) -> Self {
        let RunIdentity { sandbox, epoch, token } = identity.clone();
        let span = tracing::info_span!("run", %sandbox, %epoch);
        let (status_sender, status) = watch::channel(Status::Starting);
        let (requests, request_receiver) = requests::channel();
        let gate = services.membership.fence.gate();
        let network = NetworkPolicy::default();
        let egress = RunEgress {
            egress: services.egress.clone(),
            policy: network.subscribe(),
            status: status.clone(),
            gate: gate.clone(),
            stop: request_receiver.stop.clone(),
        };
        let ended = CancellationToken::new();
        let story = services.stories.begin(sandbox, epoch, ended.clone());
        let owner = Owner {
            identity,
            requests: request_receiver,
            status: status_sender,
            gate: gate.clone(),
            egress,
            story: story.clone(),
            turns: services.turns.clone(),
            pressure: services.pressure.clone(),
            spares: services.spares.clone(),
            membership: services.membership.clone(),
        };
        let task = async move {
            let _ended = ended.drop_guard();
            go_ahead.cancelled().await;
            owner.run(origin).await;
        };
        tokio::spawn(task.instrument(span));
        Self { epoch, token, network, story, spawned_at: Instant::now(), status, requests, gate }
    }

    /// Passes on the parts of the run's order that can change. Call this before queueing the
    /// capture of the order's pause, or the guest would be resumed after that capture.
    pub fn apply_order(&self, order: &RunOrder, keys: &Keys) {
        self.network.apply_order(order, keys);
        self.story.apply_order(order);
        self.gate.set_fenced(order.fenced);
        self.requests.set_pause(order.pausing);
    }

    /// Queues a capture. Its outcome resolves `snapshot`.
    pub fn queue_capture(&self, snapshot: Arc<Snapshot>, options: CaptureOptions) {
        self.requests.queue_capture(CaptureRequest { snapshot, options });
    }

    /// Ends the run, once the captures that are already queued have been taken.
    pub fn stop(&self) {
        self.requests.stop();
        self.gate.lock();
    }

    /// `None` unless the run is ready.
    pub fn machine(&self) -> Option<MachineRecord> {
        Some(self.status.borrow().ready()?.machine)
    }

    /// The client for requests into the guest. This waits while the run is starting or blocked, and
    /// returns `None` if the run has ended or its fence stays shut.
    pub async fn guest(&self) -> Option<Arc<GuestClient>> {
        let mut status = self.status.clone();
        let has_answer = |status: &Status| !matches!(status, Status::Starting | Status::Blocked(_));
        loop {
            tokio::select! {
                biased;
                () = self.gate.shut() => timeout(FENCE_WAIT, self.gate.open()).await.ok()?,
                guest = status.wait_for(has_answer).map_ok(|status| status.guest()) => {
                    return guest.ok()?;
                }
            }
        }
    }

    /// Waits until the run is ready or has ended.
    pub async fn outcome(&self) -> RunOutcome {
        let mut status = self.status.clone();
        match status.wait_for(|status| !matches!(status, Status::Starting)).await.as_deref() {
            Ok(Status::Serving(run) | Status::Blocked(run)) => RunOutcome::Ready(run.timings),
            Ok(Status::Failed(reason)) => RunOutcome::Failed(reason.clone()),
            _ => RunOutcome::Gone,
        }
    }
}
