//! Decides whether a team may have more under its quotas.
//!
//! Quotas refuse only what is new. Nothing is ended for a quota, and a pause or an autosave is
//! never refused, since that could cost a sandbox its state.

use std::collections::BTreeSet;

use forkyard_model::{LayerId, Resources, Shape, SnapshotId, TeamName};
use serde::{Deserialize, Serialize};

use crate::state::team_totals::{LayerTotals, TeamTotals};
use crate::{Catalog, Rejection, Sandbox};

/// What a team uses of each of its quotas.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub sandboxes: u64,
    pub running: Resources,
    pub snapshots: u64,
    /// The bytes of the team's blobs, and of the layers that its snapshots and the holds on them
    /// keep. Each layer counts once, and the layers of `base` do not count.
    pub stored_bytes: u64,
}

impl Catalog {
    /// Whether a sandbox runs from a build of one of the region's templates, or a team's snapshot
    /// has any of the build's layers.
    pub(crate) fn is_build_in_use(&self, build: SnapshotId) -> bool {
        let mut layers = self.snapshot(build).into_iter().flat_map(|it| &it.layers);
        let is_used_by_a_team = |id: LayerId| {
            let mut teams = self.index.totals.values();
            teams.any(|totals| self.counted_layers(totals).sizes_of(id).next().is_some())
        };
        self.index.used_by.has(&build) || layers.any(|layer| is_used_by_a_team(layer.id))
    }

    /// The layers that count for a team. Quotas are checked as commands are applied, so at format
    /// level 1 the count must equal that of a node of the first release.
    fn counted_layers<'a>(&self, totals: &'a TeamTotals) -> &'a LayerTotals {
        if self.has_layer_holds() { &totals.needed_layers } else { &totals.durable_layers }
    }

    pub fn usage(&self, team: &TeamName) -> Usage {
        let Some(totals) = self.index.totals.get(team) else { return Usage::default() };
        let builds = self.index.builds.iter().filter_map(|id| self.snapshot(*id));
        let shared: BTreeSet<_> = builds.flat_map(|it| &it.layers).map(|layer| layer.id).collect();
        let layers = self.counted_layers(totals);
        let shared = shared.into_iter().flat_map(|id| layers.sizes_of(id)).map(u128::from);
        let own = layers.bytes + u128::from(totals.blob_bytes) - shared.sum::<u128>();
        let TeamTotals { sandboxes, running, snapshots, .. } = *totals;
        Usage { sandboxes, running, snapshots, stored_bytes: own.try_into().unwrap_or(u64::MAX) }
    }

    /// Whether a team may have `count` new sandboxes, each of at most that shape.
    pub(crate) fn check_creation_quotas(
        &self,
        team: &TeamName,
        count: usize,
        shape: Shape,
    ) -> Result<(), Rejection> {
        let quotas = self.team(team)?.quotas;
        let used = self.usage(team);
        let count = count as u64;
        check(team, "sandboxes", quotas.sandboxes, used.sandboxes, count, "kill some")?;
        check_stored(team, quotas.stored_bytes, used.stored_bytes)?;
        self.check_runs(team, count, shape)
    }

    pub(crate) fn check_storage_quota(&self, team: &TeamName) -> Result<(), Rejection> {
        check_stored(team, self.team(team)?.quotas.stored_bytes, self.usage(team).stored_bytes)
    }

    /// Whether a sandbox that is at rest may run again, in that shape. Any other sandbox has its
    /// share already.
    pub(crate) fn check_resume_quotas(
        &self,
        sandbox: &Sandbox,
        shape: Shape,
    ) -> Result<(), Rejection> {
        match sandbox.is_at_rest() {
            true => self.check_runs(&sandbox.team, 1, shape),
            false => Ok(()),
        }
    }

    fn check_runs(&self, team: &TeamName, count: u64, shape: Shape) -> Result<(), Rejection> {
        let quotas = self.team(team)?.quotas;
        let cure = "pause or kill some sandboxes";
        let used = self.index.totals.get(team).map(|totals| totals.running).unwrap_or_default();
        let [vcpus, memory_mib] = [shape.vcpus, shape.memory_mib].map(|it| u64::from(it) * count);
        check(team, "vCPUs", quotas.vcpus, used.vcpus, vcpus, cure)?;
        check(team, "MiB of memory", quotas.memory_mib, used.memory_mib, memory_mib, cure)
    }

    /// Whether a team may keep another snapshot. A snapshot's size is known only once it is stored,
    /// so uploads under way count at their largest possible size.
    pub(crate) fn check_snapshot_quotas(&self, team: &TeamName) -> Result<(), Rejection> {
        let quotas = self.team(team)?.quotas;
        let used = self.usage(team);
        check(team, "snapshots", quotas.snapshots, used.snapshots, 1, "delete some")?;
        check_stored(team, quotas.stored_bytes, used.stored_bytes)?;
        let uploading = self.index.totals.get(team).map_or(0, |totals| totals.uploading_bytes);
        if quotas.stored_bytes.is_some_and(|it| used.stored_bytes.saturating_add(uploading) >= it) {
            return Err(Rejection::OverQuota(format!(
                "the snapshots that team {team} is having stored may use up its quota of stored \
                 bytes; try again when they are done"
            )));
        }
        Ok(())
    }
}

fn check(
    team: &TeamName,
    what: &str,
    quota: Option<u64>,
    used: u64,
    more: u64,
    cure: &str,
) -> Result<(), Rejection> {
    match quota {
        Some(quota) if used.saturating_add(more) > quota => Err(Rejection::OverQuota(format!(
            "team {team} has a quota of {quota} {what}, uses {used}, and needs {more} more; {cure}, \
             or ask an operator to raise it"
        ))),
        _ => Ok(()),
    }
}

fn check_stored(team: &TeamName, quota: Option<u64>, used: u64) -> Result<(), Rejection> {
    match quota {
        Some(quota) if used >= quota => Err(Rejection::OverQuota(format!(
            "team {team} has a quota of {quota} stored bytes, and uses {used}; delete snapshots, \
             templates or files in volumes, kill sandboxes, or ask an operator to raise it"
        ))),
        _ => Ok(()),
    }
}
