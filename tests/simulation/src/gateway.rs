//! The gateways. They order runs, and own or join each start through the real state machines.
//!
//! A gateway's lock on a sandbox is not modelled, so two requests race here as they would through
//! two gateways. A gateway that crashes forgets its tasks, and is back at once.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use forkyard_catalog::*;
use forkyard_gateway_core::{Action, CallError, Discard, Event, Start, Visibility, WorkerAnswer};
use forkyard_model::*;
use rand::RngExt;

use crate::clients::Request;
use crate::network::{CallId, Message, Reply, Sandboxes};
use crate::world::{Bug, World};

pub const GATEWAYS: usize = 2;

/// A call to control is sent again this often, and fails after `CONTROL_PATIENCE`.
const RESEND_EVERY: Duration = Duration::from_millis(2500);
const CONTROL_PATIENCE: Duration = Duration::from_millis(12_500);
/// A call to a worker fails after this much silence, as a connection does whose pings go unanswered.
const WORKER_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Gateways {
    /// Each task, under the id of the call or timer that it waits for.
    tasks: BTreeMap<CallId, Task>,
    calls: CallId,
    /// Until when a gateway hears nothing from a host or, for `None`, from control.
    pub cuts: BTreeMap<(usize, Option<usize>), Duration>,
}

struct Task {
    gateway: usize,
    job: Job,
    wait: Wait,
}

enum Job {
    /// Control has yet to answer the request that orders the runs.
    Order(Request),
    Follow(Box<Follower>),
    Discard(Discard, Vec<SandboxId>),
    /// Control has yet to mark a run whose owner has answered.
    Mark(Request),
}

struct Follower {
    start: Start,
    began: Duration,
    /// Who could be using the run, if this request owns its start.
    owns: Option<Visibility>,
    /// Turns control's answer to the call that is under way into an event.
    to_event: fn(Result<Sandboxes, ControlError>) -> Event<ControlError>,
    has_left_a_discard: bool,
}

enum Wait {
    Control { request: Box<Request>, since: Duration, sent_at: Duration },
    Worker { host: usize, heard_at: Duration, is_connected: bool },
    Timer(Duration),
}

enum Outcome {
    Control(Result<Sandboxes, ControlError>),
    Other(Event<ControlError>),
}

#[derive(Debug)]
enum ControlError {
    Unavailable,
    Rejected(Rejection),
}

impl fmt::Display for ControlError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{self:?}")
    }
}

impl CallError for ControlError {
    fn rejection(&self) -> Option<&Rejection> {
        if let Self::Rejected(rejection) = self { Some(rejection) } else { None }
    }

    fn is_unavailable(&self) -> bool {
        matches!(self, Self::Unavailable)
    }
}

fn located(answer: Result<Sandboxes, ControlError>) -> Event<ControlError> {
    let first = |mut found: Sandboxes| found.remove(0).map_err(ControlError::Rejected);
    Event::Located(answer.and_then(first).map(Box::new))
}

impl Gateways {
    pub fn is_idle(&self) -> bool {
        self.tasks.is_empty()
    }

    /// Returns how many starts lost their owner.
    pub fn crash(&mut self, gateway: usize) -> usize {
        let lost = self.tasks.extract_if(.., |_, task| task.gateway == gateway);
        lost.filter(|(_, task)| matches!(&task.job, Job::Follow(it) if it.owns.is_some())).count()
    }
}

impl World {
    /// Gives a client's request to a gateway. Only a request that orders a run is followed up.
    pub fn submit(&mut self, request: Request) {
        let Some(visibility) = request.visibility() else {
            return self.network.send(self.now, Message::Request(None, request));
        };
        let gateway = self.rng.random_range(0..GATEWAYS);
        self.call_control(gateway, Job::Order(request.clone()), request.clone());
        if visibility == Visibility::AnyClient && self.rng.random_bool(0.5) {
            let connect = Request::Resume(request.sandboxes().remove(0), self.rng.random());
            self.call_control((gateway + 1) % GATEWAYS, Job::Order(connect.clone()), connect);
        }
    }

