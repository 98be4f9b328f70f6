//! Chooses workers for new runs.
//!
//! A choice is made among a few workers, so it takes no longer in a large region than in a small
//! one, and requests that are planned together do not all pick the same worker.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use forkyard_model::{Placement, Resources, SandboxId, Shape, WorkerName};

use crate::{MemoryReport, Planner, Rejection, Snapshot, Worker, expected_bytes};

/// A worker that has all of a snapshot cached beats one that is emptier by up to this much, in
/// thousandths of its capacity.
const CACHE_BONUS: u64 = 250;

/// How many workers with room are compared, if there are that many.
const SAMPLE: usize = 16;
/// The workers of this many sandboxes that use a snapshot are always among those compared.
const USERS_SAMPLED: usize = 4;

/// The format level at which gateways know [`Rejection::NoSuitableWorker`].
const NO_SUITABLE_WORKER_LEVEL: u32 = 2;

const NOT_AS_PLACED: &str = "no answering worker suits the placement that was asked for; add a worker or leave the \
     placement out";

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

    /// The one of `builds` that `worker` would run, if the placement allows that worker.
    pub(super) fn build_for<'b>(
        &self,
        worker: &Worker,
        builds: &'b [Snapshot],
    ) -> Option<&'b Snapshot> {
        worker.offer.choose(builds).filter(|build| self.admits(&worker.offer.name, build))
    }

    fn admits(&self, worker: &WorkerName, build: &Snapshot) -> bool {
        let is_home = worker == self.home.unwrap_or(&build.origin);
        match self.placement {
            Placement::SameHost => is_home,
            Placement::OtherHost => !is_home,
            Placement::Auto | Placement::Spread => true,
        }
    }
}

impl Snapshot {
    /// Whether a run of this snapshot fits wherever a run of `other` does.
    pub(super) fn needs_the_same_as(&self, other: &Self) -> bool {
        (self.shape, self.contents, &self.compat) == (other.shape, other.contents, &other.compat)
    }
}

impl<'a> Planner<'a> {
    /// Whether waiting could give `runs` runs their room: they would fit if every worker were empty
    /// and took work. A region that has no workers is only waiting for its first.
    pub(super) fn could_fit(self, builds: &[Snapshot], search: &Search, runs: usize) -> bool {
        let mut room = 0_u64;
        let completes = |worker: &Worker| {
            let Some(build) = search.build_for(worker, builds) else { return false };
            room =
                room.saturating_add(room_if_empty(worker, self.leases.memory(worker), build.shape));
            room >= runs as u64
        };
        self.catalog.workers().next().is_none() || self.catalog.workers().any(completes)
    }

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
                && let Some(build) = search.build_for(worker, builds)
                && Some(name) != search.avoid
                && self.leases.takes_work(worker, self.term_age)
                && !candidates.contains_key(name)
                && !self.promises.is_some_and(|promises| promises.blocks(worker))
            {
                let candidate = self.candidate(worker, build);
                with_room += usize::from(candidate.fits());
                candidates.insert(name, candidate);
            }
        }
        Candidates { candidates: candidates.into_values().collect(), planner: self, builds, search }
    }

    fn candidate(self, worker: &'a Worker, snapshot: &'a Snapshot) -> Candidate<'a> {
        let layers = snapshot.layers.iter();
        let total = layers.clone().map(|layer| layer.stored_bytes).fold(0, u64::saturating_add);
        let cached = layers.filter(|layer| self.leases.has_cached(worker, layer.id));
        let cached = cached.map(|layer| layer.stored_bytes).fold(0, u64::saturating_add);
        let reserved = self.catalog.reserved_on(&worker.offer.name);
        Candidate {
            worker,
            snapshot,
            reserved: self.promises.map_or(reserved, |it| it.add_to(reserved, &worker.offer.name)),
            memory: self.leases.memory(worker),
            replaces_a_run: false,
            cache_bonus: cached.saturating_mul(CACHE_BONUS) / total.max(1),
            taken: 0,
        }
    }
}

pub(crate) struct Candidate<'a> {
    pub(crate) worker: &'a Worker,
    snapshot: &'a Snapshot,
    reserved: Resources,
    /// Without a report, the worker is judged by its reservations alone.
    memory: Option<&'a MemoryReport>,
    /// Whether the new run gets the memory of a run that it ends.
    replaces_a_run: bool,
    cache_bonus: u64,
    /// How many sandboxes this request has put on the worker so far.
    pub(crate) taken: usize,
}

impl Candidate<'_> {
    pub(crate) fn name(&self) -> &WorkerName {
        &self.worker.offer.name
    }

    fn reserve(&mut self) -> (WorkerName, Shape) {
        self.reserved = self.reserved.plus(self.snapshot.shape);
        self.taken += 1;
        (self.name().clone(), self.snapshot.shape)
    }

    fn fits(&self) -> bool {
        let shape = self.snapshot.shape;
        let reserved = self.reserved.plus(shape);
        let has_memory = |report: &MemoryReport| {
            is_within_budget(shape, report) && report.room_with(reserved).is_some()
        };
        reserved.fits_in(self.worker.offer.capacity)
            && (self.replaces_a_run || self.memory.is_none_or(has_memory))
    }

    /// The free share of whichever is scarcest on the worker, in thousandths: its memory or its CPU
    /// by reservation, or its memory by use.
    pub(crate) fn headroom(&self) -> u64 {
        let capacity = self.worker.offer.capacity;
        let share = |part: u64, all: u64| part.saturating_mul(1000) / all.max(1);
        let unreserved = |used: u64, all: u64| share(all.saturating_sub(used), all);
        // Use counts once under half the budget is left, so noise does not decide between workers
        // that both have plenty.
        let by_use = self.memory.map_or(u64::MAX, |report| {
            share(report.room_with(self.reserved).unwrap_or(0), report.totals.budget_bytes / 2)
        });
        unreserved(self.reserved.memory_mib, capacity.memory_mib)
            .min(unreserved(self.reserved.vcpus, capacity.vcpus))
            .min(by_use)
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
    search: Search<'a>,
}

