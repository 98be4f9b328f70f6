//! Chooses workers for new runs, and turns requests into commands.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use forkyard_model::limits::MAX_FORK_WIDTH;
use forkyard_model::{
    Epoch, Placement, Resources, SandboxId, SnapshotId, SnapshotName, Spec, TemplateName,
    TokenDigest, UnixMillis, WorkerName,
};
use serde::{Deserialize, Serialize};

use crate::{Catalog, Child, Command, Leases, Rejection, Snapshot, Worker};

/// A worker that has all of a snapshot cached beats one that is emptier by up to this much, in
/// thousandths of its capacity.
const CACHE_BONUS: u64 = 250;

/// The identity of a sandbox that is yet to be placed. The requester chooses it, so that a
/// repeated request is recognised.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Newborn {
    pub id: SandboxId,
    pub token: TokenDigest,
    /// Laid over what it would otherwise have.
    pub metadata: BTreeMap<String, String>,
    pub env: BTreeMap<String, String>,
}

/// What a fork starts from.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Source {
    /// Running, or paused, which it stays.
    Sandbox(SandboxId),
    /// The name of a template, or the name or id of a kept snapshot.
    Named(SnapshotName),
}

/// All that the leader knows at one moment.
#[derive(Clone, Copy)]
pub struct Planner<'a> {
    pub catalog: &'a Catalog,
    pub leases: &'a Leases,
    /// On the leases' clock.
    pub term_age: Duration,
    pub now: UnixMillis,
}

impl<'a> Planner<'a> {
    pub fn create(
        self,
        Newborn { id, token, .. }: Newborn,
        template: &TemplateName,
        spec: Arc<Spec>,
        lifetime: Duration,
        placement: Placement,
    ) -> Result<Command, Rejection> {
        let builds: Vec<_> = self.catalog.builds_of(template)?.collect();
        let mut field =
            self.field(&builds, |worker, build| admits(placement, worker, &build.origin));
        let (worker, snapshot) = field.take(|c| match placement {
            Placement::Spread => c.headroom(),
            _ => c.score(),
        })?;
        Ok(Command::Create {
            child: Child { id, token, worker },
            template: template.clone(),
            snapshot,
            spec,
            now: self.now,
            deadline: self.now + lifetime,
        })
    }

    pub fn fork(
        self,
        parent: &SandboxId,
        snapshot: SnapshotId,
        children: Vec<Newborn>,
        lifetime: Duration,
        placement: Placement,
    ) -> Result<Command, Rejection> {
        if !(1..=MAX_FORK_WIDTH).contains(&children.len()) {
            return Err(Rejection::ForkWidth(children.len()));
        }
        let (parent, ancestor) = self.catalog.forkable(parent)?;
        let home = &parent.worker;
        let mut field = self.field(&[ancestor], |worker, _| admits(placement, worker, home));
        let children = children.into_iter().map(|Newborn { id, token, .. }| {
            let (worker, _) = match placement {
                Placement::Spread => field.take(|c| (Reverse(c.taken), c.headroom()))?,
                // Siblings on one worker share their memory and fetch it once.
                _ => field.take(|c| (c.worker.offer.name == *home, c.taken > 0, c.score()))?,
            };
            Ok(Child { id, token, worker })
        });
        Ok(Command::Fork {
            parent: parent.id.clone(),
            snapshot,
            children: children.collect::<Result<_, _>>()?,
            now: self.now,
            deadline: self.now + lifetime,
        })
    }

    /// Moves a run that its worker has not started. `placement` is what its request asked for.
    pub fn replace(
        self,
        id: &SandboxId,
        epoch: Epoch,
        placement: Placement,
    ) -> Result<Command, Rejection> {
        let (sandbox, snapshot) = self.catalog.movable(id, epoch)?;
        let mut field = self.field(&[snapshot], |worker, _| {
            *worker != sandbox.worker && admits(placement, worker, &snapshot.origin)
        });
        let (worker, _) = field.take(Candidate::score)?;
        Ok(Command::Replace { id: id.clone(), epoch, worker })
    }

