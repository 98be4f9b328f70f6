//! Counts the runs that the leader has planned and not yet applied against each worker's memory.
//!
//! Applying a command checks reservations again, but cannot check use, which is not in the log. So
//! without this count, the plans of a burst would all take the same memory, and the worker would
//! fail the starts that should have waited.

use forkyard_model::{Resources, SandboxId, Shape, WorkerName};

use crate::leader::demand::{Demand, placed_on};
use crate::{Command, Planner, Rejection, RoomRequest};

#[derive(Default)]
pub struct ProposedRuns(Vec<ProposedRun>);

struct ProposedRun {
    /// The sandbox that names the run's request.
    request: SandboxId,
    worker: WorkerName,
    shape: Shape,
}

impl ProposedRuns {
    /// Records the runs of `command`, the plan for `request`, if they fit beside those of other plans.
    pub fn add(
        &mut self,
        planner: Planner,
        request: &RoomRequest,
        command: &Command,
    ) -> Result<(), Rejection> {
        self.remove(&request.sandbox);
        let Some(demand) = Demand::of(request, planner) else { return Ok(()) };
        let run = |worker: &WorkerName| ProposedRun {
            request: request.sandbox.clone(),
            worker: worker.clone(),
            shape: demand.shape,
        };
        let mut workers = placed_on(command);
        self.0.extend(workers.iter().copied().map(run));
        workers.sort_unstable();
        workers.dedup();
        let Some(full) = workers.into_iter().find(|name| !self.fit_on(planner, name)) else {
            return Ok(());
        };
        self.remove(&request.sandbox);
        Err(Rejection::Overtaken(full.clone()))
    }

    /// Call this once the request has been answered or dropped.
    pub fn remove(&mut self, request: &SandboxId) {
        self.0.retain(|run| run.request != *request);
    }

    fn fit_on(&self, Planner { catalog, leases, .. }: Planner, name: &WorkerName) -> bool {
        let Some(report) = catalog.worker(name).and_then(|it| leases.memory(it)) else {
            return true;
        };
        // A run that has been applied is among the worker's reservations already.
        let is_applied = |id| catalog.sandbox(id).is_ok_and(|sandbox| !sandbox.is_paused());
        let runs = self.0.iter().filter(|run| run.worker == *name && !is_applied(&run.request));
        let reserved = runs.map(|run| run.shape).fold(catalog.reserved_on(name), Resources::plus);
        report.room_with(reserved).is_some()
    }
}
