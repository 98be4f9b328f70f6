//! Drives [`Start`] and [`Discard`] with real calls and timers. They make every decision about a
//! start, and their modules say who owns what.

use std::time::Duration;

use forkyard_catalog::EndReason;
use forkyard_gateway_core::{Action, Discard, Event, Start, Visibility, WorkerAnswer};
use forkyard_model::{Placement, SandboxId};
use forkyard_rpc::control::{ConfirmRun, End, Located, MarkUnconfirmed, Replace};
use forkyard_rpc::worker::{RunOutcome, Timings};
use forkyard_rpc::{ControlError, Leader};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::{OperationError, Operations, Outcome};
use crate::stats;
use crate::workers::NoAnswer;

pub struct Started {
    pub located: Located,
    pub timings: Timings,
}

impl Operations {
    /// Follows a run that this request has ordered, until the run is ready or is given up.
    pub(super) async fn own_start(
        &self,
        located: Located,
        placement: Placement,
        visibility: Visibility,
    ) -> Outcome<Started> {
        let start = Start::own(Duration::ZERO, located, placement, visibility);
        let started = self.drive(start).await.map_err(OperationError::after_a_commit)?;
        let sandbox = &started.located.sandbox;
        tracing::info!(sandbox = %sandbox.id, worker = %sandbox.worker, "ready");
        Ok(started)
    }

    /// Follows a run that another request has ordered. Answers with a run that is ready, or with the
    /// sandbox paused.
    pub(super) async fn join_start(&self, located: Located) -> Outcome<Started> {
        self.drive(Start::join(Duration::ZERO, located)).await
    }

    /// Performs the actions of `start`, whose times count from this call.
    async fn drive(&self, mut start: Start) -> Outcome<Started> {
        let began = Instant::now();
        let mut timings = Timings::default();
        let mut action = start.begin();
        loop {
            let step = self.perform(action, start.run(), &mut timings);
            let step = match start.deadline() {
                Some(deadline) => timeout_at(began + deadline, step).await,
                None => Ok(step.await),
            };
            match step.unwrap_or(Ok(Some(Event::DeadlinePassed)))? {
                Some(event) => action = start.handle(began.elapsed(), event),
                None => return Ok(Started { located: start.into_run(), timings }),
            }
        }
    }

    /// Returns the action's outcome, or `None` if the action is to answer with success.
    async fn perform(
        &self,
        action: Action<OperationError>,
        run: &Located,
        timings: &mut Timings,
    ) -> Outcome<Option<Event<OperationError>>> {
        let id = &run.sandbox.id;
        let epoch = run.sandbox.epoch;
        let event = match action {
            Action::AskWorker => Event::Worker(match self.workers.await_run(run).await {
                Ok(RunOutcome::Ready(measured)) => {
                    *timings = measured;
                    WorkerAnswer::Ready
                }
                Ok(RunOutcome::Failed(reason)) => WorkerAnswer::Failed(reason),
                Ok(RunOutcome::Gone) => WorkerAnswer::Gone,
                Err(NoAnswer { cause, refused }) => WorkerAnswer::NoAnswer { cause, refused },
            }),
            Action::ReadSandbox => Event::Located(self.get(id.clone()).await.map(Box::new)),
            Action::PlaceAgain { placement, cause } => {
                stats::placed_again();
                tracing::warn!(sandbox = %id, cause, "placing the run again");
                let replace = Replace { id: id.clone(), epoch, placement };
                let replaced = self.control.replace(replace).await;
                Event::Located(replaced.map(Box::new).map_err(Into::into))
            }
            Action::EndSandbox(reason) => {
                Event::Ended(end(&self.control, id.clone(), reason).await)
            }
            Action::EndRun(reason) => {
                let end = End { id: id.clone(), epoch: Some(epoch), reason };
                Event::Ended(self.control.end(end).await.map_err(Into::into))
            }
            Action::MarkUnconfirmed => {
                let mark = MarkUnconfirmed { id: id.clone(), epoch };
                Event::Marked(self.control.mark_unconfirmed(mark).await.map_err(Into::into))
            }
            Action::MarkLater => {
                self.mark_later(MarkUnconfirmed { id: id.clone(), epoch });
                Event::Done
            }
            Action::ConfirmRun => {
                let confirm = ConfirmRun { id: id.clone(), epoch };
                if let Err(error) = self.control.confirm_run(confirm).await {
                    tracing::warn!(sandbox = %id, %error, "cannot confirm a run");
                }
                Event::Done
            }
            Action::Wait(delay) => {
                sleep(delay).await;
                Event::Done
            }
            Action::ReportFailure(reason) => {
                tracing::warn!(sandbox = %id, reason, "did not start");
                stats::not_started();
                Event::Done
            }
            Action::DiscardLater(discard) => {
                self.discard_later(discard);
                Event::Done
            }
            Action::CacheLocation(current) => {
                self.locations.learn(&current);
                Event::Done
            }
            Action::CacheEnd(reason) => {
                self.locations.ended(id, reason);
                Event::Done
            }
            Action::Answer(answer) => {
                answer?;
                self.locations.learn(run);
                return Ok(None);
            }
        };
        Ok(Some(event))
    }

    fn mark_later(&self, mark: MarkUnconfirmed) {
        tracing::warn!(sandbox = %mark.id, "cannot mark a start as unconfirmed yet");
        let control = self.control.acting_for(None);
        // A retry needs no delay, since the failed call has tried every node for some seconds.
        tokio::spawn(timeout(Discard::WITHIN, async move {
            let send = || control.mark_unconfirmed(mark.clone());
            while let Err(ControlError::Unavailable { .. }) = send().await {}
        }));
    }

    /// Ends sandboxes that no client was given, in the background.
    pub(super) fn discard_later(&self, mut discard: Discard) {
        // The calls name no team. Control tells a team that an id is unknown without a commit, and
        // only a commit keeps a late create from taking that id.
        let control = self.control.acting_for(None);
        tokio::spawn(timeout(Discard::WITHIN, async move {
            while let Some((id, reason)) = discard.next_end() {
                discard.handle(end(&control, id, reason).await);
            }
        }));
    }
}

async fn end(control: &Leader, id: SandboxId, reason: EndReason) -> Outcome<()> {
    Ok(control.end(End { id, epoch: None, reason }).await?)
}
