//! The workers' leases, and the verdicts that the leader draws from them.
//!
//! The leader alone owns this state, in its memory and outside the log. It is lost with the
//! leader's term, and the next leader counts every lease from the start of its own term.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use forkyard_model::limits::MAX_REPORTED_LAYERS;
use forkyard_model::{Incarnation, LayerId, Revision, UnixMillis, WorkerName};
use serde::{Deserialize, Serialize};

use crate::{Catalog, Command, MAX_NAMED_TO_MOVE, MemoryReport, Rejection, Worker};

/// How long a worker may be quiet before it is found silent.
pub const LEASE: Duration = Duration::from_secs(10);
pub const RENEW_EVERY: Duration = Duration::from_secs(1);

/// How long after a worker's lease has ended its runs may be restored elsewhere. The margin allows
/// for a worker's clock that runs at two thirds of the leader's speed.
pub const MARGIN: Duration = Duration::from_secs(5);

/// A worker this quiet is passed over for new work well before any verdict.
const LATE: Duration = Duration::from_secs(4);

/// When at least this many workers lapse together, and they are most of the region, the likelier
/// fault is the leader's own network.
const MASS_SILENCE: usize = 3;

/// The answer to a renewal.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lease {
    /// The lease is not granted while the worker is on record as silent, since a write-off may be
    /// on its way.
    pub granted: bool,
    /// The revision of the worker's assignment. Runs may have been failed over before it, so the
    /// lease counts only once the worker has come that far.
    pub revision: Revision,
    /// How many holds the worker has.
    pub holds: usize,
}

/// One term's leases. Times are monotonic, counted from the start of the term, so a new leader
/// gives every worker a full lease of grace.
#[derive(Debug, Default)]
pub struct Leases {
    renewals: BTreeMap<WorkerName, Renewal>,
}

#[derive(Debug)]
struct Renewal {
    incarnation: Incarnation,
    at: Duration,
    cached: BTreeSet<LayerId>,
    refusing: Option<String>,
    memory: Option<MemoryReport>,
    /// Since when the worker's reports have named sandboxes to move.
    short_since: Option<UnixMillis>,
}

impl Leases {
    /// Records a renewal. Call it only for a worker's newest incarnation, or for one that is about
    /// to register. With no `cached`, the layers that the worker last reported stand.
    pub fn renew(
        &mut self,
        worker: WorkerName,
        incarnation: Incarnation,
        cached: Option<&[LayerId]>,
        now: Duration,
    ) {
        let before =
            self.renewals.remove(&worker).filter(|renewal| renewal.incarnation == incarnation);
        let mut renewal = before.unwrap_or(Renewal {
            incarnation,
            at: now,
            cached: BTreeSet::new(),
            refusing: None,
            memory: None,
            short_since: None,
        });
        renewal.at = now;
        if let Some(cached) = cached {
            renewal.cached = cached.iter().copied().take(MAX_REPORTED_LAYERS).collect();
        }
        self.renewals.insert(worker, renewal);
    }

    /// Records the report that came with a renewal which has just been answered.
    pub fn record_memory(
        &mut self,
        worker: &WorkerName,
        mut report: Option<MemoryReport>,
        wall: UnixMillis,
    ) {
        let Some(renewal) = self.renewals.get_mut(worker) else { return };
        report.iter_mut().for_each(|report| report.to_move.truncate(MAX_NAMED_TO_MOVE));
        let is_short = report.as_ref().is_some_and(|report| !report.to_move.is_empty());
        renewal.short_since = is_short.then(|| renewal.short_since.unwrap_or(wall));
        renewal.memory = report;
    }

    /// Answers a renewal. `catalog` must have passed a read-index check since the renewal arrived.
    pub fn grant(
        &mut self,
        catalog: &Catalog,
        name: &WorkerName,
        incarnation: Incarnation,
        cached: Option<&[LayerId]>,
        refusing: Option<String>,
        now: Duration,
    ) -> Result<Lease, Rejection> {
        let worker = catalog.current_worker(name, incarnation)?;
        self.renew(name.clone(), incarnation, cached, now);
        self.renewals.entry(name.clone()).and_modify(|renewal| renewal.refusing = refusing);
        let holds = catalog.holds_of(name);
        Ok(Lease { granted: !worker.silent, revision: worker.revision, holds })
    }

