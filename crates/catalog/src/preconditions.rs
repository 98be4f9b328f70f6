//! The checks that planning a command and applying it have in common.

use forkyard_model::{
    Epoch, Incarnation, SandboxId, SnapshotId, TemplateName, TokenDigest, WorkerName,
};

use crate::{Catalog, Rejection, Sandbox, Snapshot, Worker};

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

    /// Whether the create that chose this id and token has been applied already.
    pub fn is_born(&self, id: &SandboxId, token: TokenDigest) -> Result<bool, Rejection> {
        match self.sandbox(id) {
            Ok(sandbox) if sandbox.token == token => Ok(true),
            Ok(_) => Err(Rejection::IdTaken(id.to_string())),
            Err(Rejection::UnknownSandbox(_)) => Ok(false),
            Err(ended) => Err(ended),
        }
    }

    /// Whether the fork that chose these ids has been applied already.
    pub fn has_forked(&self, snapshot: SnapshotId, first_child: &SandboxId) -> bool {
        self.sandbox(first_child).is_ok_and(|child| child.snapshot == snapshot)
            || self.ended.contains_key(first_child)
    }

    pub(crate) fn knows(&self, id: &SandboxId) -> bool {
        !matches!(self.sandbox(id), Err(Rejection::UnknownSandbox(_)))
    }

    pub(crate) fn children_of(&self, snapshot: SnapshotId) -> impl Iterator<Item = &Sandbox> {
        self.started_from.get(&snapshot).filter_map(|id| self.sandbox(id).ok())
    }

    pub(crate) fn builds_of(
        &self,
        name: &TemplateName,
    ) -> Result<impl Iterator<Item = &Snapshot> + use<'_>, Rejection> {
        let template = self.template(name).ok_or_else(|| Rejection::UnknownTemplate {
            name: name.clone(),
            known: self.templates().take(MAX_ALTERNATIVES).map(|t| t.name.clone()).collect(),
        })?;
        Ok(template.snapshots.iter().filter_map(|id| self.snapshot(*id)))
    }

    /// A sandbox whose worker can take an order, and the snapshot that it started from.
    pub(crate) fn forkable(&self, id: &SandboxId) -> Result<(&Sandbox, &Snapshot), Rejection> {
        let (sandbox, snapshot) = self.with_snapshot(id)?;
        if self.worker(&sandbox.worker).is_none_or(|worker| worker.silent) {
            return Err(Rejection::WorkerSilent(sandbox.worker.clone()));
        }
        Ok((sandbox, snapshot))
    }

    /// A sandbox at `epoch` whose snapshot any worker can read, and that snapshot.
    pub(crate) fn movable(
        &self,
        id: &SandboxId,
        epoch: Epoch,
    ) -> Result<(&Sandbox, &Snapshot), Rejection> {
        let (sandbox, snapshot) = self.with_snapshot(id)?;
        if sandbox.epoch != epoch {
            return Err(Rejection::StaleEpoch(id.clone()));
        }
        if snapshot.pending.is_some() {
            return Err(Rejection::NotDurable(snapshot.id));
        }
        Ok((sandbox, snapshot))
    }

    fn with_snapshot(&self, id: &SandboxId) -> Result<(&Sandbox, &Snapshot), Rejection> {
        let sandbox = self.sandbox(id)?;
        let snapshot = self.snapshot(sandbox.snapshot);
        Ok((sandbox, snapshot.ok_or(Rejection::OrderClosed(sandbox.snapshot))?))
    }
}
