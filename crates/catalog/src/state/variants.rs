//! The rows of variants, which are templates at other sizes. They are stored, so a field keeps its
//! name and meaning for good.
//!
//! A variant belongs to the team that asked for it, whoever owns the template. It is made in a
//! sandbox that this team can enter, so no other team could trust it.

use std::fmt;

use forkyard_model::limits::CACHED_FOR;
use forkyard_model::{BuildId, Shape, SnapshotId, SnapshotName, TeamName, UnixMillis};
use serde::{Deserialize, Serialize};

use crate::{BuildFailure, Catalog, Snapshot};

/// The first format level that has variants, and runs of another size than their snapshot's.
pub(crate) const SIZES_LEVEL: u32 = 2;

/// How many variants a team has. Past this, the one that has been unused longest goes.
pub const MAX_VARIANTS: usize = 32;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct VariantId {
    /// The template's snapshot whose disk the variant boots. A rebuilt template has another.
    pub source: SnapshotId,
    pub shape: Shape,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Variant {
    pub team: TeamName,
    pub id: VariantId,
    pub state: VariantState,
    pub used_at: UnixMillis,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum VariantState {
    /// The gateway that chose `build` is making the variant, and must renew its lease by `until`.
    Making {
        build: BuildId,
        until: UnixMillis,
    },
    Ready(SnapshotId),
    /// The failure stays for a moment, so that the creates which waited learn it and do not each
    /// try in turn.
    Failed {
        build: BuildId,
        failure: BuildFailure,
        until: UnixMillis,
    },
}

/// The variant that a create needs, and cannot start from yet.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct MissingVariant {
    pub id: VariantId,
    /// Whether a team built the template, which may then have a start command.
    pub is_built: bool,
    /// The state is absent if nobody is making the variant.
    pub state: Option<VariantState>,
}

impl fmt::Display for VariantId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Shape { vcpus, memory_mib, disk_mib } = self.shape;
        write!(f, "{}-{vcpus}-{memory_mib}-{disk_mib}", self.source)
    }
}

impl Variant {
    pub(crate) fn snapshot(&self) -> Option<SnapshotId> {
        match self.state {
            VariantState::Ready(snapshot) => Some(snapshot),
            _ => None,
        }
    }

    /// The build that is making the variant.
    pub(crate) fn maker(&self) -> Option<BuildId> {
        match self.state {
            VariantState::Making { build, .. } => Some(build),
            _ => None,
        }
    }

    /// When the row goes by itself.
    pub(crate) fn deadline(&self) -> UnixMillis {
        match self.state {
            VariantState::Making { until, .. } | VariantState::Failed { until, .. } => until,
            VariantState::Ready(_) => self.used_at + CACHED_FOR,
        }
    }
}

impl Catalog {
    /// A team's variant. One that no worker could restore counts as absent, and so is made again.
    pub(crate) fn variant(&self, team: &TeamName, id: VariantId) -> Option<&Variant> {
        let is_restorable = |id| self.snapshot(id).is_some_and(|it| self.has_a_worker(it));
        self.variants.get(&(team.clone(), id)).filter(|it| it.snapshot().is_none_or(is_restorable))
    }

    /// A team's variants, beginning with the one that has been unused longest.
    pub fn variants(&self, team: &TeamName) -> impl Iterator<Item = &Variant> + use<'_> {
        let team = team.clone();
        let ids = self.index.variants_by_last_use.get(&team);
        ids.filter_map(move |(_, id)| self.variants.get(&(team.clone(), *id)))
    }

    /// The snapshot whose disk the variants of the template `name` boot.
    pub(crate) fn variant_source(&self, team: &TeamName, name: &SnapshotName) -> Option<&Snapshot> {
        self.snapshot(match self.template_called(name) {
            Some(_) => self.build_base(team, name).ok()?.snapshot,
            None => self.tagged(team, name)?.product()?.cold,
        })
    }

    /// The snapshot, if the team is making a variant from it.
    pub(crate) fn source_in_making(&self, team: &TeamName, id: SnapshotId) -> Option<&Snapshot> {
        let is_making = self.variants(team).any(|it| it.id.source == id && it.maker().is_some());
        self.snapshot(id).filter(|_| is_making)
    }
}
