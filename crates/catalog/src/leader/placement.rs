//! Chooses workers for new runs.
//!
//! A choice is made among a few workers, so it takes no longer in a large region than in a small
//! one, and requests that are planned together do not all pick the same worker.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use forkyard_model::{Placement, Resources, SandboxId, WorkerName};

use crate::{Planner, Rejection, Snapshot, Worker};

/// A worker that has all of a snapshot cached beats one that is emptier by up to this much, in
/// thousandths of its capacity.
const CACHE_BONUS: u64 = 250;

/// How many workers with room are compared, if there are that many.
const SAMPLE: usize = 16;
/// The workers of this many sandboxes that use a snapshot are always among those compared.
const USERS_SAMPLED: usize = 4;

/// What a request asks of placement.
pub(crate) struct Search<'a> {
    /// The sandbox's id decides which workers are compared.
    pub sandbox: &'a SandboxId,
    pub runs: usize,
    pub placement: Placement,
    /// The worker that `placement` is relative to, if not the worker that made the snapshot.
    pub home: Option<&'a WorkerName>,
    pub avoid: Option<&'a WorkerName>,
}

impl<'a> Search<'a> {
    pub fn for_one(sandbox: &'a SandboxId, placement: Placement) -> Self {
        Self { sandbox, runs: 1, placement, home: None, avoid: None }
    }

    fn admits(&self, worker: &WorkerName, build: &Snapshot) -> bool {
        let is_home = worker == self.home.unwrap_or(&build.origin);
        Some(worker) != self.avoid
            && match self.placement {
                Placement::SameHost => is_home,
                Placement::OtherHost => !is_home,
                Placement::Auto | Placement::Spread => true,
            }
    }
}

impl<'a> Planner<'a> {
    /// Gathers workers that could run one of `builds`: first those most likely to have it cached,
    /// and then others until enough of them have room. The result lacks room only if the region
    /// does.
    pub(crate) fn candidates(self, builds: &'a [Snapshot], search: Search<'a>) -> Candidates<'a> {
        let users = builds.iter().flat_map(|b| self.catalog.users_of(b.id).take(USERS_SAMPLED));
        let preferred = (search.home.into_iter())
            .chain(builds.iter().map(|build| &build.origin))
            .chain(users.map(|user| &user.worker));
        let worker_names = match search.placement {
            Placement::SameHost => &[][..],
            _ => &self.catalog.index.worker_names,
        };
        let mix = |hash: usize, byte: u8| hash.wrapping_mul(31).wrapping_add(byte.into());
        let first = search.sandbox.as_str().bytes().fold(0, mix) % worker_names.len().max(1);

        let mut candidates = BTreeMap::new();
        let mut with_room = 0;
        for name in preferred.chain(&worker_names[first..]).chain(&worker_names[..first]) {
            if with_room >= SAMPLE.max(search.runs) {
                break;
            }
            if let Some(worker) = self.catalog.worker(name)
                && let Some(build) = worker.offer.choose(builds)
                && search.admits(name, build)
                && self.leases.takes_work(worker, self.term_age)
                && !candidates.contains_key(name)
            {
                let candidate = self.candidate(worker, build);
                with_room += usize::from(candidate.fits());
                candidates.insert(name, candidate);
            }
        }
        Candidates { candidates: candidates.into_values().collect(), planner: self, builds }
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

pub(crate) struct Candidate<'a> {
    worker: &'a Worker,
    snapshot: &'a Snapshot,
    reserved: Resources,
    cache_bonus: u64,
    /// How many sandboxes this request has put on the worker so far.
    pub(crate) taken: usize,
}

impl Candidate<'_> {
    pub(crate) fn name(&self) -> &WorkerName {
        &self.worker.offer.name
    }

    fn fits(&self) -> bool {
        self.reserved.plus(self.snapshot.shape).fits_in(self.worker.offer.capacity)
    }

    /// The free share of the worker's memory or CPU, whichever is scarcer, in thousandths.
    pub(crate) fn headroom(&self) -> u64 {
        let capacity = self.worker.offer.capacity;
        let free = |used: u64, all: u64| all.saturating_sub(used).saturating_mul(1000) / all.max(1);
        free(self.reserved.memory_mib, capacity.memory_mib)
            .min(free(self.reserved.vcpus, capacity.vcpus))
    }

    pub(crate) fn score(&self) -> u64 {
        self.headroom() + self.cache_bonus
    }

    pub(crate) fn score_if_cached(&self) -> u64 {
        self.headroom() + CACHE_BONUS
    }
}

pub(crate) struct Candidates<'a> {
    candidates: Vec<Candidate<'a>>,
    planner: Planner<'a>,
    builds: &'a [Snapshot],
}

impl<'a> Candidates<'a> {
    /// Counts the room of one run on `worker` as free, because the new run replaces that run.
    pub(crate) fn vacate(&mut self, worker: &WorkerName) {
        for candidate in self.candidates.iter_mut().filter(|c| c.name() == worker) {
            candidate.reserved = candidate.reserved.minus(candidate.snapshot.shape);
        }
    }

    /// Reserves room on the candidate that ranks highest. A tie goes to the first name.
    pub(crate) fn take<R: Ord>(
        &mut self,
        rank: impl Fn(&Candidate<'a>) -> R,
    ) -> Result<WorkerName, Rejection> {
        let with_room = self.candidates.iter_mut().filter(|candidate| candidate.fits());
        let Some(best) = with_room.min_by_key(|candidate| Reverse(rank(candidate))) else {
            return Err(Rejection::NoCapacity(self.explain()));
        };
        best.reserved = best.reserved.plus(best.snapshot.shape);
        best.taken += 1;
        Ok(best.name().clone())
    }

    fn explain(&self) -> String {
        if let Some(candidate) = self.candidates.first() {
            let shape = candidate.snapshot.shape;
            let room: usize = self.candidates.iter().map(|candidate| candidate.taken).sum();
            return format!(
                "the eligible workers have room for {room} more sandboxes of {} MiB and {} vCPU; \
                 kill or pause some, add a worker, or raise `memory_mib` and `vcpus` in a worker's config",
                shape.memory_mib, shape.vcpus
            );
        }
        let Planner { catalog, leases, term_age, .. } = self.planner;
        let mut live = catalog.workers().filter(|w| leases.takes_work(w, term_age)).peekable();
        let refusing = catalog.workers().filter(|w| leases.is_answering(w, term_age));
        let mut refusing = refusing.filter_map(|worker| {
            let why = worker.draining.map(|_| "it is draining").or(leases.refusal(worker))?;
            Some(format!("worker {} takes no work: {why}", worker.offer.name))
        });
        if let Some(why) = refusing.next() {
            format!("no worker that suits the request takes work ({why}); try later, or add one")
        } else if live.peek().is_none() {
            "no worker is answering; start one".into()
        } else if !live.any(|worker| worker.offer.choose(self.builds).is_some()) {
            let kinds: Vec<_> = self.builds.iter().map(|build| build.compat.to_string()).collect();
            let shortfall = catalog.workers().find_map(|Worker { offer, .. }| {
                let shortfall = offer.shortfall(&self.builds.last()?.compat)?;
                Some(format!(", and worker {} {shortfall}", offer.name))
            });
            let kinds = kinds.join(" or ");
            let shortfall = shortfall.unwrap_or_default();
            format!("the snapshot needs a worker with {kinds}{shortfall}; start one")
        } else {
            "no answering worker suits the placement that was asked for; add a worker or leave the \
             placement out"
                .into()
        }
    }
}