    /// The verdicts that would bring the catalog in line with what has been heard.
    pub fn verdicts(&self, catalog: &Catalog, now: Duration, wall: UnixMillis) -> Vec<Command> {
        let lapsed = |worker: &Worker| self.quiet_for(worker, now) > LEASE;
        let (silent, answering): (Vec<_>, Vec<_>) = catalog.workers().partition(|w| w.silent);
        let mut changed: Vec<_> = answering.iter().copied().filter(|w| lapsed(w)).collect();
        if changed.len() >= MASS_SILENCE && changed.len() * 2 > answering.len() {
            changed.clear();
        }
        changed.extend(silent.iter().filter(|w| self.last_renewal(w).is_some() && !lapsed(w)));
        let verdict = |worker: &Worker| Command::Verdict {
            now: wall,
            worker: worker.offer.name.clone(),
            incarnation: worker.offer.incarnation,
            silent: !worker.silent,
        };
        let write_offs = silent.into_iter().filter(|w| self.is_lost(w, now)).filter_map(|worker| {
            let mut runs = catalog.index.runs_on.get(&worker.offer.name);
            runs.find_map(|id| catalog.sandbox(id).ok()?.fails_over_to())?;
            let judged = worker.judged;
            Some(Command::WriteOff { worker: worker.offer.name.clone(), judged, now: wall })
        });
        changed.into_iter().map(verdict).chain(write_offs).collect()
    }

    /// Whether a worker has been quiet for so long that its fence is surely shut.
    pub(crate) fn is_lost(&self, worker: &Worker, now: Duration) -> bool {
        worker.silent && self.quiet_for(worker, now) > LEASE + MARGIN
    }

    pub(crate) fn is_answering(&self, worker: &Worker, now: Duration) -> bool {
        !worker.silent && self.quiet_for(worker, now) <= LATE
    }

    /// Why a worker wants no more work, if it has said so.
    pub fn refusal(&self, worker: &Worker) -> Option<&str> {
        self.last_renewal(worker)?.refusing.as_deref()
    }

    /// What a worker last said of its memory. One whose pager keeps no budget says nothing.
    pub fn memory(&self, worker: &Worker) -> Option<&MemoryReport> {
        self.last_renewal(worker)?.memory.as_ref()
    }

    pub(crate) fn short_since(&self, worker: &Worker) -> Option<UnixMillis> {
        self.last_renewal(worker)?.short_since
    }

    /// How long ago a worker last renewed its lease, if it has done so with this leader.
    pub fn age(&self, worker: &Worker, now: Duration) -> Option<Duration> {
        self.last_renewal(worker).map(|renewal| now.saturating_sub(renewal.at))
    }

    pub(crate) fn takes_work(&self, worker: &Worker, now: Duration) -> bool {
        self.is_answering(worker, now)
            && worker.draining.is_none()
            && self.refusal(worker).is_none()
    }

    pub(crate) fn has_cached(&self, worker: &Worker, layer: LayerId) -> bool {
        self.last_renewal(worker).is_some_and(|renewal| renewal.cached.contains(&layer))
    }

    fn last_renewal(&self, worker: &Worker) -> Option<&Renewal> {
        let renewal = self.renewals.get(&worker.offer.name);
        renewal.filter(|renewal| renewal.incarnation == worker.offer.incarnation)
    }

    /// How long a worker has been quiet. A renewal by any incarnation counts, so that a worker is
    /// not found silent while it registers.
    fn quiet_for(&self, worker: &Worker, now: Duration) -> Duration {
        let renewal = self.renewals.get(&worker.offer.name);
        now.saturating_sub(renewal.map_or(Duration::ZERO, |renewal| renewal.at))
    }
}
