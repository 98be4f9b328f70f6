//! Follows a committed run until it is ready, as the state machine [`Start`].
//!
//! # Who owns what
//!
//! The request that ordered a run *owns* its start. Only the owner may place the run again, because
//! that undoes whatever a client had done in it. Any other request that needs the run *joins* the
//! start: it watches, and leaves the run as it is. Each request has a [`Start`] of its own, and they
//! share nothing but the catalog.
//!
//! No client can have used a sandbox whose id only the owner knows, so the owner ends such a sandbox
//! at the first trouble. Any other run may be serving through another gateway, and only its worker
//! can know that it never did. So the owner never ends such a run: it marks the run *unconfirmed*,
//! and leaves it to that worker. Meanwhile the gateway keeps the sandbox locked for the owner, so its
//! other requests to resume or roll back the sandbox wait. A later request that sees the run ready
//! takes the mark off, since its client then knows that the sandbox runs.
//!
//! Format level 1 has no mark, and there a timeout or a lost worker would end the sandbox with its
//! stored state. So at that level the owner does end a run that has failed, is too slow, or has lost
//! its worker and can go to no other. That leaves the sandbox paused.
//!
//! # States
//!
//! Every request first finds out what has become of the run:
//!
//! ```text
//!        ┌──────────── Waiting ◄────────────┐ no change: for up to 30 s,
//!        ▼                                  │ and then answer Unreachable
//!   AskingWorker ── gone, or no answer ──► CheckingCatalog
//!        │                                  │
//!        ├─ ready ──► Confirming, if marked ├─ paused, or a newer run ──► superseded
//!        │            and answer Ok         │
//!        ├─ failed ─► failed                ├─ the worker is silent ────► worker lost
//!        └─ refused at once ─► worker lost  └─ the read fails ─► answer the error, or give up
//! ```
//!
//! What follows depends on its role:
//!
//! ```text
//! Owner    worker lost ──► PlacingAgain ──► AskingWorker, up to 3 times
//!                               │ control refuses
//!                               ├─ id is known ──► Marking ──► answer Unreachable
//!          failed,              ▼            id is secret
//!          deadline ───────► GivingUp ─────► EndingSandbox ──────────────┐ with a `Discard` if
//!                               │ id is known                            ▼ there is no quorum
//!                               ▼                                   Answering ─► answer NotStarted
//!                            Marking ──► ReadingOutcome ─────────────────┘
//!          superseded ─► GivingUp if the id is secret; or else Reporting ─► ReadingOutcome
//!          Marking ─┬─ no quorum ─► MarkingLater, and then on as if marked
//!                   └─ level 1 ───► ReadingBeforeEnd ─► EndingRun ─► ReadingOutcome
//!
//! Joiner   failed, worker lost ─► WaitingForOwner ─► CheckingOwner ─► AskingWorker, for up to 2 s
//!          superseded ─► AskingWorker about the newer run, or answer Ok if there is none
//! ```
//!
//! # What a crash leaves
//!
//! A [`Start`] is only in its gateway's memory, and no other gateway takes it over. If the gateway
//! dies, the run stays in the catalog: its worker starts it or reports its failure, and it goes on
//! until its timeout.

pub(crate) mod messages;
pub(crate) mod reasons;

use std::time::Duration;

use forkyard_catalog::{self as catalog, EndReason, LEASE, Located, Rejection};
use forkyard_model::Placement;

use crate::{CallError, Discard};
use messages::{Action, Event, StartError, WorkerAnswer};

/// How long a request waits for a run to become ready.
pub const START_WITHIN: Duration = Duration::from_secs(300);
const MAX_REPLACEMENTS: usize = 3;
/// How long a run's worker may fail to answer for it while control reports no change.
const EXPLAINED_WITHIN: Duration = LEASE.saturating_mul(3);
const ASK_AGAIN_AFTER: Duration = Duration::from_millis(100);
/// How long a joiner waits for an owner to act. An owner acts as soon as it learns the same facts.
const OWNER_ACTS_WITHIN: Duration = Duration::from_secs(2);

