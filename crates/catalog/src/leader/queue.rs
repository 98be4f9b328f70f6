//! The requests that wait for room, and the order in which they get it.
//!
//! The leader alone owns the queue, in its memory. Nothing is committed from here: a request is
//! *called* when there is room for it, and its gateway then makes the request again. So a request
//! that leaves the queue leaves no sandbox, and after an election it only has to join again.
//!
//! ```text
//! join ──► waiting ── call_next ──► called ── plan, end_turn ──► served
//!             └─ leave                 └─ expire_turns
//! ```
//!
//! Teams take turns by memory, as flows do in start-time fair queueing, and a team's own requests go
//! by age. A request that does not fit is passed by those that do. Once they have taken as much
//! memory as it wants, the request *blocks* them for a while, so that room can gather for it.
//!
//! Sandboxes in transit come before every request, because their users take them to be running.
//!
//! Times are on the clock of the leases.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use forkyard_model::{Resources, SandboxId, SnapshotId, TeamName};

use crate::leader::demand::Demand;
use crate::leader::planner::Plan;
use crate::leader::promises::{ProposedRuns, Runs};
use crate::{
    Catalog, Command, Planner, Promises, Purpose, Rejection, RoomRequest, Worker, share_of,
};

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
    proposed: ProposedRuns,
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
        let mut promises = Promises::for_proposed_and_moving(planner, &self.proposed);
        // A burst of like requests costs one search of the workers.
        let mut without_room: Vec<Demand> = Vec::new();
        let (_, ticket) = order.into_iter().find(|(rank, ticket)| {
            let Some(demand) = Demand::of(&self.waiters[ticket].request, planner) else {
                return true;
            };
            if without_room.iter().any(|other| other.is_like(&demand)) {
                return false;
            }
            promises.ahead = self.blocker_of(*rank, now).into_iter().collect();
            let may_go = demand.has_room(promises.bind(planner));
            without_room.push(demand);
            may_go
        })?;
        self.waiters.get_mut(&ticket)?.called_at = Some(now);
        Some(ticket)
    }

    /// Makes the `plan` for `request` in the room that nobody has a better right to. Its runs count
    /// against later plans until [`Self::forget_plan`].
    pub fn plan(
        &mut self,
        planner: Planner,
        request: &RoomRequest,
        plan: impl Fn(Planner) -> Plan,
    ) -> Plan {
        self.forget_plan(&request.sandbox);
        let mut promises = Promises::for_proposed_and_moving(planner, &self.proposed);
        let mut command = plan(promises.bind(planner))?;
        let mut runs = promises.placed.take();
        promises.ahead = self.ahead_of(planner, request, &runs);
        if rows(planner.catalog, &runs).into_iter().any(|worker| promises.blocks(worker)) {
            let kept = "the room that is free is kept for requests that have waited longer; try \
                        later, kill or pause some sandboxes, or add a worker";
            command =
                plan(promises.bind(planner)).map_err(|_| Rejection::NoCapacity(kept.into()))?;
            runs = promises.placed.take();
        }
        if !runs.is_empty() {
            self.proposed.insert(request.sandbox.clone(), runs);
        }
        Ok(command)
    }

    /// Does what [`Planner::next_move`] does, beside the runs that have been proposed. A landing
    /// counts against later plans until [`Self::forget_plan`].
    pub fn plan_move(&mut self, planner: Planner, id: &SandboxId, snapshot: SnapshotId) -> Plan {
        let promises = Promises::for_proposed(planner, &self.proposed);
        let command = promises.bind(planner).next_move(id, snapshot)?;
        if let Some(Command::Land { .. }) = command {
            self.proposed.insert(id.clone(), promises.placed.take());
        }
        Ok(command)
    }

    /// Call this once the plan for `sandbox` has been answered or dropped.
    pub fn forget_plan(&mut self, sandbox: &SandboxId) {
        self.proposed.remove(sandbox);
    }

    /// Counts the plan for `request`, which has been committed, against its team's turns.
    pub fn charge(&mut self, catalog: &Catalog, request: &RoomRequest, now: Duration) {
        let Some(runs) = self.proposed.remove(&request.sandbox) else { return };
        let Some((team, rank)) = self.standing(catalog, request, now) else { return };
        let memory_mib = total(&runs).memory_mib;
        let called = self.called(&request.sandbox);
        self.pass(rank, memory_mib, &rows(catalog, &runs), now);
        self.position_mib = self.position_mib.max(rank.0);
        let account = self.teams.entry(team.clone()).or_default();
        account.position_mib = rank.0.saturating_add(memory_mib);
        if self.block.take_if(|(blocker, _)| Some(*blocker) == called).is_some() {
            account.may_block_from = now;
        }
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

    fn blocker_of(&self, rank: Rank, now: Duration) -> Option<&Demand> {
        self.blocker(now).filter(|it| self.rank(it) < rank).map(|it| &it.demand)
    }

    /// The waiting requests that have a better right to room than `request` has for `runs`.
    fn ahead_of(&self, planner: Planner, request: &RoomRequest, runs: &Runs) -> Vec<&Demand> {
        let now = planner.term_age;
        let Some((_, rank)) = self.standing(planner.catalog, request, now) else {
            return Vec::new();
        };
        let is_new = self.called(&request.sandbox).is_none();
        let total = total(runs);
        // A waiting request that is no larger than this one fits in the same room.
        let goes_first =
            |it: &&Waiter| is_new && (it.called_at.is_some() || it.demand.total.fits_in(total));
        let first = self.waiters.values().filter(goes_first).map(|it| &it.demand);
        first.chain(self.blocker_of(rank, now)).collect()
    }

    /// The team and the rank of a request that is being made. Neither matters while nobody waits.
    fn standing<'a>(
        &self,
        catalog: &'a Catalog,
        request: &'a RoomRequest,
        now: Duration,
    ) -> Option<(&'a TeamName, Rank)> {
        let team = match &request.purpose {
            _ if self.is_empty() => return None,
            Purpose::Create { team, .. } | Purpose::Fork { team, .. } => team,
            Purpose::Resume { .. } => &catalog.sandbox(&request.sandbox).ok()?.team,
        };
        let rank = match self.called(&request.sandbox) {
            Some(ticket) => self.rank(&self.waiters[&ticket]),
            None => (self.position_of(team).max(self.position_mib), now),
        };
        Some((team, rank))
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

fn total(runs: &Runs) -> Resources {
    runs.iter().map(|(_, shape)| *shape).fold(Resources::default(), Resources::plus)
}

/// The rows of the runs' workers, each once.
fn rows<'a>(catalog: &'a Catalog, runs: &Runs) -> Vec<&'a Worker> {
    let names: BTreeSet<_> = runs.iter().map(|(worker, _)| worker).collect();
    names.into_iter().filter_map(|name| catalog.worker(name)).collect()
}