    /// Fires the gateways' timers, and repeats their unanswered calls.
    pub fn tick_gateways(&mut self) {
        let now = self.now;
        for call in self.gateways.tasks.keys().copied().collect::<Vec<_>>() {
            let task = self.gateways.tasks.get_mut(&call).unwrap();
            if let Job::Follow(follower) = &task.job {
                self.referee.saw_waiting(follower.start.run(), now - follower.began);
                if follower.start.deadline().is_some_and(|deadline| now >= deadline) {
                    self.finish_wait(call, Outcome::Other(Event::DeadlinePassed));
                    continue;
                }
            }
            match &mut task.wait {
                Wait::Control { since, .. } if now >= *since + CONTROL_PATIENCE => {
                    self.finish_wait(call, Outcome::Control(Err(ControlError::Unavailable)));
                }
                Wait::Control { request, sent_at, .. } if now >= *sent_at + RESEND_EVERY => {
                    *sent_at = now;
                    self.network.send(now, Message::Request(Some(call), Request::clone(request)));
                }
                Wait::Worker { heard_at, .. } if now >= *heard_at + WORKER_PATIENCE => {
                    let refused = self.bug == Some(Bug::TimeoutTakenForLoss);
                    let answer = WorkerAnswer::NoAnswer { cause: "no answer".into(), refused };
                    self.finish_wait(call, Outcome::Other(Event::Worker(answer)));
                }
                Wait::Worker { .. } => self.ask_worker(call),
                Wait::Timer(at) if now >= *at => {
                    self.finish_wait(call, Outcome::Other(Event::Done))
                }
                Wait::Control { .. } | Wait::Timer(_) => {}
            }
        }
    }

    pub fn hear_reply(&mut self, call: CallId, reply: Reply) {
        let Some(task) = self.gateways.tasks.get_mut(&call) else { return };
        let peer = if let Wait::Worker { host, .. } = task.wait { Some(host) } else { None };
        if self.gateways.cuts.get(&(task.gateway, peer)).is_some_and(|until| self.now < *until) {
            return;
        }
        let outcome = match (reply, &mut task.wait) {
            (Reply::Control(answer), _) => Outcome::Control(answer.map_err(ControlError::Rejected)),
            (Reply::StillStarting, Wait::Worker { heard_at, is_connected, .. }) => {
                *heard_at = self.now;
                *is_connected = true;
                return;
            }
            // A connection that was open breaks. Only a new one is refused.
            (Reply::NotListening, Wait::Worker { is_connected, .. }) => {
                let refused = !*is_connected;
                Outcome::Other(Event::Worker(WorkerAnswer::NoAnswer {
                    cause: "down".into(),
                    refused,
                }))
            }
            (Reply::Worker(answer), _) => Outcome::Other(Event::Worker(answer)),
            (reply, _) => unreachable!("{reply:?} is not from control"),
        };
        self.finish_wait(call, outcome);
    }

    fn wait(&mut self, gateway: usize, job: Job, wait: Wait) -> CallId {
        self.gateways.calls += 1;
        self.gateways.tasks.insert(self.gateways.calls, Task { gateway, job, wait });
        self.gateways.calls
    }

    fn call_control(&mut self, gateway: usize, job: Job, request: Request) {
        let wait =
            Wait::Control { request: request.clone().into(), since: self.now, sent_at: self.now };
        let call = self.wait(gateway, job, wait);
        self.network.send(self.now, Message::Request(Some(call), request));
    }

    /// A real call stays open until the run is ready. Here the question is repeated instead.
    fn ask_worker(&mut self, call: CallId) {
        if let Task { job: Job::Follow(follower), wait: Wait::Worker { host, .. }, .. } =
            &self.gateways.tasks[&call]
        {
            let Located { sandbox, revision, .. } = follower.start.run();
            let run = (sandbox.id.clone(), sandbox.epoch);
            self.network
                .send(self.now, Message::AwaitRun { call, host: *host, run, revision: *revision });
        }
    }

    fn finish_wait(&mut self, call: CallId, outcome: Outcome) {
        let Task { gateway, job, .. } = self.gateways.tasks.remove(&call).unwrap();
        match (job, outcome) {
            (Job::Order(request), Outcome::Control(answer)) => {
                self.on_ordered(gateway, &request, answer)
            }
            (Job::Discard(mut discard, ids), Outcome::Control(answer)) => {
                discard.handle(answer.map(drop));
                self.continue_discard(gateway, discard, ids);
            }
            (Job::Mark(mark), Outcome::Control(Err(ControlError::Unavailable))) => {
                self.call_control(gateway, Job::Mark(mark.clone()), mark)
            }
            (Job::Mark(_), Outcome::Control(_)) => {}
            (Job::Follow(mut follower), outcome) => {
                let event = match outcome {
                    Outcome::Other(event) => event,
                    Outcome::Control(answer) => (follower.to_event)(answer),
                };
                let action = follower.start.handle(self.now, event);
                self.perform(gateway, follower, action);
            }
            (_, Outcome::Other(event)) => unreachable!("only a start waits for {event:?}"),
        }
    }

    fn on_ordered(
        &mut self,
        gateway: usize,
        request: &Request,
        answer: Result<Sandboxes, ControlError>,
    ) {
        let runs = match answer {
            Ok(runs) => runs,
            Err(ControlError::Unavailable)
                if request.visibility() == Some(Visibility::OwnerOnly) =>
            {
                let discard = Discard::new(request.sandboxes(), "no answer".into());
                return self.discard_later(gateway, discard, request.sandboxes());
            }
            Err(_) => return,
        };
        for run in runs.into_iter().flatten() {
            let owns = match request {
                Request::Resume(_, number) if run.sandbox.last_request != *number => None,
                _ => request.visibility(),
            };
            let mut start = match owns {
                Some(visibility) => Start::own(self.now, run, request.placement(), visibility),
                None => Start::join(self.now, run),
            };
            let action = start.begin();
            let follower = Follower {
                start,
                began: self.now,
                owns,
                to_event: located,
                has_left_a_discard: false,
            };
            self.perform(gateway, follower.into(), action);
        }
    }

