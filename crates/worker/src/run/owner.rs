//! The one task that owns a run's machine, from its start or adoption to its end.
//!
//! The run's record is made before it is ready, and is kept until its order is gone, so that no
//! later worker takes a run that has died for one that never started.

use std::sync::Arc;
use std::time::{Duration, Instant};

use forkyard_agent_protocol::handshake::Identity;
use forkyard_agent_protocol::link::VOLUME_PORT;
use forkyard_agent_protocol::volume::Mount;
use forkyard_catalog::{EndReason, Requester, RunOrder};
use forkyard_model::{Contents, Epoch, SandboxId, SnapshotId};
use forkyard_rpc::chain;
use forkyard_rpc::control::End;
use forkyard_rpc::pager::{Source, VmId};
use forkyard_rpc::trace::Span;
use forkyard_rpc::worker::Timings;
use forkyard_volume::{Access, serve_guest};
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::egress::RunEgress;
use super::{Capture, Origin, Phase, SOURCE_ENDED, Story};
use crate::control::gate::Gate;
use crate::control::membership::{Membership, until_available};
use crate::error::Error;
use crate::guest::GuestClient;
use crate::machine::RunRecord;
use crate::machine::Spares;
use crate::machine::{CaptureOptions, Captured, FlushFor, Machine, MachineSpec};
use crate::snapshot::Snapshot;
use crate::{pager, stats};

/// How long a failure is kept from those who wait for the run, so that the catalog has it first.
const REPORT_FAILURE_WAIT: Duration = Duration::from_secs(2);

pub struct Owner {
    pub sandbox: SandboxId,
    pub epoch: Epoch,
    pub(super) phase: watch::Sender<Phase>,
    pub queue: mpsc::UnboundedReceiver<Capture>,
    pub pausing: watch::Receiver<Option<SnapshotId>>,
    pub gate: Gate,
    pub egress: RunEgress,
    pub story: Story,
    pub stop: CancellationToken,
    pub abort_start: CancellationToken,
    pub spares: Arc<Spares>,
    pub membership: Arc<Membership>,
    /// Set once the pager may have a record of the run.
    pub recorded: Option<VmId>,
}

impl Owner {
    pub async fn live(mut self, origin: Origin) {
        metrics::gauge!(stats::RUNS).increment(1);
        let mut machine = None;
        let outcome = match origin {
            Origin::Ordered { refusal: Some(reason), .. } => Err(Error::Refusing(reason)),
            Origin::Ordered { order, snapshot, .. } => {
                self.run(&mut machine, &order, snapshot).await
            }
            Origin::Adopted { record, paused_for } => {
                self.adopt(&mut machine, record, paused_for).await
            }
        };
        let destroyed = machine.map(|machine| tokio::spawn(machine.destroy()));
        metrics::gauge!(stats::RUNS).decrement(1);
        self.queue.close();
        while let Some((snapshot, _)) = self.queue.recv().await {
            snapshot.resolve(Err(SOURCE_ENDED.into()));
        }
        match outcome {
            Ok(()) => {
                tracing::info!("stopped");
                self.phase.send_replace(Phase::Stopped);
            }
            Err(error) => self.fail(chain(&error)).await,
        }
        if let Some(destroyed) = destroyed {
            _ = destroyed.await;
        }
        if let Some(vm) = self.recorded {
            self.stop.cancelled().await;
            _ = self.spares.factory.pager.clone().forget(vm).await;
        }
    }

    async fn run(
        &mut self,
        machine: &mut Option<Machine>,
        order: &RunOrder,
        snapshot: Arc<Snapshot>,
    ) -> Result<(), Error> {
        let ordered = Instant::now();
        let (spares, abort) = (self.spares.clone(), self.abort_start.clone());
        let mut span = Span::under(order.ordered_by, "start").with("sandbox", &order.sandbox);
        let launch = snapshot.in_turn(spares.starting().during(async {
            if abort.is_cancelled() {
                return Ok(None);
            }
            let spec = MachineSpec { shape: order.shape, hardware: order.hardware.clone() };
            let machine = machine.insert(spares.take(&spec, order.contents).await?);
            let story = self.story.clone();
            machine.forward_console(move |bytes| story.console(bytes));
            let start = self.start(machine, order, &snapshot, ordered);
            abort.run_until_cancelled(start).await.transpose()
        }));
        let started = span.over(launch).await.inspect_err(|error| span.fail(chain(error)))?;
        let (Some(timings), Some(machine)) = (started, machine) else { return Ok(()) };
        let Timings { wait, restore, handshake } = timings;
        span.phases([("wait", wait), ("restore", restore), ("handshake", handshake)]);
        drop((span, snapshot));
        machine.record_working_set().await?;
        self.serve(machine, false).await
    }

