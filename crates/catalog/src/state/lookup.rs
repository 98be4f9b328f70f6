//! Finds workers, sandboxes and snapshots through the rows that refer to them.

use forkyard_model::{Incarnation, SandboxId, SnapshotId, SnapshotName, TeamName, WorkerName};

use crate::{Catalog, Kept, Rejection, Sandbox, Snapshot, Worker};

impl Catalog {
    /// The worker, if `incarnation` is its newest.
    pub fn current_worker(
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

    pub(crate) fn is_known_sandbox(&self, id: &SandboxId) -> bool {
        !matches!(self.sandbox(id), Err(Rejection::UnknownSandbox(_)))
    }

    pub(crate) fn with_snapshot(&self, id: &SandboxId) -> Result<(&Sandbox, &Snapshot), Rejection> {
        let sandbox = self.sandbox(id)?;
        let snapshot = self.snapshot(sandbox.snapshot);
        Ok((sandbox, snapshot.ok_or(Rejection::OrderClosed(sandbox.snapshot))?))
    }

    /// The sandboxes that have a use for a snapshot.
    pub(crate) fn users_of(&self, snapshot: SnapshotId) -> impl Iterator<Item = &Sandbox> {
        self.index.used_by.get(&snapshot).filter_map(|id| self.sandbox(id).ok())
    }

    /// The snapshot, if it is kept, is durable and belongs to `team`.
    pub(crate) fn kept(&self, team: &TeamName, id: SnapshotId) -> Option<(&Snapshot, &Kept)> {
        let snapshot = self.snapshot(id).filter(|snapshot| snapshot.pending.is_none())?;
        Some((snapshot, snapshot.kept.as_ref().filter(|_| snapshot.team.as_ref() == Some(team))?))
    }

    /// A team's kept, durable snapshot that has `name` as its name or id.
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

    /// Whether a snapshot is being uploaded for a fork's children, and not for a pause or a user.
    pub fn is_lent(&self, id: SnapshotId) -> bool {
        let order = self.snapshot(id).and_then(|snapshot| snapshot.pending.as_ref());
        order.is_some_and(|order| order.publish)
            && (self.index.borrowed_by.has(&id) || self.users_of(id).any(|it| it.snapshot == id))
    }

    /// The snapshots that a worker has yet to publish.
    pub fn uploads_of(&self, worker: &WorkerName) -> impl Iterator<Item = SnapshotId> + use<'_> {
        self.index.pending_on.get(worker).copied().filter(|id| {
            let order = self.snapshot(*id).and_then(|snapshot| snapshot.pending.as_ref());
            order.is_some_and(|order| order.publish)
        })
    }
}
