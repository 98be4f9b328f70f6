//! Turns the requests that need a worker into commands.
//!
//! A plan of `None` means that the catalog has the request's effect already.

use std::cmp::Reverse;
use std::slice;
use std::sync::Arc;
use std::time::Duration;

use forkyard_model::{
    Contents, Epoch, Placement, SandboxId, Size, SnapshotId, SnapshotName, Spec, UnixMillis,
    WorkerName,
};

use crate::leader::placement::{Candidate, Search};
use crate::{
    Catalog, Child, Command, Leases, NewSandbox, Promises, Rejection, Snapshot, Source, VariantId,
};

pub(super) type Plan = Result<Option<Command>, Rejection>;

/// All that the leader knows at one moment.
#[derive(Clone, Copy)]
pub struct Planner<'a> {
    pub catalog: &'a Catalog,
    pub leases: &'a Leases,
    /// The time since the leader's term began, which is the clock of the leases.
    pub term_age: Duration,
    pub now: UnixMillis,
    /// The [`crate::Queue`] sets this for the plans that go through it.
    pub promises: Option<&'a Promises<'a>>,
}

impl Planner<'_> {
    #[expect(clippy::too_many_arguments, reason = "the fields of one request")]
    pub fn create(
        self,
        new_sandbox: &NewSandbox,
        template: &SnapshotName,
        spec: &Arc<Spec>,
        size: Size,
        made_by: Option<u64>,
        lifetime: Duration,
        placement: Placement,
    ) -> Plan {
        if self.catalog.is_created(new_sandbox, made_by)? {
            return Ok(None);
        }
        let resolved = self.catalog.resolve_create_source(&new_sandbox.team, template, spec, size);
        if let Err(Rejection::NoVariant(missing)) = &resolved {
            self.check_could_boot(missing.id, &new_sandbox.id)?;
        }
        let resolved = resolved?;
        resolved.specs(self.catalog, [new_sandbox].into_iter())?;
        let mut candidates =
            self.candidates(&resolved.builds, Search::for_one(&new_sandbox.id, placement));
        let worker = candidates.take(|c| match placement {
            Placement::Spread => c.headroom(),
            _ => c.score(),
        })?;
        Ok(Some(Command::Create {
            child: Child { new_sandbox: new_sandbox.clone(), worker },
            template: template.clone(),
            spec: spec.clone(),
            size,
            made_by,
            now: self.now,
            deadline: self.now + lifetime,
        }))
    }

    /// Refuses a variant that no worker could ever boot, before any gateway begins to make it.
    fn check_could_boot(self, variant: VariantId, sandbox: &SandboxId) -> Result<(), Rejection> {
        let source = self.catalog.snapshot(variant.source).into_iter();
        let disks =
            source.map(|it| Snapshot { shape: variant.shape, ..it.cut_to(Contents::DiskOnly) });
        let disks: Vec<_> = disks.collect();
        let mut candidates = self.candidates(&disks, Search::for_one(sandbox, Placement::Auto));
        match candidates.take(Candidate::score) {
            Err(unsuitable @ Rejection::NoSuitableWorker(_)) => Err(unsuitable),
            _ => Ok(()),
        }
    }

    pub fn fork(
        self,
        source: &Source,
        snapshot: SnapshotId,
        children: &[NewSandbox],
        lifetime: Duration,
        placement: Placement,
    ) -> Plan {
        let first = children.first().ok_or(Rejection::ForkWidth(0))?;
        if self.catalog.has_forked(first) {
            return Ok(None);
        }
        let resolved = self.catalog.resolve_fork_source(&first.team, source)?;
        resolved.specs(self.catalog, children.iter())?;
        let home = resolved.running.map(|parent| &parent.worker);
        let search = Search { runs: children.len(), home, ..Search::for_one(&first.id, placement) };
        let mut candidates = self.candidates(&resolved.builds, search);
        let children = children.iter().map(|new_sandbox| {
            let worker = match placement {
                Placement::Spread => candidates.take(|c| (Reverse(c.taken), c.headroom()))?,
                // Siblings on one worker share their memory and fetch it once.
                _ => candidates.take(|c| (Some(c.name()) == home, c.taken > 0, c.score()))?,
            };
            Ok(Child { new_sandbox: new_sandbox.clone(), worker })
        });
        Ok(Some(Command::Fork {
            source: source.clone(),
            snapshot,
            children: children.collect::<Result<_, Rejection>>()?,
            now: self.now,
            deadline: self.now + lifetime,
        }))
    }

    /// Moves a run that its worker has not started. `placement` is what its request asked for.
    pub fn replace(self, id: &SandboxId, epoch: Epoch, placement: Placement) -> Plan {
        if self.catalog.sandbox(id)?.epoch > epoch {
            return Ok(None);
        }
        let (sandbox, snapshot) = self.catalog.movable(id, epoch)?;
        let search = Search { avoid: Some(&sandbox.worker), ..Search::for_one(id, placement) };
        let mut candidates = self.candidates(slice::from_ref(&snapshot), search);
        let worker = candidates.take(Candidate::score)?;
        Ok(Some(Command::Replace { id: id.clone(), epoch, worker, now: self.now }))
    }

    pub fn resume(
        self,
        id: &SandboxId,
        request: u64,
        contents: Contents,
        size: Size,
        lifetime: Duration,
        placement: Placement,
    ) -> Plan {
        let (sandbox, snapshot) = self.catalog.with_snapshot(id)?;
        if sandbox.has_seen_request(request) {
            return Ok(None);
        }
        let epoch = sandbox.epoch;
        let now = self.now;
        let deadline = self.now + lifetime;
        let mut shape = None;
        let worker = if self.catalog.settled(id)?.is_paused() {
            let build = self.catalog.at_size(snapshot.cut_to(contents), size)?;
            self.catalog.check_resume_quotas(sandbox, build.shape)?;
            shape = Some(build.shape).filter(|shape| *shape != sandbox.shape);
            let home = &snapshot.origin;
            let builds = [build];
            let mut candidates = self.candidates(&builds, Search::for_one(id, placement));
            candidates.take(|c| match placement {
                Placement::Spread => c.headroom(),
                // The worker that paused the sandbox may not have reported yet that it has those
                // layers cached.
                _ if c.name() == home => c.score_if_cached() + 1,
                _ => c.score(),
            })?
        } else if deadline > sandbox.deadline {
            sandbox.worker.clone()
        } else {
            return Ok(None);
        };
        Ok(Some(Command::Resume {
            id: id.clone(),
            epoch,
            request,
            worker,
            contents,
            shape,
            now,
            deadline,
        }))
    }

    pub fn remove_worker(self, name: &WorkerName) -> Plan {
        let Some(worker) = self.catalog.worker(name) else { return Ok(None) };
        self.catalog.check_removable(worker, self.leases.is_lost(worker, self.term_age))?;
        Ok(Some(Command::RemoveWorker {
            worker: name.clone(),
            judged: worker.judged,
            now: self.now,
        }))
    }

    /// Plans a rollback to the snapshot `to` or, with no `to`, to the last checkpoint.
    pub fn rollback(
        self,
        id: &SandboxId,
        request: u64,
        to: Option<&SnapshotName>,
        lifetime: Duration,
    ) -> Plan {
        if self.catalog.sandbox(id)?.has_seen_request(request) {
            return Ok(None);
        }
        let sandbox = self.catalog.settled(id)?;
        let to = match (to, sandbox.checkpoints.last()) {
            (None, None) => return Err(Rejection::NoCheckpoint(id.clone())),
            (None, Some(last)) => last.snapshot,
            (Some(name), _) => match name.as_str().parse() {
                Ok(id) => id,
                Err(_) => self.catalog.kept_as(&sandbox.team, name)?.0.id,
            },
        };
        let target = self.catalog.rollback_target(sandbox, to)?;
        self.catalog.check_resume_quotas(sandbox, sandbox.shape)?;
        // On a worker that is cut off, the old run would go on serving any gateway that has not
        // heard of the rollback.
        let worker = self.catalog.worker(&sandbox.worker);
        let is_cut_off = worker.is_none_or(|it| !self.leases.is_answering(it, self.term_age));
        if is_cut_off && !sandbox.is_paused() && target.pending.is_none() {
            return Err(Rejection::WorkerSilent(sandbox.worker.clone()));
        }
        let worker = if target.pending.is_some() {
            sandbox.worker.clone()
        } else {
            let home = (!sandbox.is_paused()).then_some(&sandbox.worker);
            let search = Search { home, ..Search::for_one(id, Placement::Auto) };
            let mut candidates = self.candidates(slice::from_ref(target), search);
            home.inspect(|home| candidates.vacate(home));
            candidates.take(|c| (Some(c.name()) == home, c.score()))?
        };
        let epoch = sandbox.epoch;
        let now = self.now;
        let deadline = self.now + lifetime;
        Ok(Some(Command::Rollback { id: id.clone(), epoch, request, to, worker, now, deadline }))
    }
}