    async fn start(
        &mut self,
        machine: &mut Machine,
        order: &RunOrder,
        snapshot: &Snapshot,
        ordered: Instant,
    ) -> Result<Timings, Error> {
        let RunOrder { sandbox, epoch, token, template, env, contents, mounts, .. } = order;
        snapshot.available().await?;
        let wait = ordered.elapsed();
        let source = match contents {
            Contents::Everything => Source::Snapshot(snapshot.id),
            Contents::DiskOnly => Source::DiskOf(snapshot.id),
        };
        machine.start(source, snapshot.is_shared_by_next_run()).await?;
        let restore = ordered.elapsed() - wait;
        let identity = Identity {
            sandbox_id: sandbox.to_string(),
            template: template.to_string(),
            entropy: rand::random(),
            env: env.clone(),
            authority: Some(self.egress.egress.authority()),
            mounts: mounts
                .iter()
                .map(|it| Mount { volume: it.volume.to_string(), path: it.path.clone() })
                .collect(),
        };
        // Before the handshake, for its hooks. Nothing gates it but control, which knows the epoch.
        if !mounts.is_empty() {
            self.serve_volumes(machine)?;
        }
        machine.handshake(identity).await?;
        let (sandbox, parts) = (sandbox.clone(), machine.record());
        self.recorded = Some(parts.vm);
        machine
            .save_record(&RunRecord { sandbox, epoch: *epoch, token: *token, machine: parts })
            .await?;
        let timings = Timings { wait, restore, handshake: ordered.elapsed() - wait - restore };

        let Timings { handshake, .. } = timings;
        let phases = format!("wait {wait:.1?}, restore {restore:.1?}, handshake {handshake:.1?}");
        self.story.ready(order.ordered_by.map(|it| it.request), phases, ordered.elapsed());
        self.be_ready(machine, timings, false);
        let (vmm_pid, agent_features) = (parts.vmm.pid, machine.agent_features());
        tracing::info!(snapshot = %snapshot.id, vmm_pid, ?timings, ?agent_features, "ready");
        stats::record_start(timings);
        Ok(timings)
    }

    async fn adopt(
        &mut self,
        machine: &mut Option<Machine>,
        record: RunRecord,
        paused_for: Option<SnapshotId>,
    ) -> Result<(), Error> {
        self.recorded = Some(record.machine.vm);
        // Its VMM is not looked for meanwhile: the snapshot may become durable without it.
        let is_paused = match paused_for {
            Some(pause) => !self.is_called_off(pause).await,
            None => false,
        };
        let adopted = self.spares.factory.adopt(record.machine).await;
        let adopted =
            adopted.map(|crate::machine::AdoptedMachine { machine: found, is_running }| {
                (machine.insert(found), is_running)
            });
        if is_paused || (self.stop.is_cancelled() && self.queue.is_empty()) {
            return Ok(());
        }
        let (machine, is_running) = adopted?;
        let story = self.story.clone();
        machine.forward_console(move |bytes| story.console(bytes));
        if let Err(error) = self.serve_volumes(machine) {
            tracing::error!(error = chain(&error), "any volumes that it has are not served");
        }
        self.be_ready(machine, Timings::default(), !is_running);
        tracing::info!(vmm_pid = record.machine.vmm.pid, is_running, "adopted");
        metrics::counter!(stats::ADOPTED).increment(1);
        if is_running {
            // The last worker may have died just before or just after it stopped the guest.
            self.stop.run_until_cancelled(machine.thaw()).await;
        }
        self.serve(machine, !is_running).await
    }

    fn serve_volumes(&self, machine: &Machine) -> Result<(), Error> {
        let Membership { leader, store, .. } = &*self.membership;
        let requester = Requester::Run(self.sandbox.clone(), self.epoch);
        let access = Access { control: leader.clone(), store: store.clone(), requester };
        let (serve, dialer) = (serve_guest(machine.listen(VOLUME_PORT)?, access), machine.dialer());
        let until_the_end = async move {
            tokio::select! {
                () = serve => {}
                () = dialer.ended() => {}
            }
        };
        tokio::spawn(until_the_end.in_current_span());
        Ok(())
    }

    fn be_ready(&self, machine: &mut Machine, timings: Timings, held: bool) {
        let guest = GuestClient::behind(machine.dialer(), self.gate.clone()).into();
        self.phase.send_replace(Phase::Ready { timings, guest, parts: machine.record(), held });
        self.egress.open(machine);
    }