/// Who could be using a run before its owner hears that it is ready.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Visibility {
    /// The sandbox is new, and its id is still the owner's secret.
    OwnerOnly,
    AnyClient,
}

/// One request's following of one start. Times are on any clock that never goes back.
///
/// The driver performs one [`Action`] at a time, beginning with [`Start::begin`], and passes each
/// outcome to [`Start::handle`] until the action is [`Action::Answer`].
#[derive(Debug)]
pub struct Start {
    run: Located,
    role: Role,
    state: State,
    deadline: Duration,
    /// Since when the worker has failed to answer for the run while control has given no reason.
    unexplained_since: Option<Duration>,
}

#[derive(Debug)]
enum Role {
    Owner { placement: Placement, visibility: Visibility, replacements: usize },
    Joiner { waiting_for_owner_since: Option<Duration> },
}

/// Each state waits for the outcome of one action. A `cause` says what is wrong with the run or its
/// worker, and a `reason` is the text that the client will be given.
#[derive(Debug)]
enum State {
    AskingWorker,
    CheckingCatalog { cause: String, worker_answered: bool },
    Waiting,
    WaitingForOwner { cause: String },
    CheckingOwner { cause: String },
    PlacingAgain { cause: String },
    GivingUp { reason: String },
    Confirming,
    Marking(Trouble),
    MarkingLater(Trouble),
    ReportingBeforeEnd { reason: String },
    ReadingBeforeEnd { reason: String },
    EndingRun { reason: String },
    EndingSandbox { reason: String },
    Reporting { reason: String },
    ReadingOutcome { reason: String },
    Answering { reason: String },
    Finished,
}

/// Why an owner stops following a run that clients may know of.
#[derive(Debug)]
enum Trouble {
    /// The run has failed, or is too slow.
    GivenUp { reason: String },
    /// The run's worker is lost, and no other can take the run.
    Stranded { cause: String, reason: String },
    /// The worker may be serving, or may come back with the only copy of the sandbox's state, so the
    /// run is not ended at any level.
    OutOfReach { cause: String },
}

impl Start {
    /// For the request that ordered `run`. `placement` is what that request asked for.
    pub fn own(now: Duration, run: Located, placement: Placement, visibility: Visibility) -> Self {
        Self::new(now, run, Role::Owner { placement, visibility, replacements: 0 })
    }

    /// For any other request that needs `run`.
    pub fn join(now: Duration, run: Located) -> Self {
        Self::new(now, run, Role::Joiner { waiting_for_owner_since: None })
    }

    fn new(now: Duration, run: Located, role: Role) -> Self {
        let deadline = now + START_WITHIN;
        Self { run, role, state: State::Finished, deadline, unexplained_since: None }
    }

    /// The run that is being followed, which changes when another takes its place.
    pub fn run(&self) -> &Located {
        &self.run
    }

    pub fn into_run(self) -> Located {
        self.run
    }

    /// When the driver is to abandon the current action. A change to the catalog and the clean-up
    /// of a failed start are never abandoned.
    pub fn deadline(&self) -> Option<Duration> {
        let is_watching = matches!(
            self.state,
            State::AskingWorker
                | State::CheckingCatalog { .. }
                | State::Waiting
                | State::WaitingForOwner { .. }
                | State::CheckingOwner { .. }
        );
        is_watching.then_some(self.deadline)
    }

    /// Returns the first action for the run that is being followed.
    pub fn begin<E>(&mut self) -> Action<E> {
        if let Role::Joiner { waiting_for_owner_since } = &mut self.role {
            *waiting_for_owner_since = None;
            if self.run.sandbox.state != catalog::State::Running {
                return Action::Answer(Ok(()));
            }
        }
        self.ask_afresh()
    }

