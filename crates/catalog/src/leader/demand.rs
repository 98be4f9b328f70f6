//! Works out how much room a create, a fork or a resume needs, and which workers could give it.

use std::sync::Arc;

use forkyard_model::{
    Contents, Placement, Resources, SandboxId, Size, SnapshotName, TeamName, WorkerName,
};
use serde::{Deserialize, Serialize};

use crate::leader::placement::{Candidate, Search};
use crate::{Planner, Snapshot, Source, Worker};

/// The parts of a request that decide its placement. A waiting request leaves its metadata and
/// variables with its gateway, so that a long queue costs the leader little memory.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RoomRequest {
    /// The sandbox that is to run or, for a fork, the first child.
    pub sandbox: SandboxId,
    pub placement: Placement,
    pub purpose: Purpose,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purpose {
    Create { team: TeamName, template: SnapshotName, size: Size },
    Fork { team: TeamName, source: Source, children: usize },
    Resume { contents: Contents, size: Size },
}

/// The room that a [`RoomRequest`] needs, by the catalog of one moment.
pub(super) struct Demand {
    pub team: TeamName,
    /// The memory and vCPUs of all the runs together.
    pub total: Resources,
    sandbox: SandboxId,
    builds: Vec<Snapshot>,
    runs: usize,
    placement: Placement,
    home: Option<WorkerName>,
}

impl Demand {
    /// Returns `None` if room is not what the request lacks, because the request has had its effect
    /// or will be refused for another reason.
    pub fn of(request: &RoomRequest, Planner { catalog, .. }: Planner) -> Option<Self> {
        let RoomRequest { sandbox, placement, purpose } = request;
        let (team, builds, runs, parent) = match purpose {
            Purpose::Resume { contents, size } => {
                let (paused, snapshot) = catalog.with_snapshot(sandbox).ok()?;
                let build = catalog.at_size(snapshot.cut_to(*contents), *size).ok()?;
                let builds = paused.is_at_rest().then(|| vec![build])?;
                (&paused.team, builds, 1, None)
            }
            _ if catalog.is_known_sandbox(sandbox) => return None,
            Purpose::Create { team, template, size } => {
                let resolved =
                    catalog.resolve_create_source(team, template, &Arc::default(), *size);
                (team, resolved.ok()?.builds, 1, None)
            }
            Purpose::Fork { team, source, children } => {
                let resolved = catalog.resolve_fork_source(team, source).ok()?;
                (team, resolved.builds, *children, resolved.running)
            }
        };
        let shape = builds.first()?.shape;
        let in_all = |each: u32| u64::from(each).saturating_mul(runs as u64);
        Some(Self {
            team: team.clone(),
            total: Resources { vcpus: in_all(shape.vcpus), memory_mib: in_all(shape.memory_mib) },
            sandbox: sandbox.clone(),
            builds,
            runs,
            placement: *placement,
            home: parent.map(|parent| parent.worker.clone()),
        })
    }

    pub fn has_room(&self, planner: Planner) -> bool {
        let mut candidates = planner.candidates(&self.builds, self.search());
        (0..self.runs).all(|_| candidates.take(Candidate::score).is_ok())
    }

    pub fn could_fit(&self, planner: Planner) -> bool {
        planner.could_fit(&self.builds, &self.search(), self.runs)
    }

    /// Whether room on any of `workers` is of use to this demand.
    pub fn competes_for(&self, workers: &[&Worker]) -> bool {
        workers.iter().any(|worker| self.search().build_for(worker, &self.builds).is_some())
    }

    /// Whether this demand finds room exactly when `other` does.
    pub fn is_like(&self, other: &Self) -> bool {
        let is_alike = |(ours, theirs): (&Snapshot, &Snapshot)| {
            ours.needs_the_same_as(theirs) && ours.origin == theirs.origin
        };
        (self.runs, self.placement, &self.home, self.builds.len())
            == (other.runs, other.placement, &other.home, other.builds.len())
            && self.builds.iter().zip(&other.builds).all(is_alike)
    }

    fn search(&self) -> Search<'_> {
        let one = Search::for_one(&self.sandbox, self.placement);
        Search { runs: self.runs, home: self.home.as_ref(), ..one }
    }
}
