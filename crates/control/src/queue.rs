//! Drives the leader's [`Queue`] of the requests that wait for room.
//!
//! Each waiting request is an open call, and leaves the queue when that call is dropped. The queue
//! ends with the leadership, and the gateways then take their requests to the next leader. Its lock
//! is taken after those of the catalog and the leases.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use forkyard_catalog::{Command, NotQueued, Planner, Queue, Rejection, RoomRequest, Ticket};
use forkyard_model::{SandboxId, SnapshotId};
use forkyard_rpc::control::{Answer, AwaitTurn, MAX_PATIENCE, Refusal, Turn};
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, sleep, timeout};

use crate::context::RequestContext;
use crate::node::{Leadership, Node};
use crate::stats::{self, QueueExit};

/// Room comes with commits, with renewals and with time, so the leader looks for it on a timer.
const LOOK_EVERY: Duration = Duration::from_millis(25);
/// A look locks the catalog, so the leader rests this many times as long as a fruitless one took.
const REST_FACTOR: u32 = 10;

#[derive(Default)]
pub struct SharedQueue {
    state: Mutex<State>,
    /// Signals that a request has joined, or that a turn has ended.
    changed: Notify,
}

#[derive(Default)]
struct State {
    queue: Queue,
    /// Wakes the call of each request that has yet to be called.
    calls: BTreeMap<Ticket, oneshot::Sender<()>>,
}

/// A request's place in the queue. Dropping it gives the place up, unless there is no `exit`.
struct Place<'a> {
    leadership: &'a Leadership,
    ticket: Ticket,
    exit: Option<QueueExit>,
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let mut state = self.leadership.queue.state.lock();
        state.calls.remove(&self.ticket);
        if let Some(exit) = self.exit
            && let Some(since) = state.queue.leave(self.ticket)
        {
            stats::left_queue(exit, Some(self.leadership.age().saturating_sub(since)));
        }
    }
}

/// Takes a plan's runs out of the count of proposed runs, even if its request is dropped.
pub struct Proposing<'a>(&'a Mutex<State>, &'a SandboxId);

impl Drop for Proposing<'_> {
    fn drop(&mut self) {
        self.0.lock().queue.forget_plan(self.1);
    }
}

impl SharedQueue {
    /// The next command in a sandbox's move, if it has one now.
    pub fn plan_move<'a>(
        &'a self,
        planner: Planner,
        id: &'a SandboxId,
    ) -> Option<(Command, Proposing<'a>)> {
        let command = self.state.lock().queue.plan_move(planner, id, SnapshotId(rand::random()));
        Some((command.ok()??, Proposing(&self.state, id)))
    }
}

impl Node {
    pub(crate) async fn await_turn(
        &self,
        _: &RequestContext,
        AwaitTurn { request, waited, patience }: AwaitTurn,
    ) -> Answer<Turn> {
        let mut leaderships = self.leadership.subscribe();
        let leadership = self.leading()?;
        let patience = patience.min(MAX_PATIENCE);
        let (call, called) = oneshot::channel();
        let joined = leadership.plan(&self.replica.catalog(), |planner| {
            let mut state = leadership.queue.state.lock();
            let joined = state.queue.join(planner, request, waited, patience);
            joined.inspect(|ticket| drop(state.calls.insert(*ticket, call)))
        });
        let refuse = |exit| {
            stats::left_queue(exit, None);
            Ok(Turn::Never)
        };
        let ticket = match joined {
            Ok(ticket) => ticket,
            Err(NotQueued::NeedsNoRoom) => return Ok(Turn::Now),
            Err(NotQueued::NeverFits) => return refuse(QueueExit::NeverFits),
            Err(NotQueued::QueueFull) => return refuse(QueueExit::QueueFull),
        };
        let mut place = Place { leadership: &leadership, ticket, exit: Some(QueueExit::HungUp) };
        leadership.queue.changed.notify_one();
        let (exit, turn) = tokio::select! {
            biased;
            _ = called => (None, Turn::Now),
            // The gateway's next attempt finds the next leader.
            _ = leaderships.changed() => (None, Turn::Now),
            () = sleep(patience.saturating_sub(waited)) => (Some(QueueExit::TimedOut), Turn::Never),
        };
        place.exit = exit;
        drop(place);
        Ok(turn)
    }

    /// Does what [`Node::decide`] does, but takes no room that a waiting request should have first.
    pub(crate) async fn decide_in_turn(
        &self,
        context: &RequestContext,
        request: &RoomRequest,
        plan: impl Fn(Planner) -> Result<Option<Command>, Rejection>,
    ) -> Answer<()> {
        let leadership = self.leading()?;
        let SharedQueue { state, changed } = &leadership.queue;
        let _proposing = Proposing(state, &request.sandbox);
        let outcome = self.decide(context, |it| state.lock().queue.plan(it, request, &plan)).await;
        if outcome.is_ok() {
            let catalog = self.replica.catalog();
            state.lock().queue.charge(&catalog, request, leadership.age());
        }
        if let Some(since) = state.lock().queue.end_turn(&request.sandbox) {
            changed.notify_one();
            // A request that has lost its room after all joins again, and is counted when it leaves.
            if !matches!(&outcome, Err(Refusal::Rejected(why)) if why.is_for_lack_of_room()) {
                stats::left_queue(QueueExit::Served, Some(leadership.age().saturating_sub(since)));
            }
        }
        outcome
    }
}

/// Calls each waiting request when its turn comes.
pub async fn call_waiting_requests(node: &Node, leadership: &Leadership) -> Infallible {
    let SharedQueue { state, changed } = &leadership.queue;
    loop {
        let began = Instant::now();
        let (is_empty, has_called) = leadership.plan(&node.replica.catalog(), |planner| {
            let State { queue, calls } = &mut *state.lock();
            let now = planner.term_age;
            for since in queue.expire_turns(now) {
                stats::left_queue(QueueExit::HungUp, Some(now.saturating_sub(since)));
            }
            let call = queue.call_next(planner).and_then(|ticket| calls.remove(&ticket));
            stats::set_queue(queue.len(), queue.wanted());
            (queue.is_empty(), call.is_some_and(|call| call.send(()).is_ok()))
        });
        if is_empty {
            changed.notified().await;
            continue;
        }
        if !has_called {
            sleep(began.elapsed() * REST_FACTOR).await;
        }
        _ = timeout(LOOK_EVERY, changed.notified()).await;
    }
}