    /// Takes the outcome of the last action, and returns the next action.
    ///
    /// # Panics
    ///
    /// If `event` is not of the kind that the last action leads to, which is a bug in the driver.
    pub fn handle<E: CallError>(&mut self, now: Duration, event: Event<E>) -> Action<E> {
        match (std::mem::replace(&mut self.state, State::Finished), event) {
            (_, Event::DeadlinePassed) => match self.role {
                Role::Owner { .. } => self.give_up(reasons::too_slow()),
                Role::Joiner { .. } => self.not_started(reasons::too_slow()),
            },

            (State::AskingWorker, Event::Worker(answer)) => self.on_worker_answer(answer),
            (State::CheckingCatalog { cause, worker_answered }, Event::Located(Ok(current))) => {
                self.on_catalog_checked(now, *current, cause, worker_answered)
            }
            (
                State::CheckingCatalog { .. } | State::CheckingOwner { .. },
                Event::Located(Err(error)),
            ) => self.on_read_failed(error),
            (State::Waiting, Event::Done) => self.enter(State::AskingWorker, Action::AskWorker),

            (State::WaitingForOwner { cause }, Event::Done) => {
                self.enter(State::CheckingOwner { cause }, Action::ReadSandbox)
            }
            (State::CheckingOwner { cause }, Event::Located(Ok(current))) => {
                self.on_owner_checked(now, *current, cause)
            }

            (State::PlacingAgain { .. }, Event::Located(Ok(replaced))) => self.follow(*replaced),
            (State::PlacingAgain { cause }, Event::Located(Err(error))) => match end_reason(&error)
            {
                Some(reason) => self.give_up(reasons::why_ended(reason)),
                None => {
                    self.on_no_other_worker(cause, format!("and no other can take it: {error}"))
                }
            },
            (State::Confirming, Event::Done) => Action::Answer(Ok(())),

            (State::GivingUp { reason }, Event::Done) if self.is_secret() => {
                let end = Action::EndSandbox(EndReason::NotStarted(reason.clone()));
                self.enter(State::EndingSandbox { reason }, end)
            }
            (State::EndingSandbox { reason }, Event::Ended(Err(error)))
                if error.is_unavailable() =>
            {
                let discard = Discard::new(vec![self.run.sandbox.id.clone()], reason.clone());
                self.enter(State::Answering { reason }, Action::DiscardLater(discard))
            }
            (State::EndingSandbox { reason }, Event::Ended(_)) => self.not_started(reason),

            (State::GivingUp { reason }, Event::Done) => self.mark(Trouble::GivenUp { reason }),
            (State::Marking(trouble), Event::Marked(Ok(false))) => self.on_no_mark(trouble),
            (State::Marking(trouble), Event::Marked(Err(error))) if error.is_unavailable() => {
                self.enter(State::MarkingLater(trouble), Action::MarkLater)
            }
            (State::Marking(trouble), Event::Marked(_))
            | (State::MarkingLater(trouble), Event::Done) => self.leave_run(trouble),

            (State::ReportingBeforeEnd { reason }, Event::Done) => self.take_back(reason),
            (State::ReadingBeforeEnd { reason }, Event::Located(Ok(current)))
                if self.is_same_run(&current) =>
            {
                let end = Action::EndRun(EndReason::NotStarted(reason.clone()));
                self.enter(State::EndingRun { reason }, end)
            }
            // A failed end is not tried again later, since by then a client might have reached the run.
            (State::ReadingBeforeEnd { reason }, Event::Located(_))
            | (State::EndingRun { reason }, Event::Ended(_))
            | (State::Reporting { reason }, Event::Done) => self.read_outcome(reason),
            (State::ReadingOutcome { reason }, Event::Located(Ok(current))) => {
                self.enter(State::Answering { reason }, Action::CacheLocation(current))
            }
            (State::ReadingOutcome { reason }, Event::Located(Err(error))) => {
                match end_reason(&error) {
                    Some(ended) => self.enter(State::Answering { reason }, Action::CacheEnd(ended)),
                    None => self.not_started(reason),
                }
            }
            (State::Answering { reason }, Event::Done) => self.not_started(reason),

            (state, _) => {
                unreachable!("a start was given an event that {state:?} does not wait for")
            }
        }
    }

