//! One run, and the one task that owns its machine.
//!
//! Others see the run through [`Run`], and can only queue a capture or stop it. A capture that was
//! queued before the stop is still made, so a fork survives the parent being killed right after.

use std::sync::Arc;
use std::time::Instant;

use forkyard_catalog::{EndReason, RunOrder};
use forkyard_guest::handshake::Identity;
use forkyard_model::{Epoch, TokenDigest};
use forkyard_rpc::chain;
use forkyard_rpc::control::End;
use forkyard_rpc::pager::Source;
use forkyard_rpc::worker::{RunOutcome, Timings};
use tokio::sync::{mpsc, watch};
use tokio::time::{Duration, timeout};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use crate::error::Error;
use crate::machine::Machine;
use crate::membership::{Membership, persist};
use crate::proxy::Guest;
use crate::snapshot::Snapshot;
use crate::spares::Spares;
use crate::stats;

/// How long a failure is kept from those who wait for the run, so that the catalog has it first.
const RECORD_FIRST: Duration = Duration::from_secs(2);

#[derive(Clone)]
enum Phase {
    Starting,
    Ready(Timings, Arc<Guest>),
    Failed(String),
    Stopped,
}

pub struct Run {
    pub epoch: Epoch,
    pub token: TokenDigest,
    phase: watch::Receiver<Phase>,
    /// Holds at most one for each pending snapshot in the assignment.
    captures: mpsc::UnboundedSender<Arc<Snapshot>>,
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
        let stop = CancellationToken::new();
        let (epoch, token) = (order.epoch, order.token);
        let span = tracing::info_span!("run", sandbox = %order.sandbox, %epoch);
        let owner = Owner { order, phase, queue, stop: stop.clone(), spares, membership };
        tokio::spawn(owner.live(snapshot).instrument(span));
        Self { epoch, token, phase: observed, captures, stop }
    }

    pub fn capture(&self, snapshot: Arc<Snapshot>) {
        if let Err(refused) = self.captures.send(snapshot) {
            refused.0.settle(Err(PARENT_ENDED.into()));
        }
    }

    pub fn stop(&self) {
        self.stop.cancel();
    }

    /// The way into the guest, once it is its own machine.
    pub fn guest(&self) -> Option<Arc<Guest>> {
        match &*self.phase.borrow() {
            Phase::Ready(_, guest) => Some(guest.clone()),
            _ => None,
        }
    }

    pub async fn outcome(&self) -> RunOutcome {
        let mut phase = self.phase.clone();
        match phase.wait_for(|phase| !matches!(phase, Phase::Starting)).await.as_deref() {
            Ok(Phase::Ready(timings, _)) => RunOutcome::Ready(*timings),
            Ok(Phase::Failed(reason)) => RunOutcome::Failed(reason.clone()),
            _ => RunOutcome::Gone,
        }
    }
}

pub const PARENT_ENDED: &str = "its parent ended before it could be captured";

struct Owner {
    order: RunOrder,
    phase: watch::Sender<Phase>,
    queue: mpsc::UnboundedReceiver<Arc<Snapshot>>,
    stop: CancellationToken,
    spares: Arc<Spares>,
    membership: Arc<Membership>,
}

impl Owner {
    async fn live(mut self, snapshot: Arc<Snapshot>) {
        let ordered = Instant::now();
        metrics::gauge!(stats::RUNS).increment(1);
        let spares = self.spares.clone();
        let starting = spares.starting();
        let outcome = match spares.take(self.order.shape).await {
            Ok(mut machine) => {
                let started = self.start(&mut machine, snapshot, ordered).await;
                drop(starting);
                let outcome = match started {
                    Ok(true) => self.serve(&mut machine).await,
                    other => other.map(drop),
                };
                tokio::spawn(machine.dismantle());
                outcome
            }
            Err(error) => {
                drop(starting);
                Err(error)
            }
        };
        metrics::gauge!(stats::RUNS).decrement(1);
        self.queue.close();
        while let Some(snapshot) = self.queue.recv().await {
            snapshot.settle(Err(PARENT_ENDED.into()));
        }
        match outcome {
            Ok(()) => {
                tracing::info!("stopped");
                self.phase.send_replace(Phase::Stopped);
            }
            Err(error) => self.fail(chain(&error)).await,
        }
    }

    /// Returns whether the run became ready before it was stopped.
    async fn start(
        &self,
        machine: &mut Machine,
        snapshot: Arc<Snapshot>,
        ordered: Instant,
    ) -> Result<bool, Error> {
        let start = async {
            snapshot.available().await?;
            let wait = ordered.elapsed();
            machine.start(Source::Snapshot(snapshot.id)).await?;
            let restore = ordered.elapsed() - wait;
            let RunOrder { sandbox, template, env, .. } = &self.order;
            let identity = Identity {
                sandbox_id: sandbox.to_string(),
                template: template.to_string(),
                entropy: rand::random(),
                env: env.clone(),
            };
            machine.introduce(identity).await?;
            Ok::<_, Error>(Timings { wait, restore, handshake: ordered.elapsed() - wait - restore })
        };
        let Some(timings) = self.stop.run_until_cancelled(start).await.transpose()? else {
            return Ok(false);
        };
        self.phase.send_replace(Phase::Ready(timings, Guest::behind(machine.dialer()).into()));
        tracing::info!(snapshot = %snapshot.id, vmm_pid = machine.pid(), ?timings, "ready");
        stats::record_start(timings);
        machine.learn().await.map(|()| true)
    }

    async fn serve(&mut self, machine: &mut Machine) -> Result<(), Error> {
        loop {
            let snapshot = tokio::select! {
                biased;
                Some(snapshot) = self.queue.recv() => snapshot,
                // A capture may have been queued between the two checks.
                () = self.stop.cancelled() => match self.queue.try_recv() {
                    Ok(snapshot) => snapshot,
                    Err(_) => return Ok(()),
                },
                error = machine.failure() => return Err(error),
            };
            let captured = machine.capture(snapshot.id).await.map_err(|error| chain(&error));
            match &captured {
                Ok(pause) => {
                    tracing::info!(snapshot = %snapshot.id, ?pause, "captured");
                    metrics::histogram!(stats::PAUSE_SECONDS).record(*pause);
                }
                Err(error) => tracing::error!(snapshot = %snapshot.id, error, "cannot capture"),
            }
            snapshot.settle(
                captured.map(drop).map_err(|e| format!("its parent could not be captured: {e}")),
            );
        }
    }

    async fn fail(&self, reason: String) {
        tracing::error!(reason, "failed");
        metrics::counter!(stats::FAILURES).increment(1);
        let end = End {
            id: self.order.sandbox.clone(),
            epoch: Some(self.order.epoch),
            reason: EndReason::Failed(reason.clone()),
        };
        let membership = self.membership.clone();
        // A rejection means that the sandbox has ended or moved already.
        let record =
            tokio::spawn(async move { persist(|| membership.leader.end(end.clone())).await });
        _ = timeout(RECORD_FIRST, record).await;
        self.phase.send_replace(Phase::Failed(reason));
    }
}
