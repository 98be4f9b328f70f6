//! The room that looks free in the catalog, but that a plan must leave to others.
//!
//! Applying a command checks reservations again, but it cannot check use, which is not in the log,
//! and it knows nothing of who has waited. So the planner is told of these promises, and chooses
//! among the workers that they leave.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::slice;

use forkyard_model::{Placement, Resources, SandboxId, Shape, WorkerName};

use crate::leader::demand::Demand;
use crate::leader::placement::Search;
use crate::{Planner, Snapshot, Worker};

/// The worker and the shape of each run of one plan.
pub(super) type Runs = Vec<(WorkerName, Shape)>;

/// The runs that the leader has planned and whose commits have yet to be answered, by the sandbox
/// that names their request.
pub(super) type ProposedRuns = BTreeMap<SandboxId, Runs>;

#[derive(Default)]
pub struct Promises<'a> {
    reserved: BTreeMap<WorkerName, Resources>,
    /// The waiting requests that have a better right to every worker which they could use.
    pub(super) ahead: Vec<&'a Demand>,
    /// The planner notes here what it places, because a command does not name its runs' shapes.
    pub(super) placed: RefCell<Runs>,
}

impl Promises<'_> {
    pub(super) fn for_proposed(planner: Planner, proposed: &ProposedRuns) -> Self {
        // A run that has been applied is among its worker's reservations already.
        let is_applied = |id| planner.catalog.sandbox(id).is_ok_and(|it| !it.is_paused());
        let unapplied = proposed.iter().filter(|(id, _)| !is_applied(id));
        let mut promises = Self::default();
        unapplied.for_each(|(_, runs)| promises.reserve(runs));
        promises
    }

    /// Also promises a worker to each sandbox in transit, unless none could ever take it.
    pub(super) fn for_proposed_and_moving(planner: Planner, proposed: &ProposedRuns) -> Self {
        let catalog = planner.catalog;
        // Like sandboxes cost one search of the workers, however many have failed over.
        let mut kinds: Vec<(&Snapshot, Search)> = Vec::new();
        for id in catalog.index.in_transit.iter().filter(|id| !proposed.contains_key(id)) {
            let Ok(sandbox) = catalog.sandbox(id) else { continue };
            let snapshot = catalog.snapshot(sandbox.pausing().unwrap_or(sandbox.snapshot));
            let Some(snapshot) = snapshot else { continue };
            match kinds.iter_mut().find(|(other, _)| other.needs_the_same_as(snapshot)) {
                Some((_, search)) => search.runs += 1,
                None => kinds.push((snapshot, Search::for_one(id, Placement::Auto))),
            }
        }
        let mut promises = Self::for_proposed(planner, proposed);
        for (snapshot, search) in kinds {
            let runs = 0..search.runs;
            let mut candidates =
                promises.bind(planner).candidates(slice::from_ref(snapshot), search);
            let runs: Runs = runs.map_while(|_| candidates.take_or_overbook()).collect();
            promises.reserve(&runs);
        }
        promises
    }

    /// Returns a planner that keeps these promises.
    pub(super) fn bind<'p>(&'p self, planner: Planner<'p>) -> Planner<'p> {
        Planner { promises: Some(self), ..planner }
    }

    /// Adds what has been promised on `worker` to `reserved`.
    pub(super) fn add_to(&self, reserved: Resources, worker: &WorkerName) -> Resources {
        let promised = self.reserved.get(worker).copied().unwrap_or_default();
        Resources {
            vcpus: reserved.vcpus.saturating_add(promised.vcpus),
            memory_mib: reserved.memory_mib.saturating_add(promised.memory_mib),
        }
    }

    pub(super) fn blocks(&self, worker: &Worker) -> bool {
        self.ahead.iter().any(|demand| demand.competes_for(&[worker]))
    }

    fn reserve(&mut self, runs: &Runs) {
        for (worker, shape) in runs {
            let reserved = self.reserved.entry(worker.clone()).or_default();
            *reserved = reserved.plus(*shape);
        }
    }
}
