//! The state `Active`: takes a ready run's captures, and suspends its guest while the gate is shut.

use std::ops::ControlFlow;

use forkyard_rpc::chain;
use forkyard_rpc::trace::Span;

use super::end::Remains;
use super::{Owner, State};
use crate::error::Error;
use crate::machine::{CaptureOptions, Captured, FlushFor, Machine};
use crate::run::guest_state::{Action, Event, GuestState};
use crate::run::requests::CaptureRequest;
use crate::snapshot::Snapshot;
use crate::stats;

/// The guest's next state, or `Break` if the run has been stopped.
type Step = ControlFlow<(), GuestState>;

impl Owner {
    /// Waits for one request or event, and acts on it.
    pub(super) async fn serve(&mut self, mut machine: Machine, guest: GuestState) -> State {
        match self.step(&mut machine, guest).await {
            Ok(Step::Continue(guest)) => State::Active { machine, guest },
            Ok(Step::Break(())) => State::stopped(Remains::RecordedMachine(machine)),
            Err(error) => State::failed(Remains::RecordedMachine(machine), error),
        }
    }

    async fn step(&mut self, machine: &mut Machine, guest: GuestState) -> Result<Step, Error> {
        let event = if let GuestState::Paused(pause) = guest {
            // The VMM is not watched during a pause, whose snapshot may become durable without it.
            if !self.requests.is_called_off(pause).await {
                return Ok(Step::Break(()));
            }
            Event::PauseCalledOff
        } else {
            // Each of these four waits is safe to cancel. A branch's body runs after the others are
            // dropped.
            tokio::select! {
                biased;
                request = self.requests.next_capture() => {
                    let Some(request) = request else { return Ok(Step::Break(())) };
                    return self.capture(machine, guest, request).await.map(Step::Continue);
                }
                error = machine.failure() => return Err(error),
                () = self.gate.open(), if guest.awaits(Event::GateOpen) => Event::GateOpen,
                () = self.gate.shut(), if guest.awaits(Event::GateShut) => Event::GateShut,
            }
        };
        self.transition(machine, guest, event).await.map(Step::Continue)
    }

    /// Carries out the actions that `event` calls for, and returns the guest's new state.
    async fn transition(
        &self,
        machine: &mut Machine,
        guest: GuestState,
        event: Event,
    ) -> Result<GuestState, Error> {
        let (next, actions) = guest.on(event);
        for action in actions {
            match action {
                Action::Block => self.status.send_modify(|status| status.set_blocked(true)),
                Action::Unblock => self.status.send_modify(|status| status.set_blocked(false)),
                Action::Resume => machine.resume_and_thaw().await?,
                Action::Suspend => {
                    machine.stop().await?;
                    tracing::warn!("suspended until the worker has a lease");
                    metrics::counter!(stats::SUSPENSIONS).increment(1);
                }
            }
        }
        Ok(next)
    }

    /// Takes one capture. A capture that fails is no error here: if the failure has ended the
    /// guest, the next step finds that out.
    async fn capture(
        &self,
        machine: &mut Machine,
        guest: GuestState,
        request: CaptureRequest,
    ) -> Result<GuestState, Error> {
        let CaptureRequest { snapshot, options } = request;
        let guest = self.transition(machine, guest, Event::CaptureRequested).await?;
        let span = snapshot.span("capture").with("sandbox", &self.identity.sandbox);
        if !self.requests.is_pause(snapshot.id) {
            let captured = machine.capture_and_resume(snapshot.id, options).await;
            // The outcome is reported first, so that children do not wait for their parent's thaw.
            report(&snapshot, &captured, span);
            if let Ok(Captured { stopped_at, .. }) = captured {
                self.requests.stop.run_until_cancelled(machine.thaw()).await;
                metrics::histogram!(stats::PAUSE_SECONDS).record(stopped_at.elapsed());
            }
            return Ok(guest);
        }
        let guest = self.transition(machine, guest, Event::PauseRequested).await?;
        let options = CaptureOptions { flush: Some(FlushFor::Pause), ..options };
        let captured = machine.capture(snapshot.id, options).await;
        report(&snapshot, &captured, span);
        match captured {
            Ok(_) => self.transition(machine, guest, Event::PauseCaptured(snapshot.id)).await,
            Err(_) => Ok(guest),
        }
    }
}

/// Resolves `snapshot` with the outcome of its capture, and ends the capture's span.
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
