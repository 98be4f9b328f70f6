//! Checks that a sandbox, a snapshot or a worker is in the state that a command needs.

use std::time::Duration;

use forkyard_model::{Contents, Epoch, SandboxId, SnapshotId, UnixMillis};

use crate::{Catalog, NewSandbox, Rejection, Sandbox, Snapshot, State, Worker};

impl Catalog {
    pub(crate) fn check_removable(&self, worker: &Worker, is_lost: bool) -> Result<(), Rejection> {
        let name = &worker.offer.name;
        let elsewhere = |id: &SnapshotId| {
            let mut borrowers = self.index.borrowed_by.get(id);
            borrowers.next().is_some() || self.users_of(*id).any(|user| user.worker != *name)
        };
        let cause = if let Some(lent) = self.uploads_of(name).find(elsewhere) {
            // The borrowers may have found the snapshot in the store, where only this worker's
            // holds keep it.
            format!("sandboxes elsewhere run from its snapshot {lent}; pause or kill them first")
        } else if !is_lost && (self.index.runs_on.has(name) || self.index.pending_on.has(name)) {
            "it has sandboxes, and has answered lately; drain it first".to_owned()
        } else {
            return Ok(());
        };
        Err(Rejection::Invalid(format!("worker {name} cannot be removed: {cause}")))
    }

    /// Whether the request that chose this id and token has been applied already.
    pub fn is_created(
        &self,
        new_sandbox: &NewSandbox,
        made_by: Option<u64>,
    ) -> Result<bool, Rejection> {
        match self.sandbox(&new_sandbox.id) {
            Ok(existing) if existing.token != new_sandbox.token => {
                Err(Rejection::IdTaken(existing.id.to_string()))
            }
            Ok(existing) if existing.made_by != made_by => Err(Rejection::KeyReused),
            Ok(_) => Ok(true),
            Err(Rejection::UnknownSandbox(_)) => Ok(false),
            Err(ended) => Err(ended),
        }
    }

    /// Whether the fork that chose this child has been applied already.
    pub fn has_forked(&self, first_child: &NewSandbox) -> bool {
        matches!(self.is_created(first_child, None), Ok(true) | Err(Rejection::Ended { .. }))
    }

    /// What became of a snapshot that was ordered of `source`: the snapshot once it is durable,
    /// `None` while it may yet be stored, or why it was not.
    pub fn outcome_of(
        &self,
        source: &SandboxId,
        id: SnapshotId,
    ) -> Result<Option<&Snapshot>, Rejection> {
        match self.snapshot(id).map(|snapshot| (snapshot, &snapshot.pending)) {
            Some((snapshot, None)) => return Ok(Some(snapshot)),
            Some((_, Some(pending))) if pending.publish => return Ok(None),
            _ => {}
        }
        Err(Rejection::NotCaptured(match self.sandbox(source) {
            Ok(Sandbox { last_failure: Some((failed, why)), .. }) if *failed == id => why.clone(),
            Err(Rejection::Ended { reason, .. }) => {
                format!("snapshot {id} was not stored, and sandbox {source} has ended: {reason}")
            }
            _ => format!("snapshot {id} was not stored, or has been deleted since; try again"),
        }))
    }

    /// As much of `lifetime` as a running sandbox may have, if none may run longer than `max_run`.
    pub fn cut_lifetime(
        &self,
        id: &SandboxId,
        lifetime: Duration,
        max_run: Option<Duration>,
        now: UnixMillis,
    ) -> Duration {
        let end = self.running(id).ok().zip(max_run).map(|(it, max)| it.running_since + max);
        end.map_or(lifetime, |end| lifetime.min(end.since(now)))
    }

    /// The sandbox, if it is running or paused and in no transition between the two.
    pub(crate) fn settled(&self, id: &SandboxId) -> Result<&Sandbox, Rejection> {
        let sandbox = self.sandbox(id)?;
        if sandbox.is_settled() { Ok(sandbox) } else { Err(Rejection::Pausing(id.clone())) }
    }

    pub(crate) fn running(&self, id: &SandboxId) -> Result<&Sandbox, Rejection> {
        let sandbox = self.settled(id)?;
        if sandbox.is_paused() { Err(Rejection::Paused(id.clone())) } else { Ok(sandbox) }
    }

    /// The sandbox, if it is running and its worker can take an order.
    pub(crate) fn capturable(&self, id: &SandboxId) -> Result<&Sandbox, Rejection> {
        let sandbox = self.running(id)?;
        if self.worker(&sandbox.worker).is_none_or(|worker| worker.silent) {
            return Err(Rejection::WorkerSilent(sandbox.worker.clone()));
        }
        Ok(sandbox)
    }

    /// The snapshot that a running sandbox started from, with the shape, contents and compatibility
    /// that a new capture of the sandbox would have.
    pub(crate) fn next_capture(&self, id: &SandboxId) -> Result<Snapshot, Rejection> {
        let (sandbox @ Sandbox { worker, .. }, ancestor) = self.with_snapshot(id)?;
        let worker = self.worker(worker).ok_or_else(|| Rejection::WorkerSilent(worker.clone()))?;
        let compat = worker.offer.running(sandbox, ancestor);
        let shape = sandbox.shape;
        Ok(Snapshot { shape, compat, contents: Contents::Everything, ..ancestor.clone() })
    }

    /// The sandbox and its snapshot, if the sandbox runs at `epoch`, has not been saved since it
    /// started, and any worker can read the snapshot.
    pub(crate) fn movable(
        &self,
        id: &SandboxId,
        epoch: Epoch,
    ) -> Result<(&Sandbox, Snapshot), Rejection> {
        let (sandbox, snapshot) = self.with_snapshot(id)?;
        if sandbox.epoch != epoch || sandbox.state != State::Running {
            return Err(Rejection::StaleEpoch(id.clone()));
        }
        if snapshot.pending.is_some() {
            return Err(Rejection::NotDurable(snapshot.id));
        }
        if sandbox.newer_save().is_some() {
            return Err(Rejection::WorkerSilent(sandbox.worker.clone()));
        }
        let contents = sandbox.contents_of(snapshot);
        Ok((sandbox, Snapshot { shape: sandbox.shape, contents, ..snapshot.clone() }))
    }

    /// The checkpoint or kept snapshot `to`, if the sandbox can go back to it.
    pub(crate) fn rollback_target(
        &self,
        sandbox: &Sandbox,
        to: SnapshotId,
    ) -> Result<&Snapshot, Rejection> {
        let target = if sandbox.checkpoints.iter().any(|checkpoint| checkpoint.snapshot == to) {
            self.capturable(&sandbox.id)?;
            self.snapshot(to)
        } else {
            self.kept(&sandbox.team, to).map(|(snapshot, _)| snapshot)
        };
        let target = target.ok_or_else(|| Rejection::UnknownSnapshot(to.to_string()))?;
        if target.shape != sandbox.shape {
            return Err(Rejection::Invalid(format!(
                "snapshot {to} is not of the size of sandbox {}, which a rollback cannot change; \
                 create a sandbox from it instead",
                sandbox.id
            )));
        }
        Ok(target)
    }
}