impl<'a> Candidates<'a> {
    /// Counts the room of one run on `worker` as free, because the new run replaces that run.
    pub(crate) fn vacate(&mut self, worker: &WorkerName) {
        for candidate in self.candidates.iter_mut().filter(|c| c.name() == worker) {
            candidate.reserved = candidate.reserved.minus(candidate.snapshot.shape);
            candidate.replaces_a_run = true;
        }
    }

    /// Reserves room on the candidate that ranks highest. A tie goes to the first name.
    pub(crate) fn take<R: Ord>(
        &mut self,
        rank: impl Fn(&Candidate<'a>) -> R,
    ) -> Result<WorkerName, Rejection> {
        let with_room = self.candidates.iter_mut().filter(|candidate| candidate.fits());
        let Some(best) = with_room.min_by_key(|candidate| Reverse(rank(candidate))) else {
            return Err(self.rejection());
        };
        let run = best.reserve();
        if let Some(promises) = self.planner.promises {
            promises.placed.borrow_mut().push(run);
        }
        Ok(best.name().clone())
    }

    /// Reserves room on the emptiest candidate that has any. If none has, this overbooks the
    /// emptiest that is large enough, so that room gathers there.
    pub(super) fn take_or_overbook(&mut self) -> Option<(WorkerName, Shape)> {
        let candidates = self.candidates.iter_mut();
        let large_enough =
            candidates.filter(|it| room_if_empty(it.worker, it.memory, it.snapshot.shape) > 0);
        large_enough.min_by_key(|it| Reverse((it.fits(), it.headroom()))).map(Candidate::reserve)
    }

    /// Why no candidate has room, and whether waiting could help.
    fn rejection(&self) -> Rejection {
        match self.explain_unsuitable() {
            Some(why) if self.planner.catalog.level() >= NO_SUITABLE_WORKER_LEVEL => {
                Rejection::NoSuitableWorker(why)
            }
            Some(why) => Rejection::NoCapacity(why),
            None => Rejection::NoCapacity(self.explain_full()),
        }
    }

    /// Why none of the region's workers could take one run even if it were empty and answering.
    fn explain_unsuitable(&self) -> Option<String> {
        let Self { planner, builds, search, .. } = self;
        if planner.could_fit(builds, search, 1) {
            return None;
        }
        if planner.catalog.workers().all(|it| it.offer.choose(*builds).is_none()) {
            return Some(self.explain_kind());
        }
        let placed = planner.catalog.workers().find_map(|it| search.build_for(it, builds));
        let Some(build) = placed else { return Some(NOT_AS_PLACED.into()) };
        let Shape { memory_mib, vcpus, .. } = build.shape;
        Some(format!(
            "no worker is large enough for a sandbox of {memory_mib} MiB and {vcpus} vCPU; use a \
                 smaller size, or add a worker whose memory budget, `memory_mib` and `vcpus` allow it"
        ))
    }

    fn explain_full(&self) -> String {
        if let Some(candidate) = self.candidates.first() {
            let shape = candidate.snapshot.shape;
            let room: usize = self.candidates.iter().map(|candidate| candidate.taken).sum();
            let cure = match candidate.reserved.plus(shape).fits_in(candidate.worker.offer.capacity)
            {
                true => "their memory is in use, so kill or pause some, or add a worker",
                false => {
                    "kill or pause some, add a worker, or raise `memory_overcommit`, `memory_mib` or \
                     `vcpus` in a worker's config"
                }
            };
            return format!(
                "the eligible workers have room for {room} more sandboxes of {} MiB and {} vCPU; {cure}",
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
            self.explain_kind()
        } else {
            NOT_AS_PLACED.into()
        }
    }

    fn explain_kind(&self) -> String {
        let kinds: Vec<_> = self.builds.iter().map(|build| build.compat.to_string()).collect();
        let shortfall = self.planner.catalog.workers().find_map(|Worker { offer, .. }| {
            let shortfall = offer.shortfall(&self.builds.last()?.compat)?;
            Some(format!(", and worker {} {shortfall}", offer.name))
        });
        let kinds = kinds.join(" or ");
        let shortfall = shortfall.unwrap_or_default();
        format!("the snapshot needs a worker with {kinds}{shortfall}; start one")
    }
}

/// How many runs of this shape a worker would have room for if all its sandboxes ended.
fn room_if_empty(worker: &Worker, memory: Option<&MemoryReport>, shape: Shape) -> u64 {
    let each = Resources::default().plus(shape);
    let capacity = worker.offer.capacity;
    let by_use = memory.map_or(u64::MAX, |report| match is_within_budget(shape, report) {
        true => report.totals.budget_bytes / expected_bytes(each).max(1),
        false => 0,
    });
    (capacity.vcpus / each.vcpus.max(1))
        .min(capacity.memory_mib / each.memory_mib.max(1))
        .min(by_use)
}

/// A guest that is larger than its worker's whole budget could never have its memory at once.
fn is_within_budget(shape: Shape, report: &MemoryReport) -> bool {
    shape.memory_bytes() <= report.totals.budget_bytes
}
