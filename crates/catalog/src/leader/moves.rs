//! Plans what the leader does to move sandboxes: off a worker that is draining or stays short of
//! memory, and out of transit.
//!
//! A move saves a sandbox while it runs, so that its pause has only to upload what changed since.
//! The whole sandbox is in the store before it leaves its worker, so no failure on the way can lose
//! it.

use std::slice;
use std::time::Duration;

use forkyard_model::{Placement, SandboxId, SnapshotId, UnixMillis, WorkerName};

use crate::leader::placement::{Candidate, Search};
use crate::{Cause, Command, Planner, Rejection, Sandbox, Snapshot, State, Worker};

/// The key of a builder's metadata that names its build.
pub const BUILDER_KEY: &str = "forkyard.build";

/// How many sandboxes move off one worker at once. They share the worker's link to the store, and
/// each pause lasts as long as its upload.
const MOVES_AT_ONCE: usize = 4;
/// How long a drain leaves a sandbox alone after a save or a pause of it has failed.
const RETRY_AFTER: Duration = Duration::from_secs(10);
/// How many of a worker's sandboxes one round looks at for one that has somewhere to go.
const MAX_MOVE_CANDIDATES: usize = 256;

/// How many sandboxes leave for each list that a worker which is short of memory sends.
const MOVES_PER_LIST: usize = 2;
/// A sandbox that has moved is not moved again for lack of memory until this long has passed.
const STAYS_FOR: Duration = Duration::from_secs(600);
/// A guest that has moved takes its memory back page by page, so for this long it counts at its
/// full size against further moves to the same worker.
const REFILLS_FOR: Duration = Duration::from_secs(60);

/// Why and how a running sandbox is to leave its worker.
struct Departure {
    since: UnixMillis,
    /// How many of the worker's sandboxes may be on their way at once.
    at_once: usize,
    /// The free memory that another worker must have, if the move is for lack of memory.
    needs_bytes: Option<u64>,
}

impl<'a> Planner<'a> {
    /// The sandboxes that [`Self::next_move`] may have a command for, the most urgent first.
    pub fn sandboxes_to_move(self) -> Vec<SandboxId> {
        let mut sandboxes_to_move: Vec<_> = self.catalog.index.in_transit.iter().cloned().collect();
        for worker in self.catalog.workers().filter(|worker| !worker.silent) {
            if let Some(since) = worker.draining {
                let mut runs: Vec<_> = self.runs_on(&worker.offer.name).collect();
                runs.sort_by_key(|sandbox| !is_saved_since(sandbox, since));
                sandboxes_to_move.extend(
                    runs.into_iter().take(MAX_MOVE_CANDIDATES).map(|sandbox| sandbox.id.clone()),
                );
            } else if let Some(report) = self.leases.memory(worker) {
                sandboxes_to_move.extend(report.to_move.iter().map(|(id, _)| id.clone()));
            }
        }
        sandboxes_to_move
    }

    /// The next command in a sandbox's move. It is `None` while the sandbox has to wait its turn,
    /// and an error if something stands in its way.
    pub fn next_move(
        self,
        id: &SandboxId,
        snapshot: SnapshotId,
    ) -> Result<Option<Command>, Rejection> {
        let (sandbox, paused_at) = self.catalog.with_snapshot(id)?;
        let id = id.clone();
        let epoch = sandbox.epoch;
        let now = self.now;
        if sandbox.is_paused() {
            let worker = sandbox.transit.map(|_| self.landing(sandbox, paused_at)).transpose()?;
            return Ok(worker.map(|worker| Command::Land { id, epoch, worker, now }));
        }
        let departure = self.departure(sandbox).filter(|_| !is_busy(sandbox));
        let Some(Departure { since, at_once, needs_bytes }) = departure else { return Ok(None) };
        self.catalog.capturable(&id)?;
        if let Some((failed_at, why)) = &sandbox.saves.failure
            && now.since(*failed_at) < RETRY_AFTER
        {
            return Err(Rejection::NotCaptured(why.clone()));
        }
        let is_saved = is_saved_since(sandbox, since);
        // Saves that a policy asks for could otherwise keep every pause waiting.
        let competes = |it: &&Sandbox| if is_saved { it.transit.is_some() } else { is_busy(it) };
        if self.runs_on(&sandbox.worker).filter(competes).count() >= at_once {
            return Ok(None);
        }
        let ahead = self.catalog.index.in_transit.len();
        let capture = self.catalog.next_capture(&id)?;
        if needs_bytes.is_some_and(|bytes| !self.has_free_memory_for(&id, &capture, bytes)) {
            return Ok(None);
        }
        match self.room_for(&id, &capture, ahead + 1) {
            Err(_) if ahead > 0 => Ok(None),
            Err(rejection) => Err(rejection),
            Ok(_) if is_saved => Ok(Some(Command::Evacuate { id, epoch, snapshot, now })),
            Ok(_) => Ok(Some(Command::Save { id, snapshot, now })),
        }
    }