    async fn serve(&mut self, machine: &mut Machine, mut is_stopped: bool) -> Result<(), Error> {
        loop {
            let is_held = matches!(*self.phase.borrow(), Phase::Ready { held: true, .. });
            let (snapshot, how) = tokio::select! {
                biased;
                Some(capture) = self.queue.recv() => capture,
                // A capture may have been queued between the two checks.
                () = self.stop.cancelled() => match self.queue.try_recv() {
                    Ok(capture) => capture,
                    Err(_) => return Ok(()),
                },
                error = machine.failure() => return Err(error),
                () = self.gate.open(), if is_held => {
                    if std::mem::take(&mut is_stopped) {
                        machine.resume_and_thaw().await?;
                    }
                    self.hold(false);
                    continue;
                }
                () = self.gate.shut(), if !is_stopped => {
                    self.hold(true);
                    machine.stop().await?;
                    is_stopped = true;
                    tracing::warn!("frozen until the worker has a lease");
                    metrics::counter!(stats::SUSPENSIONS).increment(1);
                    continue;
                }
            };
            // A VMM cannot be saved twice without running in between. Requests are still held.
            if std::mem::take(&mut is_stopped) {
                machine.resume_and_thaw().await?;
            }
            let span = snapshot.span("capture").with("sandbox", &self.sandbox);
            if *self.pausing.borrow() != Some(snapshot.id) {
                let captured = machine.capture_and_resume(snapshot.id, how).await;
                // The children do not wait for their parent's thaw.
                report(&snapshot, &captured, span);
                if let Ok(Captured { stopped_at, .. }) = captured {
                    self.stop.run_until_cancelled(machine.thaw()).await;
                    metrics::histogram!(stats::PAUSE_SECONDS).record(stopped_at.elapsed());
                }
                continue;
            }
            self.hold(true);
            let captured = machine
                .capture(snapshot.id, CaptureOptions { flush: Some(FlushFor::Pause), ..how })
                .await;
            report(&snapshot, &captured, span);
            is_stopped = captured.is_ok();
            // The VMM is not watched meanwhile: the snapshot may become durable without it.
            if is_stopped && !self.is_called_off(snapshot.id).await {
                return Ok(());
            }
        }
    }

    /// Waits until control calls the pause off, or else ends the run.
    async fn is_called_off(&mut self, pause: SnapshotId) -> bool {
        let called_off = self.pausing.wait_for(|pausing| *pausing != Some(pause));
        let called_off = self.stop.run_until_cancelled(async { called_off.await.is_ok() }).await;
        let called_off = called_off == Some(true);
        if called_off {
            tracing::info!("the pause was called off");
        }
        called_off
    }

    /// Makes requests into the guest and its answers wait, or lets them go on.
    fn hold(&self, holds: bool) {
        self.phase.send_modify(|phase| {
            if let Phase::Ready { held, guest, .. } = phase {
                *held = holds;
                // In a pause it runs on after its flush, and could acknowledge a write that the disk lacks.
                guest.mute(holds);
            }
        });
    }

    async fn fail(&self, reason: String) {
        pager::until_alive(&self.spares.factory.pager).await;
        tracing::error!(reason, "failed");
        metrics::counter!(stats::FAILURES).increment(1);
        let end = End {
            id: self.sandbox.clone(),
            epoch: Some(self.epoch),
            reason: match self.recorded {
                None => EndReason::NotStarted(reason.clone()),
                Some(_) => EndReason::Failed(reason.clone()),
            },
        };
        let membership = self.membership.clone();
        // A rejection means that the sandbox has ended or moved already.
        let record = async move { until_available(|| membership.leader.end(end.clone())).await };
        _ = timeout(REPORT_FAILURE_WAIT, tokio::spawn(record)).await;
        self.phase.send_replace(Phase::Failed(reason));
    }
}

fn report(snapshot: &Snapshot, captured: &Result<Captured, Error>, mut span: Span) {
    match captured {
        Ok(Captured { stopped_at, changed }) => {
            let pause = stopped_at.elapsed();
            snapshot.captured(*changed);
            let changed = changed.since_last;
            let request = span.trace().map(|it| tracing::field::display(it.request));
            tracing::info!(snapshot = %snapshot.id, ?pause, ?changed, request, "captured");
        }
        Err(error) => {
            span.fail(chain(error));
            snapshot.resolve(Err(format!("the capture failed: {}", chain(error))));
        }
    }
}
