//! Gives a sandbox its next run, and reverts a run that never started.

use std::slice;

use forkyard_model::{
    Contents, Epoch, SandboxId, Shape, SnapshotId, TokenDigest, UnixMillis, WorkerName,
};

use super::Entry;
use super::deadlines::paused;
use crate::{Cause, EndReason, Move, Rejection, RunOrigin, Sandbox, Save, Saves, Snapshot, State};

/// What a resume and a rollback have in common.
pub(super) struct NextRun {
    pub id: SandboxId,
    /// The sandbox's epoch when the leader chose `worker`.
    pub epoch: Epoch,
    pub request: u64,
    pub worker: WorkerName,
    pub now: UnixMillis,
    pub deadline: UnixMillis,
}

impl Entry<'_> {
    pub(super) fn replace(
        &mut self,
        id: &SandboxId,
        epoch: Epoch,
        worker: WorkerName,
        now: UnixMillis,
    ) -> Result<(), Rejection> {
        if self.catalog.sandbox(id)?.epoch > epoch {
            return Ok(());
        }
        let (sandbox, snapshot) = self.catalog.movable(id, epoch)?;
        self.find_room(&[snapshot], [&worker], Some(sandbox))?;
        // Clients know the id of a resumed sandbox, so its run may have started and served through
        // another gateway.
        let moved = sandbox.run_origin.map(|run_origin| Move {
            cause: Cause::Failover,
            from: sandbox.worker.clone(),
            to: sandbox.snapshot,
            at: now,
            restored_to: Some(run_origin.fallback.at),
            landed_at: Some(now),
        });
        self.store(Sandbox {
            last_move: moved.or_else(|| sandbox.last_move.clone()),
            worker,
            epoch: epoch.next(),
            checkpoints: Vec::new(),
            run_origin: sandbox
                .run_origin
                .map(|run_origin| RunOrigin { ordered: self.revision, ..run_origin }),
            saves: Saves { under_way: None, unheard: false, ..sandbox.saves.clone() },
            ..sandbox.clone()
        });
        Ok(())
    }

    pub(super) fn set_unconfirmed(
        &mut self,
        id: &SandboxId,
        epoch: Epoch,
        unconfirmed: bool,
    ) -> Result<(), Rejection> {
        let sandbox = self.catalog.sandbox(id)?;
        if sandbox.epoch == epoch {
            let run_origin = sandbox.run_origin.map(|it| RunOrigin { unconfirmed, ..it });
            self.store(Sandbox { run_origin, ..sandbox.clone() });
        }
        Ok(())
    }

    pub(super) fn set_token(
        &mut self,
        id: &SandboxId,
        token: TokenDigest,
    ) -> Result<(), Rejection> {
        let sandbox = self.catalog.sandbox(id)?;
        if sandbox.is_paused() {
            self.store(Sandbox { token, ..sandbox.clone() });
        }
        Ok(())
    }

    pub(super) fn resume(
        &mut self,
        next_run: NextRun,
        contents: Contents,
        shape: Option<Shape>,
    ) -> Result<(), Rejection> {
        let NextRun { id, epoch, request, worker, now, deadline } = next_run;
        let (sandbox, snapshot) = self.catalog.with_snapshot(&id)?;
        if sandbox.has_seen_request(request) {
            return Ok(());
        }
        let State::Paused { since } = self.catalog.settled(&id)?.state else {
            return self.set_deadline(&id, deadline, true);
        };
        if sandbox.epoch != epoch {
            return Err(Rejection::Overtaken(worker));
        }
        let contents = shape.map_or(contents, |_| Contents::DiskOnly);
        let shape = shape.unwrap_or(sandbox.shape);
        self.catalog.check_resume_quotas(sandbox, shape)?;
        self.find_room(&[Snapshot { shape, ..snapshot.cut_to(contents) }], [&worker], None)?;
        let fallback = sandbox.paused_state(now);
        self.store(Sandbox {
            state: State::Running,
            shape,
            worker,
            epoch: epoch.next(),
            running_since: now,
            deadline,
            last_request: request,
            run_origin: Some(RunOrigin {
                ordered: self.revision,
                contents,
                fallback,
                since,
                moved: false,
                doubted: false,
                unconfirmed: false,
            }),
            saves: Saves::begin(sandbox.spec.policy.autosave, snapshot, fallback.at, now),
            ..sandbox.clone().with_request(request)
        });
        Ok(())
    }

    pub(super) fn rollback(
        &mut self,
        NextRun { id, epoch, request, worker, now, deadline }: NextRun,
        to: SnapshotId,
    ) -> Result<(), Rejection> {
        if self.catalog.sandbox(&id)?.has_seen_request(request) {
            return Ok(());
        }
        let old = self.catalog.settled(&id)?;
        if old.epoch != epoch {
            return Err(Rejection::Overtaken(worker));
        }
        let target = self.catalog.rollback_target(old, to)?;
        let checkpoint = old.checkpoints.iter().position(|checkpoint| checkpoint.snapshot == to);
        if checkpoint.is_some() && worker != old.worker {
            return Err(Rejection::NotDurable(to));
        }
        self.catalog.check_resume_quotas(old, old.shape)?;
        self.find_room(slice::from_ref(target), [&worker], Some(old))?;

        let ordered = self.revision;
        let contents = Contents::Everything;
        let run_origin = |fallback, since| RunOrigin {
            ordered,
            contents,
            fallback,
            since,
            moved: false,
            doubted: false,
            unconfirmed: false,
        };
        let run_origin = match old.state {
            State::Paused { since } => Some(run_origin(old.paused_state(now), since)),
            // A checkpoint is not in the store, so the sandbox keeps whatever it had there.
            _ if checkpoint.is_some() => old
                .run_origin
                .map(|r| RunOrigin { ordered: r.ordered, ..run_origin(r.fallback, now) }),
            _ => Some(run_origin(Save { snapshot: to, at: now }, now)),
        };
        let mut saves = Saves::begin(old.spec.policy.autosave, target, now, now);
        // The last save has the work that is being undone, but it stands until there is a newer
        // one.
        if checkpoint.is_some() && saves.due.is_some() {
            saves = Saves { under_way: None, due: Some(now), ..old.saves.clone() };
        }
        self.store(Sandbox {
            state: State::Running,
            snapshot: to,
            worker,
            epoch: epoch.next(),
            running_since: if old.is_paused() { now } else { old.running_since },
            deadline: if old.is_paused() { deadline } else { old.deadline },
            checkpoints: old.checkpoints.iter().take(checkpoint.unwrap_or(0)).cloned().collect(),
            last_request: request,
            run_origin,
            saves,
            ..old.clone().with_request(request)
        });
        Ok(())
    }

    /// Reverts a run that did not start. The sandbox is left with the newest state that it has in
    /// the store.
    pub(super) fn revert_start(&mut self, sandbox: Sandbox, why: String, now: UnixMillis) {
        let is_undo =
            self.catalog.snapshot(sandbox.snapshot).is_some_and(|it| it.pending.is_some());
        match (sandbox.newer_save(), sandbox.run_origin) {
            (Some(save), _) => self.return_to_save(sandbox, save, false, why, now),
            (None, Some(it)) if is_undo => {
                self.return_to_save(sandbox, it.fallback, false, why, now)
            }
            (None, Some(run_origin)) => self.fall_back(sandbox, run_origin, why),
            (None, None) => self.end(&sandbox.id, EndReason::NotStarted(why)),
        }
    }

    /// Pauses a sandbox at its fallback. Call it only for a run that no client can have used.
    pub(super) fn fall_back(&mut self, sandbox: Sandbox, run_origin: RunOrigin, reason: String) {
        let transit = run_origin.moved.then_some(sandbox.deadline);
        let Save { snapshot, .. } = run_origin.fallback;
        let sandbox = paused(Sandbox { transit, ..sandbox }, snapshot, run_origin.since);
        self.store(Sandbox { last_failure: Some((snapshot, reason)), ..sandbox });
    }
}
