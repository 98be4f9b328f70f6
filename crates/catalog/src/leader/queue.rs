//! The requests that wait for room, and the order in which they get it.
//!
//! The leader alone owns the queue, in its memory. Nothing is committed from here: a request is
//! *called* when there is room for it, and its gateway then makes the request again. So a request
//! that leaves the queue leaves no sandbox, and after an election it only has to join again.
//!
//! ```text
//! join ──► waiting ── call_next ──► called ── admit, end_turn ──► served
//!             └─ leave                 └─ expire_turns
//! ```
//!
//! Teams take turns by memory, as flows do in start-time fair queueing, and a team's own requests go
//! by age. A request that does not fit is passed by those that do. Once they have taken as much
//! memory as it wants, the request *blocks* them for a while, so that room can gather for it.
//!
//! Times are on the clock of the leases.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use forkyard_model::{Resources, SandboxId, TeamName, WorkerName};

use crate::leader::demand::{Demand, placed_on};
use crate::{Command, Planner, Rejection, RoomRequest, Worker, share_of};

/// The most requests that wait at once. A team may have half of the places that the others leave.
const MAX_QUEUED: u64 = 2048;

/// How long the next call waits for the last request that was called. A gateway that has stalled
/// delays the queue by no more than this for each of its requests.
const CALL_NEXT_AFTER: Duration = Duration::from_millis(250);
/// How long a request that was called may take to come.
const TURN: Duration = Duration::from_millis(2500);

/// Names a request for as long as it is in the queue.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(u64);

/// Why a request does not wait.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NotQueued {
    NeedsNoRoom,
    NeverFits,
    QueueFull,
}

#[derive(Default)]
pub struct Queue {
    waiters: BTreeMap<Ticket, Waiter>,
    tickets: u64,
    teams: BTreeMap<TeamName, Account>,
    /// The highest position at which a request has been served. A team that was idle starts here, so
    /// idleness earns no credit.
    position_mib: u64,
    /// The one request that blocks others, and until when.
    block: Option<(Ticket, Duration)>,
}

struct Waiter {
    request: RoomRequest,
    demand: Demand,
    since: Duration,
    patience: Duration,
    /// The queue's position when the request joined.
    joined_at_mib: u64,
    /// The memory that later requests have taken on the workers that this one could use.
    passed_mib: u64,
    called_at: Option<Duration>,
}

#[derive(Default)]
struct Account {
    /// The position of the team's next request. It rises by the memory that the team is given.
    position_mib: u64,
    /// A team whose block came to nothing may not block again before this time.
    may_block_from: Duration,
}

/// The lowest rank goes first. A rank is a position, and then the time that the request was made.
type Rank = (u64, Duration);

impl Queue {
    pub fn len(&self) -> usize {
        self.waiters.len()
    }

    pub fn is_empty(&self) -> bool {
        self.waiters.is_empty()
    }

    /// The memory and vCPUs that all the waiting requests want.
    pub fn wanted(&self) -> Resources {
        let totals = || self.waiters.values().map(|waiter| waiter.demand.total);
        Resources {
            vcpus: totals().map(|total| total.vcpus).fold(0, u64::saturating_add),
            memory_mib: totals().map(|total| total.memory_mib).fold(0, u64::saturating_add),
        }
    }

    /// Adds a request that was made `waited` ago, and that gives up `patience` after it was made.
    pub fn join(
        &mut self,
        planner: Planner,
        request: RoomRequest,
        waited: Duration,
        patience: Duration,
    ) -> Result<Ticket, NotQueued> {
        let demand = Demand::of(&request, planner).ok_or(NotQueued::NeedsNoRoom)?;
        if !demand.could_fit(planner) {
            return Err(NotQueued::NeverFits);
        }
        let own = self.waiters.values().filter(|it| it.demand.team == demand.team).count() as u64;
        if own >= share_of(MAX_QUEUED, self.len() as u64 - own) {
            return Err(NotQueued::QueueFull);
        }
        self.tickets += 1;
        let ticket = Ticket(self.tickets);
        let waiter = Waiter {
            request,
            demand,
            since: planner.term_age.saturating_sub(waited),
            patience,
            joined_at_mib: self.position_mib,
            passed_mib: 0,
            called_at: None,
        };
        self.waiters.insert(ticket, waiter);
        Ok(ticket)
    }

    /// Removes a request, and returns when it was made.
    pub fn leave(&mut self, ticket: Ticket) -> Option<Duration> {
        self.waiters.remove(&ticket).map(|waiter| waiter.since)
    }

    /// Calls the first request that has room, or that no longer needs any. One request is called at
    /// a time, because the room that it will take still looks free.
    pub fn call_next(&mut self, planner: Planner) -> Option<Ticket> {
        let now = planner.term_age;
        if self.waiters.values().filter_map(|it| it.called_at).any(|at| now < at + CALL_NEXT_AFTER)
        {
            return None;
        }
        let waiting = self.waiters.iter().filter(|(_, waiter)| waiter.called_at.is_none());
        let order: BTreeSet<_> = waiting.map(|(ticket, it)| (self.rank(it), *ticket)).collect();
        // A burst of like requests costs one search of the workers.
        let mut without_room: Vec<Demand> = Vec::new();
        let (_, ticket) = order.into_iter().find(|(rank, ticket)| {
            let Some(demand) = Demand::of(&self.waiters[ticket].request, planner) else {
                return true;
            };
            if without_room.iter().any(|other| other.is_like(&demand)) {
                return false;
            }
            let room = demand.find_room(planner);
            let may_go = room.is_some_and(|it| !self.is_blocked(*rank, &rows(planner, &it), now));
            without_room.push(demand);
            may_go
        })?;
        self.waiters.get_mut(&ticket)?.called_at = Some(now);
        Some(ticket)
    }

