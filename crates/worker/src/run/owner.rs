//! The one task that owns a run's machine, from its start to its end.

use std::sync::Arc;
use std::time::{Duration, Instant};

use forkyard_catalog::{EndReason, RunOrder};
use forkyard_guest::handshake::Identity;
use forkyard_model::{Contents, SnapshotId};
use forkyard_rpc::chain;
use forkyard_rpc::control::End;
use forkyard_rpc::pager::{Sealed, Source};
use forkyard_rpc::worker::Timings;
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::{Capture, Phase, SOURCE_ENDED};
use crate::error::Error;
use crate::machine::{Captured, Machine};
use crate::membership::{Membership, persist};
use crate::proxy::Guest;
use crate::snapshot::{Changed, Snapshot};
use crate::spares::Spares;
use crate::stats;

/// How long a failure is kept from those who wait for the run, so that the catalog has it first.
const RECORD_FIRST: Duration = Duration::from_secs(2);

pub struct Owner {
    pub order: RunOrder,
    pub(super) phase: watch::Sender<Phase>,
    pub queue: mpsc::UnboundedReceiver<Capture>,
    pub pausing: watch::Receiver<Option<SnapshotId>>,
    pub stop: CancellationToken,
    pub spares: Arc<Spares>,
    pub membership: Arc<Membership>,
    /// What its captures, and those that led up to the one it started from, have found changed.
    pub changed: Sealed,
}

impl Owner {
    pub async fn live(mut self, snapshot: Arc<Snapshot>) {
        metrics::gauge!(stats::RUNS).increment(1);
        let outcome = self.run(snapshot).await;
        metrics::gauge!(stats::RUNS).decrement(1);
        self.queue.close();
        while let Some((snapshot, _)) = self.queue.recv().await {
            snapshot.settle(Err(SOURCE_ENDED.into()));
        }
        match outcome {
            Ok(()) => {
                tracing::info!("stopped");
                self.phase.send_replace(Phase::Stopped);
            }
            Err(error) => self.fail(chain(&error)).await,
        }
    }

    async fn run(&mut self, snapshot: Arc<Snapshot>) -> Result<(), Error> {
        let ordered = Instant::now();
        let spares = self.spares.clone();
        let starting = spares.starting();
        let launch = snapshot.in_turn(async {
            if self.stop.is_cancelled() {
                return Ok(None);
            }
            let mut machine = spares.take(self.order.shape, self.order.contents).await?;
            let start = self.start(&mut machine, &snapshot, ordered);
            let started = self.stop.run_until_cancelled(start).await;
            Ok::<_, Error>(Some((machine, started)))
        });
        let Some((mut machine, started)) = launch.await? else { return Ok(()) };
        self.changed = snapshot.changed.get().map(|changed| changed.in_all).unwrap_or_default();
        drop(snapshot);
        drop(starting);
        let outcome = match started {
            Some(Ok(())) => self.serve(&mut machine).await,
            stopped_or_failed => stopped_or_failed.unwrap_or(Ok(())),
        };
        tokio::spawn(machine.dismantle());
        outcome
    }

    async fn start(
        &self,
        machine: &mut Machine,
        snapshot: &Snapshot,
        ordered: Instant,
    ) -> Result<(), Error> {
        let RunOrder { sandbox, template, env, contents, .. } = &self.order;
        snapshot.available().await?;
        let wait = ordered.elapsed();
        let source = match contents {
            Contents::Everything => Source::Snapshot(snapshot.id),
            Contents::DiskOnly => Source::DiskOf(snapshot.id),
        };
        machine.start(source).await?;
        let restore = ordered.elapsed() - wait;
        let identity = Identity {
            sandbox_id: sandbox.to_string(),
            template: template.to_string(),
            entropy: rand::random(),
            env: env.clone(),
        };
        machine.introduce(identity).await?;
        let timings = Timings { wait, restore, handshake: ordered.elapsed() - wait - restore };

        let guest = Guest::behind(machine.dialer()).into();
        self.phase.send_replace(Phase::Ready { timings, guest, held: false });
        tracing::info!(snapshot = %snapshot.id, vmm_pid = machine.pid(), ?timings, "ready");
        stats::record_start(timings);
        Ok(())
    }

