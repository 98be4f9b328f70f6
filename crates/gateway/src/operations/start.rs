//! Follows a committed run until it is ready.
//!
//! The request that ordered a run owns its start, and alone may place it again or end it as not
//! started. Either would undo whatever a client had done in it. Nobody can have used a sandbox whose
//! id is still the owner's secret. Any other is given up only on its worker's own word, or when that
//! worker is lost to the whole region; meanwhile the owner holds the sandbox's turn, so this
//! gateway's other requests wait. If the gateway dies, the run goes on until its timeout.

use std::time::Duration;

use forkyard_catalog::{EndReason, Rejection, State};
use forkyard_model::{Epoch, Placement, SandboxId};
use forkyard_rpc::control::{End, Get, Located, Replace};
use forkyard_rpc::worker::{RunOutcome, Timings};
use forkyard_rpc::{ControlError, Leader};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::{OperationError, Operations, Outcome};
use crate::stats;
use crate::workers::NoAnswer;

const START_WITHIN: Duration = Duration::from_secs(300);
const MAX_REPLACEMENTS: usize = 3;
/// How long a run's worker may fail to answer for it while control reports no change.
const EXPLAINED_WITHIN: Duration = forkyard_catalog::LEASE.saturating_mul(3);
const ASK_AGAIN_AFTER: Duration = Duration::from_millis(100);
/// How long to wait for a quorum in order to end a run that nobody was given.
const DISCARD_WITHIN: Duration = Duration::from_secs(600);

pub struct Started {
    pub located: Located,
    pub timings: Timings,
}

/// Who could be using a run before its owner hears that it is ready.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Audience {
    Nobody,
    AnyClient,
}

/// What became of one run.
enum Fate {
    Ready(Timings),
    Failed(String),
    /// Its worker is lost, for this cause.
    Stranded(String),
    /// The sandbox has been paused or given a newer run.
    Superseded(Box<Located>),
}

impl Operations {
    /// For the request that ordered the run.
    pub(super) async fn own_start(
        &self,
        mut located: Located,
        placement: Placement,
        audience: Audience,
    ) -> Outcome<Started> {
        let id = located.sandbox.id.clone();
        let give_up_at = Instant::now() + START_WITHIN;
        let mut replacements = 0;
        let reason = loop {
            let Ok(fate) = timeout_at(give_up_at, self.fate(&located, audience)).await else {
                break too_slow();
            };
            let cause = match fate {
                Ok(Fate::Ready(timings)) => {
                    self.locations.learn(&located);
                    tracing::info!(sandbox = %id, worker = %located.sandbox.worker, "ready");
                    return Ok(Started { located, timings });
                }
                Ok(Fate::Failed(reason)) => break reason,
                Ok(Fate::Superseded(now)) => break superseded(&now),
                // Its state is on that worker alone, which may come back with it.
                Ok(Fate::Stranded(cause))
                    if audience == Audience::AnyClient && !located.durable =>
                {
                    return Err(unreachable(&located, cause));
                }
                Ok(Fate::Stranded(cause)) => {
                    format!("its worker, {}, cannot be reached ({cause})", located.sandbox.worker)
                }
                Err(error) => match error.rejection() {
                    Some(Rejection::Ended { reason, .. }) => break why(reason.clone()),
                    _ if audience == Audience::Nobody => break error.to_string(),
                    _ => return Err(error.after_a_commit()),
                },
            };
            if replacements == MAX_REPLACEMENTS {
                break format!("{cause}, nor could those before it; check the workers");
            }
            replacements += 1;
            stats::placed_again();
            tracing::warn!(sandbox = %id, cause, "placing the run again");
            let replace = Replace { id: id.clone(), epoch: located.sandbox.epoch, placement };
            match self.control.replace(replace).await {
                Ok(replaced) => located = replaced,
                Err(ControlError::Rejected(Rejection::Ended { reason, .. })) => break why(reason),
                Err(error) => break format!("{cause}, and no other can take it: {error}"),
            }
        };
        tracing::warn!(sandbox = %id, reason, "did not start");
        stats::not_started();
        self.discard(&located, audience, &reason).await;
        Err(OperationError::NotStarted { id, reason })
    }

    /// For any other request. It answers with a run that is ready, or with the sandbox paused.
    pub(super) async fn join_start(&self, mut located: Located) -> Outcome<Started> {
        let id = located.sandbox.id.clone();
        let follow = async {
            while located.sandbox.state == State::Running {
                match self.watch(&located).await? {
                    Ok(timings) => return Ok(Started { located, timings }),
                    Err(now) => located = now,
                }
            }
            Ok(Started { located, timings: Timings::default() })
        };
        let started: Outcome<Started> = match timeout(START_WITHIN, follow).await {
            Ok(started) => started,
            Err(_) => Err(OperationError::NotStarted { id, reason: too_slow() }),
        };
        started.inspect(|started| _ = self.locations.learn(&started.located))
    }