    /// Decides whether `command`, the plan for `request`, may take its room now. It may if the
    /// request was called, or if no waiting request has a better right to that room.
    pub fn admit(
        &mut self,
        planner: Planner,
        request: &RoomRequest,
        command: &Command,
    ) -> Result<(), Rejection> {
        if self.is_empty() {
            return Ok(());
        }
        let Some(demand) = Demand::of(request, planner) else { return Ok(()) };
        let now = planner.term_age;
        let workers = rows(planner, placed_on(command));
        let called = self.called(&request.sandbox);
        let rank = match called {
            Some(ticket) => self.rank(&self.waiters[&ticket]),
            None => (self.position_of(&demand.team).max(self.position_mib), now),
        };
        // A waiting request that is no larger than this one fits in the same room.
        let goes_first = |waiter: &Waiter| {
            (waiter.called_at.is_some() || waiter.demand.total.fits_in(demand.total))
                && waiter.demand.competes_for(&workers)
        };
        if called.is_none()
            && (self.waiters.values().any(goes_first) || self.is_blocked(rank, &workers, now))
        {
            return Err(Rejection::NoCapacity(
                "the room that is free is kept for requests that have waited longer; try later, \
                 kill or pause some sandboxes, or add a worker"
                    .into(),
            ));
        }
        self.pass(rank, demand.total.memory_mib, &workers, now);
        self.position_mib = self.position_mib.max(rank.0);
        let account = self.teams.entry(demand.team).or_default();
        account.position_mib = rank.0.saturating_add(demand.total.memory_mib);
        if self.block.take_if(|(blocker, _)| Some(*blocker) == called).is_some() {
            account.may_block_from = now;
        }
        Ok(())
    }

    /// Removes the request that was called for `sandbox`, if any was, and returns when it was made.
    pub fn end_turn(&mut self, sandbox: &SandboxId) -> Option<Duration> {
        self.leave(self.called(sandbox)?)
    }

    /// Removes the requests that were called and never came, and returns when each was made. This
    /// also forgets the teams whose past no longer matters.
    pub fn expire_turns(&mut self, now: Duration) -> Vec<Duration> {
        let is_late = |waiter: &Waiter| waiter.called_at.is_some_and(|at| now >= at + TURN);
        let late = self.waiters.extract_if(.., |_, waiter| is_late(waiter));
        let late = late.map(|(_, waiter)| waiter.since).collect();
        if self.is_empty() {
            self.teams.retain(|_, account| now < account.may_block_from);
        }
        late
    }

    /// Records that a request of this rank takes memory on `workers`, ahead of any that rank lower.
    /// The first of those that has been passed by its own size begins to block.
    fn pass(&mut self, rank: Rank, memory_mib: u64, workers: &[&Worker], now: Duration) {
        let passed = self.waiters.iter().filter(|(_, it)| it.called_at.is_none());
        let passed = passed.filter(|(_, it)| it.demand.competes_for(workers));
        let passed = passed.map(|(ticket, waiter)| (self.rank(waiter), *ticket));
        let passed: BTreeSet<_> = passed.filter(|(theirs, _)| *theirs < rank).collect();
        for (_, ticket) in passed {
            let is_any_blocking = self.blocker(now).is_some();
            let Some(waiter) = self.waiters.get_mut(&ticket) else { continue };
            waiter.passed_mib = waiter.passed_mib.saturating_add(memory_mib);
            let account = self.teams.entry(waiter.demand.team.clone()).or_default();
            if !is_any_blocking
                && waiter.passed_mib >= waiter.demand.total.memory_mib
                && now >= account.may_block_from
            {
                // Those who are blocked keep half of their own patience.
                let until = now + waiter.patience / 2;
                self.block = Some((ticket, until));
                account.may_block_from = until + waiter.patience;
            }
        }
    }

    fn blocker(&self, now: Duration) -> Option<&Waiter> {
        let (ticket, _) = self.block.filter(|(_, until)| now < *until)?;
        self.waiters.get(&ticket)
    }

    fn is_blocked(&self, rank: Rank, workers: &[&Worker], now: Duration) -> bool {
        self.blocker(now).is_some_and(|it| self.rank(it) < rank && it.demand.competes_for(workers))
    }

    fn called(&self, sandbox: &SandboxId) -> Option<Ticket> {
        let mut called = self.waiters.iter().filter(|(_, waiter)| waiter.called_at.is_some());
        called.find(|(_, waiter)| waiter.request.sandbox == *sandbox).map(|(ticket, _)| *ticket)
    }

    fn rank(&self, waiter: &Waiter) -> Rank {
        (self.position_of(&waiter.demand.team).max(waiter.joined_at_mib), waiter.since)
    }

    fn position_of(&self, team: &TeamName) -> u64 {
        self.teams.get(team).map_or(0, |account| account.position_mib)
    }
}

/// The rows of the named workers, each once.
fn rows<'a, 'n>(
    planner: Planner<'a>,
    names: impl IntoIterator<Item = &'n WorkerName>,
) -> Vec<&'a Worker> {
    let names: BTreeSet<_> = names.into_iter().collect();
    names.into_iter().filter_map(|name| planner.catalog.worker(name)).collect()
}
