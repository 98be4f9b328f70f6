//! Saves sandboxes, and moves them when their worker is drained or their run is lost.
//!
//! A sandbox in transit is paused like any other, but the leader resumes it unasked. If no worker
//! takes it in time it stays paused, so transit always ends.

use std::slice;
use std::time::Duration;

use forkyard_model::limits::MAX_REASON_CHARS;
use forkyard_model::{Contents, Epoch, SandboxId, SnapshotId, UnixMillis, WorkerName};

use super::Entry;
use super::deadlines::{RETRY_PAUSE_AFTER, TRANSIT_LIMIT, paused};
use crate::{
    Cause, EndReason, LEASE, Move, Rejection, RunOrigin, Sandbox, Save, Saves, Snapshot, State,
};

/// A worker that is found to be gone this soon after a move may have been gone before it.
const RECENT_MOVE: Duration = LEASE.saturating_mul(3);

impl Sandbox {
    pub(super) fn was_recently_moved(&self, now: UnixMillis) -> bool {
        let landed_at = self.last_move.as_ref().and_then(|it| it.landed_at);
        self.run_origin.is_some_and(|it| it.moved)
            && landed_at.is_some_and(|at| now.since(at) < RECENT_MOVE)
    }
}

impl Saves {
    /// The saves of a run that starts from `snapshot`, which has all that was done before `at`.
    pub(super) fn begin(
        every: Option<Duration>,
        snapshot: &Snapshot,
        at: UnixMillis,
        now: UnixMillis,
    ) -> Self {
        let is_stored = every.is_some() && snapshot.pending.is_none();
        let last = is_stored.then_some(Save { snapshot: snapshot.id, at });
        Self { last, due: every.map(|every| now + every), ..Self::default() }
    }
}

impl Entry<'_> {
    pub(super) fn save(
        &mut self,
        id: &SandboxId,
        snapshot: SnapshotId,
        now: UnixMillis,
    ) -> Result<(), Rejection> {
        if self.was_ordered(id, snapshot)? || self.catalog.running(id)?.saves.under_way.is_some() {
            return Ok(());
        }
        let mut sandbox = self.order_capture(id, snapshot, Contents::Everything, true, None)?;
        sandbox.saves.under_way = Some(Save { snapshot, at: now });
        sandbox.saves.due = sandbox.spec.policy.autosave.map(|every| now + every);
        self.store(sandbox);
        Ok(())
    }

    pub(super) fn evacuate(
        &mut self,
        id: &SandboxId,
        epoch: Epoch,
        snapshot: SnapshotId,
        now: UnixMillis,
    ) -> Result<(), Rejection> {
        if self.was_ordered(id, snapshot)? {
            return Ok(());
        }
        if self.catalog.sandbox(id)?.epoch != epoch {
            return Err(Rejection::StaleEpoch(id.clone()));
        }
        let sandbox = self.order_capture(id, snapshot, Contents::Everything, true, None)?;
        let state = State::Pausing { snapshot, since: now };
        let transit = Some(sandbox.deadline);
        self.store(Sandbox { state, transit, ..sandbox });
        Ok(())
    }

    pub(super) fn land(
        &mut self,
        id: &SandboxId,
        epoch: Epoch,
        worker: WorkerName,
        now: UnixMillis,
    ) -> Result<(), Rejection> {
        let (sandbox, snapshot) = self.catalog.with_snapshot(id)?;
        let (State::Paused { since }, Some(deadline), true) =
            (sandbox.state, sandbox.transit, sandbox.epoch == epoch)
        else {
            return Ok(());
        };
        self.find_room(slice::from_ref(snapshot), [&worker], None)?;
        let ordered = self.revision;
        let contents = Contents::Everything;
        let fallback = sandbox.paused_state(now);
        let last_move = sandbox.last_move.clone();
        // Nobody could put the sandbox's timeout off while it was in transit.
        let away = last_move.as_ref().map_or(Duration::ZERO, |it| now.since(it.at));
        self.store(Sandbox {
            state: State::Running,
            worker,
            epoch: epoch.next(),
            deadline: deadline.max((deadline + away).min(now + RETRY_PAUSE_AFTER)),
            run_origin: Some(RunOrigin {
                ordered,
                contents,
                fallback,
                since,
                moved: true,
                doubted: false,
                unconfirmed: false,
            }),
            saves: Saves::begin(sandbox.spec.policy.autosave, snapshot, fallback.at, now),
            transit: None,
            last_move: last_move.map(|it| Move { landed_at: Some(now), ..it }),
            ..sandbox.clone()
        });
        Ok(())
    }

    /// Deals with a sandbox whose run is gone. A sandbox that chose to be saved goes back to its
    /// last save, and any other ends: starting it again from an older snapshot would silently roll
    /// it back. But a drain must not cost a sandbox its life by handing it to a worker that was
    /// dead already, and neither must a resume or a rollback whose client was told of a failure.
    pub(super) fn handle_lost_run(&mut self, sandbox: Sandbox, reason: EndReason, now: UnixMillis) {
        let policy = sandbox.spec.policy;
        let has_failed = matches!(reason, EndReason::Failed(_));
        let may_be_unused = |it: &RunOrigin| {
            it.unconfirmed || (!has_failed && (it.doubted || sandbox.was_recently_moved(now)))
        };
        let fallback = sandbox.run_origin.filter(may_be_unused).map(|it| it.fallback);
        let Some(save) = sandbox.saves.last.filter(|_| policy.autosave.is_some()).or(fallback)
        else {
            return self.end(&sandbox.id, reason);
        };
        // A guest that fails twice from one save would do so for ever.
        let is_tried = |it: &Move| it.cause == Cause::Failover && it.to == save.snapshot;
        let has_failed_twice = has_failed && sandbox.last_move.as_ref().is_some_and(is_tried);
        // A save from before a change of size may be larger than the team's quotas now allow.
        let has_size =
            self.catalog.snapshot(save.snapshot).is_none_or(|it| it.shape == sandbox.shape);
        let restarts = policy.failover && !has_failed_twice && has_size;
        self.return_to_save(sandbox, save, restarts, reason.to_string(), now);
    }

    /// Pauses a sandbox at `save`, and puts it in transit if it `restarts`.
    pub(super) fn return_to_save(
        &mut self,
        sandbox: Sandbox,
        save: Save,
        restarts: bool,
        why: String,
        now: UnixMillis,
    ) {
        let last_move = Some(Move {
            cause: if restarts { Cause::Failover } else { Cause::Lost },
            from: sandbox.worker.clone(),
            to: save.snapshot,
            at: now,
            restored_to: Some(save.at),
            landed_at: None,
        });
        let last_failure = Some((save.snapshot, why.chars().take(MAX_REASON_CHARS).collect()));
        let transit = restarts.then_some(sandbox.deadline);
        self.store(paused(
            Sandbox { transit, last_move, last_failure, ..sandbox },
            save.snapshot,
            now,
        ));
    }

    /// Leaves a sandbox paused, because no worker took it within [`TRANSIT_LIMIT`].
    pub(super) fn end_transit(&mut self, sandbox: Sandbox, now: UnixMillis) {
        let seconds = TRANSIT_LIMIT.as_secs();
        let why = format!("no worker could start it within {seconds} seconds, so it stays paused");
        let snapshot = sandbox.snapshot;
        let last_failure = Some((sandbox.snapshot, why));
        self.store(paused(Sandbox { transit: None, last_failure, ..sandbox }, snapshot, now));
    }
}