    fn on_worker_answer<E>(&mut self, answer: WorkerAnswer) -> Action<E> {
        let check = match answer {
            WorkerAnswer::Ready if self.run.sandbox.is_unconfirmed() => {
                return self.enter(State::Confirming, Action::ConfirmRun);
            }
            WorkerAnswer::Ready => return Action::Answer(Ok(())),
            WorkerAnswer::Failed(reason) => return self.on_run_failed(reason),
            WorkerAnswer::Gone => {
                let cause = "it does not have the run".to_owned();
                State::CheckingCatalog { cause, worker_answered: true }
            }
            // A worker that refuses only later may be restarting, with the run under way.
            WorkerAnswer::NoAnswer { cause, refused }
                if (refused && self.unexplained_since.is_none()) || self.is_secret() =>
            {
                return self.on_worker_lost(cause);
            }
            WorkerAnswer::NoAnswer { cause, .. } => {
                State::CheckingCatalog { cause, worker_answered: false }
            }
        };
        self.enter(check, Action::ReadSandbox)
    }

    fn on_catalog_checked<E>(
        &mut self,
        now: Duration,
        current: Located,
        cause: String,
        worker_answered: bool,
    ) -> Action<E> {
        if !self.is_same_run(&current) {
            self.on_superseded(current)
        } else if worker_answered && self.is_secret() {
            let worker = &self.run.sandbox.worker;
            self.on_run_failed(format!("{worker} dropped it; check that worker's log"))
        } else if !worker_answered && current.worker_silent {
            self.on_worker_lost(cause)
        } else if now - *self.unexplained_since.get_or_insert(now) > EXPLAINED_WITHIN {
            self.unreachable(cause)
        } else {
            self.enter(State::Waiting, Action::Wait(ASK_AGAIN_AFTER))
        }
    }

    fn on_read_failed<E: CallError>(&mut self, error: E) -> Action<E> {
        match (&self.role, end_reason(&error)) {
            (Role::Owner { .. }, Some(reason)) => self.give_up(reasons::why_ended(reason)),
            _ if self.is_secret() => self.give_up(error.to_string()),
            _ => Action::Answer(Err(StartError::Control(error))),
        }
    }

    fn on_run_failed<E>(&mut self, reason: String) -> Action<E> {
        match self.role {
            Role::Owner { .. } => self.give_up(reason),
            Role::Joiner { .. } => self.wait_for_owner(reason),
        }
    }

    /// The sandbox has been paused or given a newer run.
    fn on_superseded<E>(&mut self, current: Located) -> Action<E> {
        match self.role {
            Role::Owner { visibility: Visibility::OwnerOnly, .. } => {
                self.give_up(reasons::superseded(&current))
            }
            Role::Owner { .. } => {
                let reason = reasons::superseded(&current);
                let report = Action::ReportFailure(reason.clone());
                self.enter(State::Reporting { reason }, report)
            }
            Role::Joiner { .. } => self.follow(current),
        }
    }

    fn on_worker_lost<E>(&mut self, cause: String) -> Action<E> {
        let Role::Owner { placement, visibility, replacements } = &mut self.role else {
            return self.wait_for_owner(cause);
        };
        // The sandbox's state is on that worker alone, which may come back with it.
        if *visibility == Visibility::AnyClient && !self.run.durable {
            return self.unreachable(cause);
        }
        if *replacements == MAX_REPLACEMENTS {
            let rest = "nor could those before it; check the workers".to_owned();
            return self.on_no_other_worker(cause, rest);
        }
        *replacements += 1;
        let lost = reasons::worker_lost(&self.run, &cause);
        let place = Action::PlaceAgain { placement: *placement, cause: lost };
        self.enter(State::PlacingAgain { cause }, place)
    }

    /// The run's worker is lost for `cause`, and `rest` says why the run is on no other.
    fn on_no_other_worker<E>(&mut self, cause: String, rest: String) -> Action<E> {
        let reason = format!("{}, {rest}", reasons::worker_lost(&self.run, &cause));
        match self.is_secret() {
            true => self.give_up(reason),
            false => self.mark(Trouble::Stranded { cause: format!("{cause}, {rest}"), reason }),
        }
    }