    fn perform(
        &mut self,
        gateway: usize,
        mut follower: Box<Follower>,
        action: Action<ControlError>,
    ) {
        let Sandbox { id, epoch, worker, .. } = &follower.start.run().sandbox;
        let run = (id.clone(), *epoch);
        if !matches!(action, Action::CacheLocation(_)) {
            self.trace(format_args!("gateway {gateway}, {run:?}, {:?}: {action:?}", follower.owns));
        }
        follower.to_event = match action {
            Action::EndSandbox(_) => |answer| Event::Ended(answer.map(drop)),
            Action::MarkUnconfirmed => |answer| Event::Marked(answer.map(|_| true)),
            Action::ConfirmRun => |_| Event::Done,
            _ => located,
        };
        let request = match action {
            Action::AskWorker => {
                let host = self.hosts.iter().position(|it| it.offer.name == *worker).unwrap();
                let wait = Wait::Worker { host, heard_at: self.now, is_connected: false };
                let call = self.wait(gateway, Job::Follow(follower), wait);
                return self.ask_worker(call);
            }
            Action::Wait(delay) => {
                self.wait(gateway, Job::Follow(follower), Wait::Timer(self.now + delay));
                return;
            }
            Action::ReadSandbox => Request::Get(run.0),
            Action::PlaceAgain { placement, .. } => {
                self.referee.saw_replace(&run, follower.owns);
                Request::Replace(run.0, run.1, placement)
            }
            Action::EndSandbox(reason) => {
                assert_eq!(follower.owns, Some(Visibility::OwnerOnly), "{run:?} may have served");
                self.referee.count("secret start ended", 1);
                self.end_request(run.0, reason)
            }
            Action::MarkUnconfirmed => {
                assert!(follower.owns.is_some(), "{run:?} is marked by a request that only joined");
                self.referee.count("start unconfirmed", 1);
                Request::Plain(Command::MarkUnconfirmed { id: run.0, epoch: run.1 }.into())
            }
            Action::MarkLater => {
                let mark =
                    Request::Plain(Command::MarkUnconfirmed { id: run.0, epoch: run.1 }.into());
                self.call_control(gateway, Job::Mark(mark.clone()), mark);
                return self.proceed(gateway, follower);
            }
            Action::ConfirmRun => {
                Request::Plain(Command::ConfirmRun { id: run.0, epoch: run.1 }.into())
            }
            Action::EndRun(_) => unreachable!("{run:?} is taken back, though it could be marked"),
            Action::DiscardLater(discard) => {
                follower.has_left_a_discard = true;
                self.discard_later(gateway, discard, vec![run.0]);
                return self.proceed(gateway, follower);
            }
            Action::ReportFailure(_) | Action::CacheLocation(_) | Action::CacheEnd(_) => {
                return self.proceed(gateway, follower);
            }
            Action::Answer(answer) => {
                self.referee.saw_answer(follower.start.run(), follower.owns, &answer);
                let is_secret = follower.owns == Some(Visibility::OwnerOnly);
                if answer.is_err() && is_secret && !follower.has_left_a_discard {
                    self.referee.saw_clean_up(&[run.0], &self.control.catalog);
                }
                return;
            }
        };
        self.call_control(gateway, Job::Follow(follower), request);
    }

    /// Goes on after an action that takes no time.
    fn proceed(&mut self, gateway: usize, mut follower: Box<Follower>) {
        let action = follower.start.handle(self.now, Event::Done);
        self.perform(gateway, follower, action);
    }

    fn discard_later(&mut self, gateway: usize, discard: Discard, ids: Vec<SandboxId>) {
        self.referee.count("discard", 1);
        match self.bug {
            Some(Bug::NoLaterDiscard) => self.referee.saw_clean_up(&ids, &self.control.catalog),
            _ => self.continue_discard(gateway, discard, ids),
        }
    }

    fn continue_discard(&mut self, gateway: usize, discard: Discard, ids: Vec<SandboxId>) {
        match discard.next_end() {
            Some((id, reason)) => {
                let request = self.end_request(id, reason);
                self.call_control(gateway, Job::Discard(discard, ids), request);
            }
            None => self.referee.saw_clean_up(&ids, &self.control.catalog),
        }
    }

    fn end_request(&self, id: SandboxId, reason: EndReason) -> Request {
        Request::Plain(Command::End { id, epoch: None, reason, now: self.wall() }.into())
    }
}