    /// The workers that could run one of `builds`. Each stage that leaves none explains why.
    fn field(
        self,
        builds: &[&'a Snapshot],
        allowed: impl Fn(&WorkerName, &Snapshot) -> bool,
    ) -> Field<'a> {
        let live = self.catalog.workers().filter(|w| self.leases.takes_work(w, self.term_age));
        let live: Vec<_> = live.collect();
        let build_for = |w: &Worker| builds.iter().copied().find(|b| b.compat == w.offer.compat);
        let compatible: Vec<_> = live.iter().filter_map(|w| Some((*w, build_for(w)?))).collect();
        let candidates: Vec<_> = (compatible.iter())
            .filter(|(worker, build)| allowed(&worker.offer.name, build))
            .map(|(worker, build)| self.candidate(worker, build))
            .collect();
        let shortage = if live.is_empty() {
            Shortage::NoWorker
        } else if compatible.is_empty() {
            Shortage::NoneCompatible(builds.iter().map(|b| b.compat.to_string()).collect())
        } else {
            Shortage::NoneAllowed
        };
        Field { candidates, shortage }
    }

    fn candidate(self, worker: &'a Worker, snapshot: &'a Snapshot) -> Candidate<'a> {
        let layers = snapshot.layers.iter();
        let total = layers.clone().map(|layer| layer.stored_bytes).fold(0, u64::saturating_add);
        let cached = layers.filter(|layer| self.leases.has_cached(worker, layer.id));
        let cached = cached.map(|layer| layer.stored_bytes).fold(0, u64::saturating_add);
        Candidate {
            worker,
            snapshot,
            reserved: self.catalog.reserved_on(&worker.offer.name),
            cache_bonus: cached.saturating_mul(CACHE_BONUS) / total.max(1),
            taken: 0,
        }
    }
}

fn admits(placement: Placement, worker: &WorkerName, home: &WorkerName) -> bool {
    match placement {
        Placement::SameHost => worker == home,
        Placement::OtherHost => worker != home,
        Placement::Auto | Placement::Spread => true,
    }
}

struct Candidate<'a> {
    worker: &'a Worker,
    snapshot: &'a Snapshot,
    reserved: Resources,
    cache_bonus: u64,
    /// How many sandboxes this request has put here so far.
    taken: usize,
}

impl Candidate<'_> {
    fn fits(&self) -> bool {
        self.reserved.plus(self.snapshot.shape).fits_in(self.worker.offer.capacity)
    }

    /// The thousandths that are free of whichever is scarcer, memory or CPU.
    fn headroom(&self) -> u64 {
        let capacity = self.worker.offer.capacity;
        let free = |used: u64, all: u64| all.saturating_sub(used).saturating_mul(1000) / all.max(1);
        free(self.reserved.memory_mib, capacity.memory_mib)
            .min(free(self.reserved.vcpus, capacity.vcpus))
    }

    fn score(&self) -> u64 {
        self.headroom() + self.cache_bonus
    }
}

/// Why there is no candidate, should there be none.
enum Shortage {
    NoWorker,
    NoneCompatible(Vec<String>),
    NoneAllowed,
}

struct Field<'a> {
    candidates: Vec<Candidate<'a>>,
    shortage: Shortage,
}

impl<'a> Field<'a> {
    /// Reserves room on the candidate that ranks highest. A tie goes to the first name.
    fn take<R: Ord>(
        &mut self,
        rank: impl Fn(&Candidate<'a>) -> R,
    ) -> Result<(WorkerName, SnapshotId), Rejection> {
        let roomy = self.candidates.iter_mut().filter(|candidate| candidate.fits());
        let Some(best) = roomy.min_by_key(|candidate| Reverse(rank(candidate))) else {
            return Err(Rejection::NoCapacity(self.explain()));
        };
        best.reserved = best.reserved.plus(best.snapshot.shape);
        best.taken += 1;
        Ok((best.worker.offer.name.clone(), best.snapshot.id))
    }

    fn explain(&self) -> String {
        if let Some(candidate) = self.candidates.first() {
            let shape = candidate.snapshot.shape;
            let room: usize = self.candidates.iter().map(|candidate| candidate.taken).sum();
            return format!(
                "the eligible workers have room for {room} more sandboxes of {} MiB and {} vCPU; \
                 kill some, add a worker, or raise `memory_mib` and `vcpus` in a worker's config",
                shape.memory_mib, shape.vcpus
            );
        }
        match &self.shortage {
            Shortage::NoWorker => "no worker is answering; start one".into(),
            Shortage::NoneCompatible(kinds) => {
                format!("the snapshot needs a worker with {}; start one", kinds.join(" or "))
            }
            Shortage::NoneAllowed => {
                "no answering worker suits the placement that was asked for; add a worker or \
                 leave the placement out"
                    .into()
            }
        }
    }
}