    fn on_no_mark<E>(&mut self, trouble: Trouble) -> Action<E> {
        match trouble {
            Trouble::GivenUp { reason } => self.take_back(reason),
            Trouble::Stranded { reason, .. } => {
                let report = Action::ReportFailure(reason.clone());
                self.enter(State::ReportingBeforeEnd { reason }, report)
            }
            Trouble::OutOfReach { .. } => self.leave_run(trouble),
        }
    }

    fn on_owner_checked<E>(&mut self, now: Duration, current: Located, cause: String) -> Action<E> {
        if !self.is_same_run(&current) {
            return self.follow(current);
        }
        if let Role::Joiner { waiting_for_owner_since } = &mut self.role
            && now - *waiting_for_owner_since.get_or_insert(now) > OWNER_ACTS_WITHIN
        {
            return self.unreachable(cause);
        }
        self.ask_afresh()
    }

    fn follow<E>(&mut self, run: Located) -> Action<E> {
        self.run = run;
        self.begin()
    }

    fn ask_afresh<E>(&mut self) -> Action<E> {
        self.unexplained_since = None;
        self.enter(State::AskingWorker, Action::AskWorker)
    }

    fn wait_for_owner<E>(&mut self, cause: String) -> Action<E> {
        self.enter(State::WaitingForOwner { cause }, Action::Wait(ASK_AGAIN_AFTER))
    }

    fn give_up<E>(&mut self, reason: String) -> Action<E> {
        self.enter(State::GivingUp { reason: reason.clone() }, Action::ReportFailure(reason))
    }

    fn mark<E>(&mut self, trouble: Trouble) -> Action<E> {
        self.enter(State::Marking(trouble), Action::MarkUnconfirmed)
    }

    fn leave_run<E>(&mut self, trouble: Trouble) -> Action<E> {
        match trouble {
            Trouble::GivenUp { reason } => self.read_outcome(reason),
            Trouble::Stranded { cause, .. } | Trouble::OutOfReach { cause } => {
                self.answer_unreachable(cause)
            }
        }
    }

    /// The sandbox is read first, because a run that is pausing has served, and must not be ended.
    fn take_back<E>(&mut self, reason: String) -> Action<E> {
        self.enter(State::ReadingBeforeEnd { reason }, Action::ReadSandbox)
    }

    fn read_outcome<E>(&mut self, reason: String) -> Action<E> {
        self.enter(State::ReadingOutcome { reason }, Action::ReadSandbox)
    }

    fn enter<E>(&mut self, state: State, action: Action<E>) -> Action<E> {
        self.state = state;
        action
    }

    fn not_started<E>(&self, reason: String) -> Action<E> {
        Action::Answer(Err(StartError::NotStarted { id: self.run.sandbox.id.clone(), reason }))
    }

    fn unreachable<E>(&mut self, cause: String) -> Action<E> {
        match self.role {
            Role::Owner { .. } => self.mark(Trouble::OutOfReach { cause }),
            Role::Joiner { .. } => self.answer_unreachable(cause),
        }
    }

    fn answer_unreachable<E>(&self, cause: String) -> Action<E> {
        let catalog::Sandbox { id, worker, .. } = &self.run.sandbox;
        Action::Answer(Err(StartError::Unreachable {
            id: id.clone(),
            worker: worker.clone(),
            cause,
        }))
    }

    /// Whether this request owns a sandbox whose id no client knows.
    fn is_secret(&self) -> bool {
        matches!(self.role, Role::Owner { visibility: Visibility::OwnerOnly, .. })
    }

    fn is_same_run(&self, Located { sandbox, .. }: &Located) -> bool {
        sandbox.epoch == self.run.sandbox.epoch && sandbox.state == catalog::State::Running
    }
}

/// Why the sandbox has ended, if that is why control refused a call.
fn end_reason(error: &impl CallError) -> Option<EndReason> {
    match error.rejection()? {
        Rejection::Ended { reason, .. } => Some(reason.clone()),
        _ => None,
    }
}
