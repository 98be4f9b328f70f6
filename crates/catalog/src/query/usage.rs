//! What sandboxes and teams have used. A sandbox counts at its full size from when it is ordered
//! until it is paused or ends, also while it is moved or its worker is silent.

use std::collections::{BTreeMap, BTreeSet};

use forkyard_model::story::ReservedTime;
use forkyard_model::{SandboxId, TeamName, UnixMillis};

use crate::{Catalog, Filter, Sandbox};

impl Sandbox {
    /// Since it last stopped being paused, unless it is paused now.
    pub(crate) fn stretch(&self, now: UnixMillis) -> ReservedTime {
        match self.is_at_rest() {
            true => ReservedTime::default(),
            false => ReservedTime::by(self.shape, now.since(self.running_since)),
        }
    }

    pub fn spent_by(&self, now: UnixMillis) -> ReservedTime {
        self.spent.plus(self.stretch(now))
    }
}

impl Catalog {
    /// By all the sandboxes that a team has ever had.
    pub fn spent_by(&self, team: &TeamName, now: UnixMillis) -> ReservedTime {
        let filter = Filter { team: Some(team.clone()), ..Filter::default() };
        let closed = self.spent.get(team).copied().unwrap_or_default();
        self.list(&filter).map(|sandbox| sandbox.stretch(now)).fold(closed, ReservedTime::plus)
    }

    /// The stored layers of a sandbox's pause, its saves and the snapshots that are kept of it,
    /// without those of templates. A layer that relatives share counts for each of them.
    pub fn stored_for(&self, id: &SandboxId) -> u64 {
        let layers = |id| self.snapshot(id).into_iter().flat_map(|snapshot| &snapshot.layers);
        let templates = self.index.builds.iter().chain(self.index.pins.keys());
        let shared: BTreeSet<_> = templates.copied().flat_map(layers).map(|it| it.id).collect();
        let held = self.sandbox(id).into_iter().flat_map(Sandbox::holds);
        let own = held.chain(self.index.kept_of.get(id).copied()).flat_map(layers);
        let own = own.filter(|layer| !shared.contains(&layer.id));
        own.map(|layer| (layer.id, layer.stored_bytes)).collect::<BTreeMap<_, _>>().values().sum()
    }
}
