//! Plans what the leader does to move sandboxes: off a worker that is draining, and out of transit.
//!
//! A drain saves a sandbox while it runs, so that its pause has only to upload what changed since.
//! The whole sandbox is in the store before it leaves its worker, so no failure on the way can lose
//! it.

use std::slice;
use std::time::Duration;

use forkyard_model::{Placement, SandboxId, SnapshotId, UnixMillis, WorkerName};

use crate::leader::placement::{Candidate, Search};
use crate::{Command, Planner, Rejection, Sandbox, Snapshot, State};

/// How many sandboxes move off one worker at once. They share the worker's link to the store, and
/// each pause lasts as long as its upload.
const MOVES_AT_ONCE: usize = 4;
/// How long a drain leaves a sandbox alone after a save or a pause of it has failed.
const RETRY_AFTER: Duration = Duration::from_secs(10);
/// How many of a worker's sandboxes one round looks at for one that has somewhere to go.
const MAX_MOVE_CANDIDATES: usize = 256;

impl<'a> Planner<'a> {
    /// The sandboxes that [`Self::next_move`] may have a command for, the most urgent first.
    pub fn sandboxes_to_move(self) -> Vec<SandboxId> {
        let mut sandboxes_to_move: Vec<_> = self.catalog.index.in_transit.iter().cloned().collect();
        for worker in self.catalog.workers() {
            if let Some(since) = worker.draining.filter(|_| !worker.silent) {
                let mut runs: Vec<_> = self.runs_on(&worker.offer.name).collect();
                runs.sort_by_key(|sandbox| !is_saved_since(sandbox, since));
                sandboxes_to_move.extend(
                    runs.into_iter().take(MAX_MOVE_CANDIDATES).map(|sandbox| sandbox.id.clone()),
                );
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
            let worker = sandbox.transit.map(|_| self.room_for(&id, paused_at, 1)).transpose()?;
            return Ok(worker.map(|worker| Command::Land { id, epoch, worker, now }));
        }
        let draining = self.catalog.worker(&sandbox.worker).and_then(|worker| worker.draining);
        let Some(since) = draining.filter(|_| !is_busy(sandbox)) else { return Ok(None) };
        self.catalog.capturable(&id)?;
        if let Some((failed_at, why)) = &sandbox.saves.failure
            && now.since(*failed_at) < RETRY_AFTER
        {
            return Err(Rejection::NotCaptured(why.clone()));
        }
        let is_saved = is_saved_since(sandbox, since);
        // Saves that a policy asks for could otherwise keep every pause waiting.
        let competes = |it: &&Sandbox| if is_saved { it.transit.is_some() } else { is_busy(it) };
        if self.runs_on(&sandbox.worker).filter(competes).count() >= MOVES_AT_ONCE {
            return Ok(None);
        }
        let ahead = self.catalog.index.in_transit.len();
        match self.room_for(&id, &self.catalog.next_capture(&id)?, ahead + 1) {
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

fn is_busy(sandbox: &Sandbox) -> bool {
    sandbox.state != State::Running || sandbox.saves.under_way.is_some()
}

fn is_saved_since(sandbox: &Sandbox, time: UnixMillis) -> bool {
    sandbox.saves.last.is_some_and(|save| save.at >= time)
}
