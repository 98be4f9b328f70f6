//! One run, as everything but the task that owns its machine sees it.
//!
//! Others can only queue a capture, pass on its order, or stop it. A capture that was queued
//! before the stop is still made, so a fork survives the parent being killed right after.

mod egress;
mod owner;
mod story;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use egress::RunEgress;
use forkyard_catalog::RunOrder;
use forkyard_egress::Egress;
use forkyard_encryption::Keys;
use forkyard_model::{Epoch, SnapshotId, TokenDigest};
use forkyard_rpc::worker::{RunOutcome, Timings};
use futures::TryFutureExt;
use owner::Owner;
pub use story::{Stories, Story};
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use crate::control::gate::Gate;
use crate::control::membership::Membership;
use crate::control::node_addresses::NetworkPolicy;
use crate::guest::GuestClient;
use crate::machine::CaptureOptions;
use crate::machine::Spares;
use crate::machine::{MachineRecord, RunRecord};
use crate::snapshot::Snapshot;

pub const SOURCE_ENDED: &str = "the sandbox ended before it could be captured";

/// How long a request waits at a shut fence: for a renewal or two. It is then sent back to its
/// gateway, since the sandbox may be running elsewhere.
const FENCE_WAIT: Duration = Duration::from_secs(2);

enum Phase {
    Starting,
    Ready {
        timings: Timings,
        guest: Arc<GuestClient>,
        parts: MachineRecord,
        /// Stopped for a pause, so that nothing is acknowledged that the snapshot lacks, or frozen.
        held: bool,
    },
    Failed(String),
    Stopped,
}

type Capture = (Arc<Snapshot>, CaptureOptions);

pub enum Origin {
    Ordered {
        order: Box<RunOrder>,
        snapshot: Arc<Snapshot>,
        /// Why it is not to be started after all.
        refusal: Option<String>,
    },
    Adopted {
        record: RunRecord,
        /// The pause that its guest was left stopped for, if that is sealed and still ordered.
        paused_for: Option<SnapshotId>,
    },
}

pub struct Run {
    pub epoch: Epoch,
    pub token: TokenDigest,
    pub network: NetworkPolicy,
    pub story: Story,
    phase: watch::Receiver<Phase>,
    /// Holds at most one for each pending snapshot in the assignment.
    captures: mpsc::UnboundedSender<Capture>,
    pausing: watch::Sender<Option<SnapshotId>>,
    gate: Gate,
    stop: CancellationToken,
    /// Cancelled with `stop`, unless a capture has been queued, for which the run must still start.
    abort_start: CancellationToken,
    has_captures: AtomicBool,
}

impl Run {
    /// Its task waits for `go_ahead`, by when it has been given its order and captures, or been stopped.
    pub fn begin(
        origin: Origin,
        go_ahead: CancellationToken,
        spares: Arc<Spares>,
        membership: Arc<Membership>,
        egress: Arc<Egress>,
        stories: &Stories,
    ) -> Self {
        let (sandbox, epoch, token) = match &origin {
            Origin::Ordered { order, .. } => (order.sandbox.clone(), order.epoch, order.token),
            Origin::Adopted { record, .. } => (record.sandbox.clone(), record.epoch, record.token),
        };
        let (phase, observed) = watch::channel(Phase::Starting);
        let (captures, queue) = mpsc::unbounded_channel();
        let (pause, pausing) = watch::channel(None);
        let (gate, stop) = (membership.fence.gate(), CancellationToken::new());
        let span = tracing::info_span!("run", %sandbox, %epoch);
        let network = NetworkPolicy::default();
        let egress = RunEgress {
            egress,
            policy: network.policy(),
            phase: observed.clone(),
            gate: gate.clone(),
            stop: stop.clone(),
        };
        let ended = CancellationToken::new();
        let story = stories.begin(sandbox.clone(), epoch, ended.clone());
        let abort_start = CancellationToken::new();
        let owner = Owner {
            story: story.clone(),
            egress,
            sandbox,
            epoch,
            phase,
            queue,
            pausing,
            gate: gate.clone(),
            stop: stop.clone(),
            abort_start: abort_start.clone(),
            spares,
            membership,
            recorded: None,
        };
        let live = async move {
            let _ended = ended.drop_guard();
            go_ahead.cancelled().await;
            owner.live(origin).await;
        };
        tokio::spawn(live.instrument(span));
        Self {
            epoch,
            token,
            network,
            story,
            phase: observed,
            captures,
            pausing: pause,
            gate,
            stop,
            abort_start,
            has_captures: AtomicBool::new(false),
        }
    }

    pub fn capture(&self, snapshot: Arc<Snapshot>, how: CaptureOptions) {
        self.has_captures.store(true, Ordering::Relaxed);
        if let Err(refused) = self.captures.send((snapshot, how)) {
            refused.0.0.resolve(Err(SOURCE_ENDED.into()));
        }
    }

    /// Call it before queueing the capture of the order's pause, from which on the guest is held.
    pub fn apply_order(&self, order: &RunOrder, keys: &Keys) {
        let RunOrder { pausing, fenced, .. } = order;
        self.network.apply_order(order, keys);
        self.story.apply_order(order);
        self.gate.set_fenced(*fenced);
        self.pausing.send_if_modified(|known| std::mem::replace(known, *pausing) != *pausing);
    }

    pub fn stop(&self) {
        if !self.has_captures.load(Ordering::Relaxed) {
            self.abort_start.cancel();
        }
        self.stop.cancel();
        self.gate.lock();
    }

    /// The pid of its VMM and the size of its guest's memory, once it is ready.
    pub fn footprint(&self) -> Option<(u32, u64)> {
        let Phase::Ready { parts, .. } = &*self.phase.borrow() else { return None };
        Some((parts.vmm.pid, parts.shape.memory_bytes()))
    }

    /// The way into the guest. It waits while the guest is not yet its own machine, or is held.
    pub async fn guest(&self) -> Option<Arc<GuestClient>> {
        let mut phase = self.phase.clone();
        let shut =
            |phase: &Phase| matches!(phase, Phase::Starting | Phase::Ready { held: true, .. });
        loop {
            tokio::select! {
                biased;
                () = self.gate.shut() => timeout(FENCE_WAIT, self.gate.open()).await.ok()?,
                phase = phase.wait_for(|phase| !shut(phase)).map_ok(|phase| phase.guest()) => {
                    return phase.ok()?;
                }
            }
        }
    }

    pub async fn outcome(&self) -> RunOutcome {
        let mut phase = self.phase.clone();
        match phase.wait_for(|phase| !matches!(phase, Phase::Starting)).await.as_deref() {
            Ok(Phase::Ready { timings, .. }) => RunOutcome::Ready(*timings),
            Ok(Phase::Failed(reason)) => RunOutcome::Failed(reason.clone()),
            _ => RunOutcome::Gone,
        }
    }
}

impl Phase {
    fn guest(&self) -> Option<Arc<GuestClient>> {
        if let Self::Ready { guest, .. } = self { Some(guest.clone()) } else { None }
    }
}
