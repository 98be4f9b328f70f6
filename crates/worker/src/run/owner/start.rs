//! The state `Starting`: takes a machine, restores or boots its guest, and records the run.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use forkyard_agent_protocol::handshake::Identity;
use forkyard_agent_protocol::volume::Mount;
use forkyard_model::Contents;
use forkyard_rpc::chain;
use forkyard_rpc::pager::Source;
use forkyard_rpc::trace::Span;
use forkyard_rpc::worker::Timings;
use forkyard_vmm::CpuWeight;
use tokio::time::timeout;

use super::end::{Ending, Remains};
use super::{Owner, State};
use crate::error::Error;
use crate::machine::{Machine, RunRecord};
use crate::run::guest_state::GuestState;
use crate::run::origin::{OpenedOrder, RunIdentity};
use crate::run::turns::Turn;
use crate::snapshot::Snapshot;
use crate::stats;

/// A start that takes this long gets its full weight, so that it can meet its deadlines on a busy
/// host.
const FULL_WEIGHT_AFTER: Duration = Duration::from_secs(30);

impl Owner {
    pub(super) async fn start(&self, order: OpenedOrder, snapshot: Arc<Snapshot>) -> State {
        let began = Instant::now();
        let mut span =
            Span::under(order.ordered_by, "start").with("sandbox", &self.identity.sandbox);
        // These wrappers only delay and count the start. Neither cancels it, which would leak a
        // VMM.
        let starting = self.spares.starting();
        let start = async {
            let turn = self.turns.take(&order.team, snapshot.id).await;
            starting.during(self.make_ready(&order, &snapshot, turn, began)).await
        };
        let (mut machine, timings) = match span.over(start).await {
            Ok(ready) => ready,
            Err(ending) => {
                if let Some(error) = &ending.failure {
                    span.fail(chain(error));
                }
                return State::Ending(*ending);
            }
        };
        let Timings { wait, restore, handshake } = timings;
        span.phases([("wait", wait), ("restore", restore), ("handshake", handshake)]);
        drop(span);
        drop(snapshot);
        match machine.record_working_set().await {
            Ok(()) => State::Active { machine, guest: GuestState::Serving },
            Err(error) => State::failed(Remains::RecordedMachine(machine), error),
        }
    }

    async fn make_ready(
        &self,
        order: &OpenedOrder,
        snapshot: &Snapshot,
        turn: Turn,
        began: Instant,
    ) -> Result<(Machine, Timings), Box<Ending>> {
        // A failure of `None` means that the start was aborted.
        let end = |remains, failure| Err(Box::new(Ending { remains, failure }));
        let abort = &self.requests.abort_start;
        let find_room = async {
            match order.replaces_a_run {
                true => Ok(()),
                false => self.pressure.wait_for_room(order.spec.shape, began).await,
            }
        };
        match abort.run_until_cancelled(find_room).await {
            Some(Ok(())) => {}
            cut_short => return end(Remains::Nothing, cut_short.and_then(Result::err)),
        }
        // An abort does not cancel this step, because that would leak a VM in the pager.
        let mut machine = match self.spares.take(&order.spec, order.contents, turn.weight).await {
            Ok(machine) => machine,
            Err(error) => return end(Remains::Nothing, Some(error)),
        };
        self.forward_console(&machine);

        let start = self.start_in_turn(&mut machine, order, snapshot, turn, began);
        let mut timings = match abort.run_until_cancelled(start).await.transpose() {
            Ok(Some(timings)) => timings,
            cut_short => return end(Remains::UnrecordedMachine(machine), cut_short.err()),
        };

        // From here on the pager may have the record, even if the call fails or is cancelled.
        let RunIdentity { sandbox, epoch, token } = self.identity.clone();
        let record = RunRecord { sandbox, epoch, token, machine: machine.record() };
        match abort.run_until_cancelled(machine.save_record(&record)).await.transpose() {
            Ok(Some(())) => {}
            cut_short => return end(Remains::RecordedMachine(machine), cut_short.err()),
        }
        timings.handshake = began.elapsed() - timings.wait - timings.restore;

        let Timings { wait, restore, handshake } = timings;
        let phases = format!("wait {wait:.1?}, restore {restore:.1?}, handshake {handshake:.1?}");
        self.story.ready(order.ordered_by.map(|it| it.request), phases, began.elapsed());
        self.publish_ready(&mut machine, timings, GuestState::Serving);
        let vmm_pid = record.machine.vmm.pid;
        let agent_features = machine.agent_features();
        tracing::info!(snapshot = %snapshot.id, vmm_pid, ?timings, ?agent_features, "ready");
        stats::record_start(timings);
        Ok((machine, timings))
    }

    /// Starts the guest at the turn's weight, and leaves its VMM with the full weight.
    async fn start_in_turn(
        &self,
        machine: &mut Machine,
        order: &OpenedOrder,
        snapshot: &Snapshot,
        turn: Turn,
        began: Instant,
    ) -> Result<Timings, Error> {
        let scheduling = machine.scheduling();
        let lowered = turn.weight;
        let set_weight = |weight| match lowered {
            CpuWeight::FULL => Ok(()),
            _ => scheduling.set_weight(weight),
        };
        set_weight(lowered)?;
        snapshot.available().await?;
        let mut start = pin!(async {
            tokio::select! {
                started = self.start_guest(machine, order, snapshot, began) => started,
                never = turn.keep_while(|| scheduling.is_runnable()) => match never {},
            }
        });
        let prompt = timeout(FULL_WEIGHT_AFTER, &mut start).await;
        set_weight(CpuWeight::FULL)?;
        match prompt {
            Ok(started) => started,
            Err(_) => start.await,
        }
    }

    /// Sets the guest running, and gives it its identity. The caller fills in the handshake's time,
    /// which also covers the saving of the record.
    async fn start_guest(
        &self,
        machine: &mut Machine,
        order: &OpenedOrder,
        snapshot: &Snapshot,
        began: Instant,
    ) -> Result<Timings, Error> {
        let wait = began.elapsed();
        let source = match order.contents {
            Contents::Everything => Source::Snapshot(snapshot.id),
            Contents::DiskOnly => Source::DiskOf(snapshot.id),
        };
        machine.start(source, snapshot.is_shared_by_next_run()).await?;
        let restore = began.elapsed() - wait;
        let mounts = order.mounts.iter();
        let identity = Identity {
            sandbox_id: self.identity.sandbox.to_string(),
            template: order.template.to_string(),
            entropy: rand::random(),
            env: order.env.clone(),
            authority: Some(self.egress.authority()),
            mounts: mounts
                .map(|it| Mount { volume: it.volume.to_string(), path: it.path.clone() })
                .collect(),
        };
        // Volumes are served before the handshake, because its hooks may use them. The run's gate
        // does not apply to them. Only control can refuse them, by the run's epoch.
        if !order.mounts.is_empty() {
            self.serve_volumes(machine)?;
        }
        machine.handshake(identity).await?;
        Ok(Timings { wait, restore, ..Timings::default() })
    }
}