    pub fn runs_on(self, worker: &WorkerName) -> impl Iterator<Item = &'a Sandbox> + use<'a> {
        let catalog = self.catalog;
        catalog.index.runs_on.get(worker).filter_map(|id| catalog.sandbox(id).ok())
    }

    fn departure(self, sandbox: &Sandbox) -> Option<Departure> {
        let worker = self.catalog.worker(&sandbox.worker)?;
        if let Some(since) = worker.draining {
            return Some(Departure { since, at_once: MOVES_AT_ONCE, needs_bytes: None });
        }
        let since = self.leases.short_since(worker)?;
        let report = self.leases.memory(worker)?;
        // A sandbox that takes checkpoints may get its first before its move is applied.
        let takes_checkpoints = sandbox.spec.policy.checkpoints > 0;
        // A move breaks the stream of a builder's step, which fails the build.
        let is_builder = sandbox.spec.metadata.contains_key(BUILDER_KEY);
        if is_builder || takes_checkpoints && !report.has_shortage {
            return None;
        }
        let named = &report.to_move;
        let (_, used_bytes) = named.iter().find(|(id, _)| *id == sandbox.id)?;
        let is_here = |it: &Sandbox| it.worker == sandbox.worker && !it.is_paused();
        let gone = named.iter().filter(|(id, _)| !self.catalog.sandbox(id).is_ok_and(is_here));
        let at_once = MOVES_PER_LIST.saturating_sub(gone.count());
        let departure = Departure { since, at_once, needs_bytes: Some(with_margin(*used_bytes)) };
        (!self.has_landed_within(sandbox, STAYS_FOR)).then_some(departure)
    }

    fn has_landed_within(self, sandbox: &Sandbox, time: Duration) -> bool {
        let landed_at = sandbox.last_move.as_ref().and_then(|it| it.landed_at);
        landed_at.is_some_and(|at| self.now.since(at) < time)
    }

    /// Whether some worker has `bytes` free, even if every sandbox in transit goes to that worker.
    fn has_free_memory_for(self, id: &SandboxId, snapshot: &Snapshot, bytes: u64) -> bool {
        let in_transit = self.catalog.index.in_transit.iter();
        let in_transit = in_transit.filter_map(|id| self.catalog.sandbox(id).ok());
        let bytes = in_transit.map(|it| it.shape.memory_bytes()).fold(bytes, u64::saturating_add);
        let search = Search::for_one(id, Placement::Auto);
        let mut candidates = self.candidates(slice::from_ref(snapshot), search);
        let has_enough = |worker: &Worker| self.free_bytes(worker) >= bytes.max(1);
        let best = candidates.take(|candidate| has_enough(candidate.worker));
        best.is_ok_and(|name| self.catalog.worker(&name).is_some_and(has_enough))
    }

    /// The memory that a guest could take on a worker without anything being spilled. A worker
    /// that does not report its memory is taken to have none.
    fn free_bytes(self, worker: &Worker) -> u64 {
        let free_bytes = self.leases.memory(worker).map_or(0, |report| report.free_bytes);
        let runs = self.runs_on(&worker.offer.name);
        let refilling = runs.filter(|it| self.has_landed_within(it, REFILLS_FOR));
        refilling.map(|it| it.shape.memory_bytes()).fold(free_bytes, u64::saturating_sub)
    }

    /// Where a sandbox in transit goes. One that was moved on purpose goes where most of its memory
    /// is free, and back to the worker that it left only if no other has room.
    fn landing(self, sandbox: &Sandbox, snapshot: &Snapshot) -> Result<WorkerName, Rejection> {
        if sandbox.last_move.as_ref().is_none_or(|it| it.cause != Cause::Drain) {
            return self.room_for(&sandbox.id, snapshot, 1);
        }
        let enough = with_margin(sandbox.shape.memory_bytes());
        let search = Search::for_one(&sandbox.id, Placement::Auto);
        self.candidates(slice::from_ref(snapshot), search).take(|candidate| {
            let free = self.free_bytes(candidate.worker).min(enough);
            (*candidate.name() != sandbox.worker, free, candidate.score())
        })
    }

    /// The worker that the last of `runs` new runs of `snapshot` would go to.
    fn room_for(
        self,
        id: &SandboxId,
        snapshot: &Snapshot,
        runs: usize,
    ) -> Result<WorkerName, Rejection> {
        let search = Search { runs, ..Search::for_one(id, Placement::Auto) };
        let mut candidates = self.candidates(slice::from_ref(snapshot), search);
        (1..runs).try_for_each(|_| candidates.take(Candidate::score).map(drop))?;
        candidates.take(Candidate::score)
    }
}

/// A worker that a sandbox would fill to the brim would soon be short in its turn.
fn with_margin(bytes: u64) -> u64 {
    bytes.saturating_add(bytes / 2)
}

fn is_busy(sandbox: &Sandbox) -> bool {
    sandbox.state != State::Running || sandbox.saves.under_way.is_some()
}

fn is_saved_since(sandbox: &Sandbox, time: UnixMillis) -> bool {
    sandbox.saves.last.is_some_and(|save| save.at >= time)
}