    async fn serve(&mut self, machine: &mut Machine) -> Result<(), Error> {
        machine.learn().await?;
        loop {
            let (snapshot, contents) = tokio::select! {
                biased;
                Some(capture) = self.queue.recv() => capture,
                // A capture may have been queued between the two checks.
                () = self.stop.cancelled() => match self.queue.try_recv() {
                    Ok(capture) => capture,
                    Err(_) => return Ok(()),
                },
                error = machine.failure() => return Err(error),
            };
            if *self.pausing.borrow() == Some(snapshot.id) {
                self.pause(machine, &snapshot, contents).await?;
                continue;
            }
            let captured = machine.capture(snapshot.id, contents).await;
            if let Ok(captured) = &captured {
                metrics::histogram!(stats::PAUSE_SECONDS).record(captured.stopped_at.elapsed());
            }
            report(&snapshot, &captured, &mut self.changed);
        }
    }

    /// Holds the guest from its capture until control ends the run, or calls the pause off.
    async fn pause(
        &mut self,
        machine: &mut Machine,
        snapshot: &Snapshot,
        contents: Contents,
    ) -> Result<(), Error> {
        self.hold(Some(contents));
        let captured = machine.capture_and_hold(snapshot.id, contents).await;
        report(snapshot, &captured, &mut self.changed);
        if captured.is_ok() {
            // The VMM is not watched meanwhile: the snapshot may become durable without it.
            let called_off = self.pausing.wait_for(|pausing| *pausing != Some(snapshot.id));
            let called_off = async { called_off.await.is_ok() };
            if self.stop.run_until_cancelled(called_off).await != Some(true) {
                return Ok(());
            }
            tracing::info!("the pause was called off");
            machine.release().await?;
        }
        self.hold(None);
        Ok(())
    }

    /// With what the pause keeps, or `None` to let the guest go.
    fn hold(&self, contents: Option<Contents>) {
        self.phase.send_modify(|phase| {
            if let Phase::Ready { held, guest, .. } = phase {
                *held = contents.is_some();
                // It runs on after its flush, and could acknowledge a write that the disk lacks.
                guest.mute(contents == Some(Contents::DiskOnly));
            }
        });
    }

    async fn fail(&self, reason: String) {
        tracing::error!(reason, "failed");
        metrics::counter!(stats::FAILURES).increment(1);
        let end = End {
            id: self.order.sandbox.clone(),
            epoch: Some(self.order.epoch),
            reason: match *self.phase.borrow() {
                Phase::Starting => EndReason::NotStarted(reason.clone()),
                _ => EndReason::Failed(reason.clone()),
            },
        };
        let membership = self.membership.clone();
        // A rejection means that the sandbox has ended or moved already.
        let record = async move { persist(|| membership.leader.end(end.clone())).await };
        _ = timeout(RECORD_FIRST, tokio::spawn(record)).await;
        self.phase.send_replace(Phase::Failed(reason));
    }
}

fn report(snapshot: &Snapshot, captured: &Result<Captured, Error>, in_all: &mut Sealed) {
    match captured {
        Ok(Captured { stopped_at, changed }) => {
            let pause = stopped_at.elapsed();
            in_all.memory_bytes += changed.memory_bytes;
            in_all.disk_bytes += changed.disk_bytes;
            _ = snapshot.changed.set(Changed { since_last: *changed, in_all: *in_all });
            snapshot.settle(Ok(()));
            tracing::info!(snapshot = %snapshot.id, ?pause, ?changed, "captured");
        }
        Err(error) => snapshot.settle(Err(format!("the capture failed: {}", chain(error)))),
    }
}
