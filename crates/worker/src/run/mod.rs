//! One run, as everything but the task that owns its machine sees it.
//!
//! Others can only queue a capture, say that it is pausing, or stop it. A capture that was queued
//! before the stop is still made, so a fork survives the parent being killed right after.

mod owner;

use std::sync::Arc;

use forkyard_catalog::RunOrder;
use forkyard_model::{Contents, Epoch, SnapshotId, TokenDigest};
use forkyard_rpc::worker::{RunOutcome, Timings};
use owner::Owner;
use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use crate::membership::Membership;
use crate::proxy::Guest;
use crate::snapshot::Snapshot;
use crate::spares::Spares;

pub const SOURCE_ENDED: &str = "the sandbox ended before it could be captured";

enum Phase {
    Starting,
    Ready {
        timings: Timings,
        guest: Arc<Guest>,
        /// Stopped for a pause, so that nothing is acknowledged that the snapshot lacks.
        held: bool,
    },
    Failed(String),
    Stopped,
}

type Capture = (Arc<Snapshot>, Contents);

pub struct Run {
    pub epoch: Epoch,
    pub token: TokenDigest,
    phase: watch::Receiver<Phase>,
    /// Holds at most one for each pending snapshot in the assignment.
    captures: mpsc::UnboundedSender<Capture>,
    pausing: watch::Sender<Option<SnapshotId>>,
    stop: CancellationToken,
}

impl Run {
    pub fn start(
        order: RunOrder,
        snapshot: Arc<Snapshot>,
        spares: Arc<Spares>,
        membership: Arc<Membership>,
    ) -> Self {
        let (phase, observed) = watch::channel(Phase::Starting);
        let (captures, queue) = mpsc::unbounded_channel();
        let (pause, pausing) = watch::channel(None);
        let stop = CancellationToken::new();
        let (epoch, token) = (order.epoch, order.token);
        let span = tracing::info_span!("run", sandbox = %order.sandbox, %epoch);
        let owner = Owner {
            order,
            phase,
            queue,
            pausing,
            stop: stop.clone(),
            spares,
            membership,
            changed: Default::default(),
        };
        tokio::spawn(owner.live(snapshot).instrument(span));
        Self { epoch, token, phase: observed, captures, pausing: pause, stop }
    }

    pub fn capture(&self, snapshot: Arc<Snapshot>, contents: Contents) {
        if let Err(refused) = self.captures.send((snapshot, contents)) {
            refused.0.0.settle(Err(SOURCE_ENDED.into()));
        }
    }

    /// Names the capture, queued after this, from which on the guest is held.
    pub fn set_pausing(&self, snapshot: Option<SnapshotId>) {
        self.pausing.send_if_modified(|known| std::mem::replace(known, snapshot) != snapshot);
    }

    pub fn stop(&self) {
        self.stop.cancel();
    }

    /// The way into the guest. It waits while the guest is not yet its own machine, or is held.
    pub async fn guest(&self) -> Option<Arc<Guest>> {
        let mut phase = self.phase.clone();
        let shut =
            |phase: &Phase| matches!(phase, Phase::Starting | Phase::Ready { held: true, .. });
        match phase.wait_for(|phase| !shut(phase)).await.as_deref() {
            Ok(Phase::Ready { guest, .. }) => Some(guest.clone()),
            _ => None,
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
