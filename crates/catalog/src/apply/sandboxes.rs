use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use forkyard_model::limits::MAX_FORK_WIDTH;
use forkyard_model::{Epoch, SandboxId, SnapshotId, Spec, TemplateName, UnixMillis, WorkerName};

use super::Entry;
use crate::{Child, EndReason, Ended, Key, Pending, Rejection, Row, Sandbox, Snapshot};

/// How many ended sandboxes are remembered.
const MAX_ENDED: usize = 10_000;

/// Bounds the work of one entry. The leader proposes another while deadlines remain.
const MAX_EXPIRED_AT_ONCE: usize = 1000;

impl Entry<'_> {
    pub(super) fn create(
        &mut self,
        child: Child,
        template: TemplateName,
        snapshot: SnapshotId,
        spec: Arc<Spec>,
        started_at: UnixMillis,
        deadline: UnixMillis,
    ) -> Result<(), Rejection> {
        if self.catalog.is_born(&child.id, child.token)? {
            return Ok(());
        }
        let mut builds = self.catalog.builds_of(&template)?;
        let Some(source) = builds.find(|build| build.id == snapshot) else {
            return Err(Rejection::Overtaken(child.worker));
        };
        drop(builds);
        let shape = source.shape;
        self.check_room(source, [&child.worker])?;
        let Child { id, token, worker } = child;
        self.start(Sandbox {
            id,
            template,
            parent: None,
            state: crate::State::Running,
            checkpoints: Vec::new(),
            setback: None,
            made_by: None,
            last_request: 0,
            snapshot,
            shape,
            spec,
            token,
            worker,
            epoch: Epoch::FIRST,
            started_at,
            deadline,
        });
        Ok(())
    }

    pub(super) fn fork(
        &mut self,
        parent: &SandboxId,
        id: SnapshotId,
        children: Vec<Child>,
        started_at: UnixMillis,
        deadline: UnixMillis,
    ) -> Result<(), Rejection> {
        let Some(first) = children.first().filter(|_| children.len() <= MAX_FORK_WIDTH) else {
            return Err(Rejection::ForkWidth(children.len()));
        };
        if self.catalog.has_forked(id, &first.id) {
            return Ok(());
        }
        if self.catalog.snapshot(id).is_some() {
            return Err(Rejection::IdTaken(id.to_string()));
        }
        let mut ids = BTreeSet::new();
        if let Some(child) =
            children.iter().find(|c| self.catalog.knows(&c.id) || !ids.insert(&c.id))
        {
            return Err(Rejection::IdTaken(child.id.to_string()));
        }
        let (parent, ancestor) = self.catalog.forkable(parent)?;
        let publish = children.iter().any(|child| child.worker != parent.worker);
        let snapshot = Snapshot {
            id,
            origin: parent.worker.clone(),
            pending: Some(Pending { source: parent.id.clone(), epoch: parent.epoch, publish }),
            ..ancestor.clone()
        };
        self.check_room(&snapshot, children.iter().map(|child| &child.worker))?;

        let model = Sandbox {
            parent: Some(parent.id.clone()),
            snapshot: id,
            epoch: Epoch::FIRST,
            started_at,
            deadline,
            ..parent.clone()
        };
        self.reassign(&snapshot.origin);
        self.put(Row::Snapshot(snapshot));
        for Child { id, token, worker } in children {
            self.start(Sandbox { id, token, worker, ..model.clone() });
        }
        Ok(())
    }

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
        self.check_room(snapshot, [&worker])?;
        let sandbox = sandbox.clone();
        self.reassign(&sandbox.worker);
        self.start(Sandbox { worker, epoch: epoch.next(), ..sandbox });
        Ok(())
    }

    pub(super) fn set_deadline(
        &mut self,
        id: &SandboxId,
        deadline: UnixMillis,
        only_later: bool,
    ) -> Result<(), Rejection> {
        let sandbox = self.catalog.sandbox(id)?;
        if deadline > sandbox.deadline || (deadline < sandbox.deadline && !only_later) {
            self.put(Row::Sandbox(Sandbox { deadline, ..sandbox.clone() }));
        }
        Ok(())
    }

    pub(super) fn end_on_request(
        &mut self,
        id: &SandboxId,
        epoch: Option<Epoch>,
        reason: EndReason,
    ) -> Result<(), Rejection> {
        // A repeat is recognised by the reason as it was stored.
        let reason = reason.shortened();
        match self.catalog.sandbox(id) {
            Err(Rejection::Ended { reason: earlier, .. }) if earlier == reason => Ok(()),
            Err(rejection) => Err(rejection),
            Ok(sandbox) if epoch.is_some_and(|epoch| epoch != sandbox.epoch) => {
                Err(Rejection::StaleEpoch(id.clone()))
            }
            Ok(_) => {
                self.end(id, reason);
                Ok(())
            }
        }
    }

    pub(super) fn expire(&mut self, now: UnixMillis) {
        let due: Vec<_> = (self.catalog.by_deadline.iter())
            .take_while(|(deadline, _)| *deadline <= now)
            .take(MAX_EXPIRED_AT_ONCE)
            .map(|(_, id)| id.clone())
            .collect();
        for id in &due {
            self.end(id, EndReason::TimedOut);
        }
    }

    pub(super) fn end(&mut self, id: &SandboxId, reason: EndReason) {
        let Ok(sandbox) = self.catalog.sandbox(id).cloned() else { return };
        self.reassign(&sandbox.worker);
        self.delete(Key::Sandbox(id.clone()));
        self.put(Row::Ended(Ended {
            id: id.clone(),
            reason,
            revision: self.revision,
            parent: sandbox.parent.clone(),
        }));
        if self.catalog.ended.len() > MAX_ENDED
            && let Some((_, oldest)) = self.catalog.by_end.first()
        {
            self.delete(Key::Ended(oldest.clone()));
        }
        self.release(sandbox.snapshot, &sandbox.template);
    }

    fn start(&mut self, sandbox: Sandbox) {
        self.reassign(&sandbox.worker);
        self.put(Row::Sandbox(sandbox));
    }

    /// The leader planned on an older catalog, so what it relied on is checked again.
    fn check_room<'w>(
        &self,
        snapshot: &Snapshot,
        workers: impl IntoIterator<Item = &'w WorkerName>,
    ) -> Result<(), Rejection> {
        let mut reserved = BTreeMap::new();
        for name in workers {
            let reserved = reserved.entry(name).or_insert_with(|| self.catalog.reserved_on(name));
            *reserved = reserved.plus(snapshot.shape);
            let fits = self.catalog.worker(name).is_some_and(|worker| {
                !worker.silent
                    && worker.offer.compat == snapshot.compat
                    && reserved.fits_in(worker.offer.capacity)
            });
            if !fits {
                return Err(Rejection::Overtaken(name.clone()));
            }
        }
        Ok(())
    }
}
