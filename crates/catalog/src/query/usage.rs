//! What sandboxes and teams have used. A sandbox counts at its full size from when it is ordered
//! until it is paused or ends, also while it is moved or its worker is silent.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::ops::ControlFlow;

use forkyard_model::story::ReservedTime;
use forkyard_model::{LayerId, LayerUse, SandboxId, SnapshotId, TeamName, UnixMillis};

use crate::{Catalog, MAX_BATCH_ROWS, Sandbox};

impl Sandbox {
    /// The time that the sandbox has reserved since it last started or resumed. A sandbox at rest
    /// has none.
    pub(crate) fn time_since_resume(&self, now: UnixMillis) -> ReservedTime {
        match self.is_at_rest() {
            true => ReservedTime::default(),
            false => ReservedTime::by(self.shape, now.since(self.running_since)),
        }
    }

    pub fn reserved_time(&self, now: UnixMillis) -> ReservedTime {
        self.spent.plus(self.time_since_resume(now))
    }
}

impl Catalog {
    /// The time that all the sandboxes which a team has ever had have reserved.
    ///
    /// This reads each of the team's running sandboxes, of which there are no more than the workers
    /// have room for. In batches it could count a sandbox that paused meanwhile twice, or not at
    /// all.
    pub fn reserved_time(&self, team: &TeamName, now: UnixMillis) -> ReservedTime {
        let closed = self.reserved_time.get(team).copied().unwrap_or_default();
        self.running_of(team)
            .map(|sandbox| sandbox.time_since_resume(now))
            .fold(closed, ReservedTime::plus)
    }
}

/// Adds up, one batch at a time, the stored layers of a sandbox's pause, its saves and the
/// snapshots that are kept of it, without those of templates. A layer that relatives share counts
/// for each.
pub struct StoredBytes {
    sandbox: SandboxId,
    /// The size of each layer that counts so far.
    layers: BTreeMap<LayerId, u64>,
    phase: Phase,
    /// The last snapshot that the phase has examined.
    after: Option<SnapshotId>,
}

enum Phase {
    AddKeptSnapshots,
    SubtractTeamTemplates,
}

impl StoredBytes {
    pub fn of(sandbox: SandboxId) -> Self {
        Self { sandbox, layers: BTreeMap::new(), phase: Phase::AddKeptSnapshots, after: None }
    }

    /// Examines the next batch of snapshots, and breaks with the sum once there are no more.
    pub fn step(&mut self, catalog: &Catalog) -> ControlFlow<u64> {
        let layers_of =
            |id: &SnapshotId| catalog.snapshot(*id).into_iter().flat_map(|it| &it.layers);
        let sized = |layer: &LayerUse| (layer.id, layer.stored_bytes);
        let rest = (self.after.take().map_or(Unbounded, Excluded), Unbounded);
        match self.phase {
            Phase::AddKeptSnapshots => {
                let kept = catalog.index.kept_of.set(&self.sandbox).into_iter();
                let batch = self.take_batch(kept.flat_map(|ids| ids.range(rest)));
                self.layers.extend(batch.iter().flat_map(layers_of).map(sized));
                if self.after.is_none() {
                    for id in
                        catalog.sandbox(&self.sandbox).into_iter().flat_map(Sandbox::used_snapshots)
                    {
                        self.layers.extend(layers_of(&id).map(sized));
                    }
                    for layer in catalog.index.builds.iter().flat_map(layers_of) {
                        self.layers.remove(&layer.id);
                    }
                    self.phase = Phase::SubtractTeamTemplates;
                }
            }
            Phase::SubtractTeamTemplates => {
                let batch = self.take_batch(catalog.index.pins.range(rest).map(|(id, _)| id));
                for layer in batch.iter().flat_map(layers_of) {
                    self.layers.remove(&layer.id);
                }
                if self.after.is_none() || self.layers.is_empty() {
                    return ControlFlow::Break(self.layers.values().sum());
                }
            }
        }
        ControlFlow::Continue(())
    }

    /// Takes one batch of `ids`, and records where to go on if any are left.
    fn take_batch<'a>(&mut self, mut ids: impl Iterator<Item = &'a SnapshotId>) -> Vec<SnapshotId> {
        let batch: Vec<_> = ids.by_ref().take(MAX_BATCH_ROWS).copied().collect();
        self.after = ids.next().and(batch.last().copied());
        batch
    }
}
