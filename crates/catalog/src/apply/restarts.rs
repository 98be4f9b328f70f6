//! Gives a sandbox its next run, and takes back one that never started.

use std::slice;

use forkyard_model::{Contents, Epoch, SandboxId, SnapshotId, TokenDigest, UnixMillis, WorkerName};

use super::Entry;
use super::deadlines::paused;
use crate::{Rejection, Revival, Sandbox, Saves, State};

pub(super) struct Restart {
    pub id: SandboxId,
    /// The one that the leader saw when it chose `worker`.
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
    ) -> Result<(), Rejection> {
        if self.catalog.sandbox(id)?.epoch > epoch {
            return Ok(());
        }
        let (sandbox, snapshot) = self.catalog.movable(id, epoch)?;
        self.find_room(&[snapshot], [&worker], Some(sandbox))?;
        self.store(Sandbox {
            worker,
            epoch: epoch.next(),
            checkpoints: Vec::new(),
            revival: sandbox.revival.map(|revival| Revival { ordered: self.revision, ..revival }),
            saves: Saves { under_way: None, unheard: false, ..sandbox.saves.clone() },
            ..sandbox.clone()
        });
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

    pub(super) fn resume(&mut self, restart: Restart, contents: Contents) -> Result<(), Rejection> {
        let Restart { id, epoch, request, worker, now, deadline } = restart;
        let (sandbox, snapshot) = self.catalog.with_snapshot(&id)?;
        if sandbox.has_had(request) {
            return Ok(());
        }
        let State::Paused { since } = self.catalog.settled(&id)?.state else {
            return self.set_deadline(&id, deadline, true);
        };
        if sandbox.epoch != epoch {
            return Err(Rejection::Overtaken(worker));
        }
        self.find_room(&[snapshot.cut_to(contents)], [&worker], None)?;
        self.store(Sandbox {
            state: State::Running,
            worker,
            epoch: epoch.next(),
            running_since: now,
            deadline,
            last_request: request,
            revival: Some(Revival {
                ordered: self.revision,
                contents,
                fallback: snapshot.id,
                since,
                moved: false,
            }),
            saves: Saves::begin(sandbox.spec.policy.autosave, snapshot, now),
            ..sandbox.clone().after(request)
        });
        Ok(())
    }

    pub(super) fn rollback(
        &mut self,
        Restart { id, epoch, request, worker, now, deadline }: Restart,
        to: SnapshotId,
    ) -> Result<(), Rejection> {
        if self.catalog.sandbox(&id)?.has_had(request) {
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
        self.find_room(slice::from_ref(target), [&worker], Some(old))?;

        let (ordered, contents, moved) = (self.revision, Contents::Everything, false);
        let revival = match old.state {
            State::Paused { since } => {
                Some(Revival { ordered, contents, fallback: old.snapshot, since, moved })
            }
            // A checkpoint is not in the store, so the sandbox keeps whatever it had there.
            _ if checkpoint.is_some() => {
                old.revival.map(|r| Revival { contents, since: now, moved, ..r })
            }
            _ => Some(Revival { ordered, contents, fallback: to, since: now, moved }),
        };
        let mut saves = Saves::begin(old.spec.policy.autosave, target, now);
        // The last save has what is being undone, but stands until there is another.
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
            revival,
            saves,
            ..old.clone().after(request)
        });
        Ok(())
    }

    /// Pauses a sandbox at its fallback. Call it only for a run that no client can have used.
    pub(super) fn fall_back(&mut self, sandbox: Sandbox, revival: Revival, reason: String) {
        let transit = revival.moved.then_some(sandbox.deadline);
        let sandbox = paused(Sandbox { transit, ..sandbox }, revival.fallback, revival.since);
        self.store(Sandbox { setback: Some((revival.fallback, reason)), ..sandbox });
    }
}