    /// Waits until the run is ready, or its owner or its worker has put something in its place.
    async fn watch(&self, run: &Located) -> Outcome<Result<Timings, Located>> {
        let mut stuck_since = None;
        loop {
            let cause = match self.fate(run, Audience::AnyClient).await? {
                Fate::Ready(timings) => return Ok(Ok(timings)),
                Fate::Superseded(now) => return Ok(Err(*now)),
                Fate::Failed(cause) | Fate::Stranded(cause) => cause,
            };
            sleep(ASK_AGAIN_AFTER).await;
            let now = self.get(run.sandbox.id.clone()).await?;
            if !same_run(run, &now) {
                return Ok(Err(now));
            }
            // An owner acts as soon as it learns what this request has.
            if stuck_since.get_or_insert_with(Instant::now).elapsed() > ASK_AGAIN_AFTER * 20 {
                return Err(unreachable(run, cause));
            }
        }
    }

    async fn fate(&self, run: &Located, audience: Audience) -> Outcome<Fate> {
        let mut unexplained_since = None;
        loop {
            let (cause, answered) = match self.workers.await_run(run).await {
                Ok(RunOutcome::Ready(timings)) => return Ok(Fate::Ready(timings)),
                Ok(RunOutcome::Failed(reason)) => return Ok(Fate::Failed(reason)),
                Ok(RunOutcome::Gone) => ("it does not have the run".to_owned(), true),
                // A worker that refuses only later may be restarting, with the run under way.
                Err(NoAnswer { cause, refused })
                    if (refused && unexplained_since.is_none()) || audience == Audience::Nobody =>
                {
                    return Ok(Fate::Stranded(cause));
                }
                Err(NoAnswer { cause, .. }) => (cause, false),
            };
            let now = self.get(run.sandbox.id.clone()).await?;
            if !same_run(run, &now) {
                return Ok(Fate::Superseded(now.into()));
            } else if answered && audience == Audience::Nobody {
                let worker = &run.sandbox.worker;
                return Ok(Fate::Failed(format!("{worker} dropped it; check that worker's log")));
            } else if !answered && now.worker_silent {
                return Ok(Fate::Stranded(cause));
            } else if unexplained_since.get_or_insert_with(Instant::now).elapsed()
                > EXPLAINED_WITHIN
            {
                return Err(unreachable(run, cause));
            }
            sleep(ASK_AGAIN_AFTER).await;
        }
    }

    /// Ends a run that never became ready. A sandbox that it was to resume goes back to paused.
    async fn discard(&self, run: &Located, audience: Audience, reason: &str) {
        let id = &run.sandbox.id;
        if audience == Audience::Nobody {
            if let Err(ControlError::Unavailable { .. }) =
                end(&self.control, id, None, reason).await
            {
                self.discard_later(vec![id.clone()], reason);
            }
            return;
        }
        // No later attempt is made: by then a client might have reached the run.
        let current = || self.control.get(Get { id: id.clone() });
        if current().await.is_ok_and(|now| same_run(run, &now)) {
            _ = end(&self.control, id, Some(run.sandbox.epoch), reason).await;
        }
        match current().await {
            Ok(now) => _ = self.locations.learn(&now),
            Err(ControlError::Rejected(Rejection::Ended { reason, .. })) => {
                self.locations.ended(id, reason);
            }
            Err(_) => {}
        }
    }

    /// Ends sandboxes that nobody was given, once there is a quorum. One commit made them, or none.
    pub(super) fn discard_later(&self, ids: Vec<SandboxId>, reason: &str) {
        // For a team, an unknown id is answered with no commit, which the one in doubt could follow.
        let (control, reason) = (self.control.acting_for(None), reason.to_owned());
        tokio::spawn(timeout(DISCARD_WITHIN, async move {
            for id in &ids {
                loop {
                    match end(&control, id, None, &reason).await {
                        // The call has paced itself, by trying every node for some seconds.
                        Err(ControlError::Unavailable { .. }) => {}
                        Err(ControlError::Rejected(Rejection::UnknownSandbox(_))) => return,
                        _ => break,
                    }
                }
            }
        }));
    }
}

async fn end(
    control: &Leader,
    id: &SandboxId,
    epoch: Option<Epoch>,
    reason: &str,
) -> Result<(), ControlError> {
    let reason = EndReason::NotStarted(reason.to_owned());
    control.end(End { id: id.clone(), epoch, reason }).await
}

fn same_run(run: &Located, now: &Located) -> bool {
    now.sandbox.epoch == run.sandbox.epoch && now.sandbox.state == State::Running
}

pub fn unreachable(Located { sandbox, .. }: &Located, cause: String) -> OperationError {
    OperationError::Unreachable { id: sandbox.id.clone(), worker: sandbox.worker.clone(), cause }
}

pub fn why(reason: EndReason) -> String {
    match reason {
        EndReason::Failed(reason) | EndReason::NotStarted(reason) => reason,
        EndReason::TimedOut => "its timeout passed first; give it a longer one".to_owned(),
        reason => reason.to_string(),
    }
}

fn superseded(Located { sandbox, .. }: &Located) -> String {
    match (&sandbox.setback, sandbox.state) {
        (Some((snapshot, reason)), State::Paused { .. }) if *snapshot == sandbox.snapshot => {
            reason.clone()
        }
        _ => "it was paused or given a newer run first; connect to it again".to_owned(),
    }
}

fn too_slow() -> String {
    format!(
        "it was not ready after {} seconds; check its worker's log and the object store",
        START_WITHIN.as_secs()
    )
}
