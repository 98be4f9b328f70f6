//! Gives one gateway at a time the lease to make a variant, and drops variants with their templates.

use std::time::Duration;

use forkyard_model::{BuildId, SnapshotId, SnapshotName, TeamName, UnixMillis};

use super::{BUILD_LEASE, Entry};
use crate::{BuildFailure, Key, MAX_VARIANTS, Rejection, Row, Variant, VariantId, VariantState};

/// How long creates are told of a variant's failure, before one of them tries again.
const FAILURE_LASTS: Duration = Duration::from_secs(5);

impl Entry<'_> {
    pub(super) fn make_variant(
        &mut self,
        team: &TeamName,
        from: &SnapshotName,
        id: VariantId,
        build: BuildId,
        now: UnixMillis,
    ) -> Result<(), Rejection> {
        match self.catalog.variant(team, id) {
            Some(known) if known.maker() == Some(build) => {}
            Some(_) => return Err(Rejection::Conflict(format!("variant {id} exists already"))),
            None => {
                self.check_new_variant(team, from, id)?;
                // A row of this id may be there, with a snapshot that no worker can restore.
                self.drop_variant(team, id);
            }
        }
        let state = VariantState::Making { build, until: now + BUILD_LEASE };
        self.put(Row::Variant(Variant { team: team.clone(), id, state, used_at: now }));
        Ok(())
    }

    /// Checks that the team could boot and save a new variant of the template `from`.
    fn check_new_variant(
        &self,
        team: &TeamName,
        from: &SnapshotName,
        id: VariantId,
    ) -> Result<(), Rejection> {
        if self.catalog.variant_source(team, from).is_none_or(|source| source.id != id.source) {
            return Err(Rejection::Conflict(format!("template {from} has just changed")));
        }
        if self.catalog.variants(team).filter(|it| it.snapshot().is_none()).count() >= MAX_VARIANTS
        {
            return Err(Rejection::OverQuota(format!(
                "team {team} is starting templates at {MAX_VARIANTS} new sizes, its limit; wait for one"
            )));
        }
        self.catalog.check_creation_quotas(team, 1, id.shape)?;
        self.catalog.check_snapshot_quotas(team)
    }

    pub(super) fn end_variant(
        &mut self,
        team: &TeamName,
        id: VariantId,
        build: BuildId,
        outcome: Option<Result<SnapshotId, BuildFailure>>,
        now: UnixMillis,
    ) {
        let kept = |snapshot: &SnapshotId| self.catalog.kept(team, *snapshot).is_some();
        let snapshot = outcome.clone().and_then(Result::ok).filter(kept);
        if self.catalog.variant(team, id).is_some_and(|it| it.maker() == Some(build)) {
            let state = match outcome {
                Some(Err(failure)) => {
                    Some(VariantState::Failed { build, failure, until: now + FAILURE_LASTS })
                }
                _ => snapshot.map(VariantState::Ready),
            };
            match state {
                Some(state) => {
                    self.put(Row::Variant(Variant { team: team.clone(), id, state, used_at: now }))
                }
                None => self.drop_variant(team, id),
            }
        }
        // If the lease or the template has gone meanwhile, nothing uses the snapshot, and it goes.
        snapshot.into_iter().for_each(|snapshot| self.stop_keeping(snapshot));
        let ready = self.catalog.variants(team).filter(|it| it.snapshot().is_some());
        let ready: Vec<_> = ready.map(|it| it.id).collect();
        ready.into_iter().rev().skip(MAX_VARIANTS).for_each(|id| self.drop_variant(team, id));
    }

    pub(super) fn note_variant_use(&mut self, team: &TeamName, id: VariantId, now: UnixMillis) {
        if let Some(variant) = self.catalog.variant(team, id).filter(|it| it.used_at < now) {
            self.put(Row::Variant(Variant { used_at: now, ..variant.clone() }));
        }
    }

    /// Drops the variants that boot the disk of `source`, except those of the team `except`.
    pub(super) fn drop_variants_of(&mut self, source: SnapshotId, except: Option<&TeamName>) {
        let all = self.catalog.index.variants_of.get(&source);
        let dropped: Vec<_> = all.filter(|(team, _)| Some(team) != except).cloned().collect();
        dropped.into_iter().for_each(|(team, id)| self.drop_variant(&team, id));
    }

    pub(super) fn drop_variant(&mut self, team: &TeamName, id: VariantId) {
        let Some(variant) = self.catalog.variants.get(&(team.clone(), id)) else { return };
        let snapshot = variant.snapshot();
        self.delete(Key::Variant(team.clone(), id));
        snapshot.into_iter().for_each(|snapshot| self.release(snapshot));
    }
}
