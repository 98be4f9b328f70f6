//! Chooses workers for new runs.

use std::cmp::Reverse;

use forkyard_model::{Placement, Resources, WorkerName};

use crate::{Planner, Rejection, Snapshot, Worker};

/// A worker that has all of a snapshot cached beats one that is emptier by up to this much, in
/// thousandths of its capacity.
const CACHE_BONUS: u64 = 250;

impl<'a> Planner<'a> {
    /// The workers that could run one of `builds`. Each stage that leaves none explains why.
    pub(crate) fn field(
        self,
        builds: &'a [Snapshot],
        allowed: impl Fn(&WorkerName, &Snapshot) -> bool,
    ) -> Field<'a> {
        let live = self.catalog.workers().filter(|w| self.leases.takes_work(w, self.term_age));
        let live: Vec<_> = live.collect();
        let build_for = |w: &Worker| builds.iter().find(|build| build.suits(&w.offer.compat));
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

pub(crate) fn admits(placement: Placement, worker: &WorkerName, home: &WorkerName) -> bool {
    match placement {
        Placement::SameHost => worker == home,
        Placement::OtherHost => worker != home,
        Placement::Auto | Placement::Spread => true,
    }
}

pub(crate) struct Candidate<'a> {
    worker: &'a Worker,
    snapshot: &'a Snapshot,
    reserved: Resources,
    cache_bonus: u64,
    /// How many sandboxes this request has put here so far.
    pub(crate) taken: usize,
}

impl Candidate<'_> {
    pub(crate) fn name(&self) -> &WorkerName {
        &self.worker.offer.name
    }

    fn fits(&self) -> bool {
        self.reserved.plus(self.snapshot.shape).fits_in(self.worker.offer.capacity)
    }

    /// The thousandths that are free of whichever is scarcer, memory or CPU.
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

/// Why there is no candidate, should there be none.
enum Shortage {
    NoWorker,
    NoneCompatible(Vec<String>),
    NoneAllowed,
}

pub(crate) struct Field<'a> {
    candidates: Vec<Candidate<'a>>,
    shortage: Shortage,
}

impl<'a> Field<'a> {
    /// Counts as free the room of one run on `worker`, which the new run takes the place of.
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
        let roomy = self.candidates.iter_mut().filter(|candidate| candidate.fits());
        let Some(best) = roomy.min_by_key(|candidate| Reverse(rank(candidate))) else {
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
