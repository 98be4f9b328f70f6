//! The checks that planning a command and applying it have in common.

use std::collections::BTreeSet;
use std::time::Duration;

use forkyard_model::{
    Contents, Epoch, Incarnation, SandboxId, SnapshotId, SnapshotName, TeamName, TemplateName,
    UnixMillis, WorkerName,
};

use crate::{Catalog, Kept, NewSandbox, Rejection, Sandbox, Snapshot, State, Template, Worker};

/// How many templates an error offers in place of an unknown one.
const MAX_ALTERNATIVES: usize = 20;

impl Catalog {
    /// The worker, if `incarnation` is its newest.
    pub fn incarnate(
        &self,
        name: &WorkerName,
        incarnation: Incarnation,
    ) -> Result<&Worker, Rejection> {
        self.worker(name)
            .filter(|worker| worker.offer.incarnation == incarnation)
            .ok_or_else(|| Rejection::Superseded(name.clone()))
    }

    pub fn known_worker(&self, name: &WorkerName) -> Result<&Worker, Rejection> {
        self.worker(name).ok_or_else(|| Rejection::UnknownWorker(name.clone()))
    }

    pub(crate) fn check_removable(&self, worker: &Worker, is_lost: bool) -> Result<(), Rejection> {
        let name = &worker.offer.name;
        let elsewhere = |id: &SnapshotId| {
            let mut heirs = self.index.borrowed_by.get(id);
            heirs.next().is_some() || self.holders(*id).any(|holder| holder.worker != *name)
        };
        let cause = if let Some(lent) = self.uploads_of(name).find(elsewhere) {
            // They may have found it in the store, where only this worker's holds keep it.
            format!("sandboxes elsewhere run from its snapshot {lent}; pause or kill them first")
        } else if !is_lost && (self.index.runs_on.has(name) || self.index.pending_on.has(name)) {
            "it has sandboxes, and has answered lately; drain it first".to_owned()
        } else {
            return Ok(());
        };
        Err(Rejection::Invalid(format!("worker {name} cannot be removed: {cause}")))
    }

    /// Whether the request that chose this id and token has been applied already.
    pub fn is_born(
        &self,
        new_sandbox: &NewSandbox,
        made_by: Option<u64>,
    ) -> Result<bool, Rejection> {
        match self.sandbox(&new_sandbox.id) {
            Ok(born) if born.token != new_sandbox.token => {
                Err(Rejection::IdTaken(born.id.to_string()))
            }
            Ok(born) if born.made_by != made_by => Err(Rejection::KeyReused),
            Ok(_) => Ok(true),
            Err(Rejection::UnknownSandbox(_)) => Ok(false),
            Err(ended) => Err(ended),
        }
    }

    /// Whether the fork that chose this child has been applied already.
    pub fn has_forked(&self, first_child: &NewSandbox) -> bool {
        matches!(self.is_born(first_child, None), Ok(true) | Err(Rejection::Ended { .. }))
    }

    /// A snapshot that was ordered of `source`: durable, `None` while it may yet be, or an error.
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
            Ok(Sandbox { setback: Some((failed, why)), .. }) if *failed == id => why.clone(),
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

    pub(crate) fn knows(&self, id: &SandboxId) -> bool {
        !matches!(self.sandbox(id), Err(Rejection::UnknownSandbox(_)))
    }

    /// The sandboxes that have a use for a snapshot.
    pub(crate) fn holders(&self, snapshot: SnapshotId) -> impl Iterator<Item = &Sandbox> {
        self.index.held_by.get(&snapshot).filter_map(|id| self.sandbox(id).ok())
    }

    pub(crate) fn template_called(&self, name: &SnapshotName) -> Option<&Template> {
        self.template(&name.as_str().parse().ok()?)
    }

    pub(crate) fn unknown_template(&self, team: &TeamName, name: TemplateName) -> Rejection {
        let built = self
            .team_templates(team)
            .chain(self.public_templates())
            .filter(|it| !it.tags.is_empty());
        let known = self.templates().map(|it| &it.name).chain(built.map(|it| &it.name));
        let known: BTreeSet<_> = known.take(MAX_ALTERNATIVES).cloned().collect();
        Rejection::UnknownTemplate { name, known: known.into_iter().collect() }
    }

    pub(crate) fn builds_of<'a>(&'a self, of: &'a Template) -> impl Iterator<Item = &'a Snapshot> {
        of.snapshots.iter().filter_map(|id| self.snapshot(*id))
    }

    /// A snapshot that is kept and durable, and is that team's.
    pub(crate) fn kept(&self, team: &TeamName, id: SnapshotId) -> Option<(&Snapshot, &Kept)> {
        let snapshot = self.snapshot(id).filter(|snapshot| snapshot.pending.is_none())?;
        Some((snapshot, snapshot.kept.as_ref().filter(|_| snapshot.team.as_ref() == Some(team))?))
    }

    /// Likewise, by its name or id.
    pub(crate) fn kept_as(
        &self,
        team: &TeamName,
        name: &SnapshotName,
    ) -> Result<(&Snapshot, &Kept), Rejection> {
        let named = self.index.named.get(&(team.clone(), name.clone())).copied();
        let id = named.or_else(|| name.as_str().parse().ok());
        id.and_then(|id| self.kept(team, id))
            .ok_or_else(|| Rejection::UnknownSnapshot(name.to_string()))
    }

    /// A sandbox that is running or paused, and not between the two.
    pub(crate) fn settled(&self, id: &SandboxId) -> Result<&Sandbox, Rejection> {
        let sandbox = self.sandbox(id)?;
        if sandbox.is_settled() { Ok(sandbox) } else { Err(Rejection::Pausing(id.clone())) }
    }

    pub(crate) fn running(&self, id: &SandboxId) -> Result<&Sandbox, Rejection> {
        let sandbox = self.settled(id)?;
        if sandbox.is_paused() { Err(Rejection::Paused(id.clone())) } else { Ok(sandbox) }
    }

    /// A running sandbox whose worker can take an order.
    pub(crate) fn capturable(&self, id: &SandboxId) -> Result<&Sandbox, Rejection> {
        let sandbox = self.running(id)?;
        if self.worker(&sandbox.worker).is_none_or(|worker| worker.silent) {
            return Err(Rejection::WorkerSilent(sandbox.worker.clone()));
        }
        Ok(sandbox)
    }

    /// What a running sandbox started from, as a capture of it would be.
    pub(crate) fn next_capture(&self, id: &SandboxId) -> Result<Snapshot, Rejection> {
        let (sandbox @ Sandbox { worker, .. }, ancestor) = self.with_snapshot(id)?;
        let worker = self.worker(worker).ok_or_else(|| Rejection::WorkerSilent(worker.clone()))?;
        let compat = worker.offer.running(sandbox, ancestor);
        Ok(Snapshot { compat, contents: Contents::Everything, ..ancestor.clone() })
    }

    /// A sandbox that runs at `epoch` and whose snapshot any worker can read, and that snapshot.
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
        Ok((sandbox, snapshot.cut_to(sandbox.contents())))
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

    pub(crate) fn with_snapshot(&self, id: &SandboxId) -> Result<(&Sandbox, &Snapshot), Rejection> {
        let sandbox = self.sandbox(id)?;
        let snapshot = self.snapshot(sandbox.snapshot);
        Ok((sandbox, snapshot.ok_or(Rejection::OrderClosed(sandbox.snapshot))?))
    }
}
