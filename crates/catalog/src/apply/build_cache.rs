//! Caches the steps and uploads that a team's builds may use again.

use forkyard_model::limits::MAX_CACHED;
use forkyard_model::{CacheKey, Contents, SnapshotId, SnapshotName, TeamName, UnixMillis};

use super::Entry;
use crate::{BuildBase, Cached, Item, Key, Rejection, Row, Snapshot};

impl Entry<'_> {
    pub(super) fn derive(
        &mut self,
        team: &TeamName,
        key: CacheKey,
        from: &SnapshotName,
        to: BuildBase,
        copy: SnapshotId,
        now: UnixMillis,
    ) -> Result<(), Rejection> {
        if self.catalog.pinned(team, copy).is_some() {
            return Ok(());
        }
        self.catalog.check_unused(copy)?;
        let found = self.catalog.build_base(team, from)?;
        let original = self.catalog.snapshot(found.snapshot).filter(|it| it.id == to.snapshot);
        let original = original.ok_or_else(|| {
            Rejection::Conflict(format!("template {from} has just changed; build again"))
        })?;
        if to.shape.disk_mib < found.shape.disk_mib {
            return Err(Rejection::Invalid(format!(
                "a disk cannot shrink, and that of {from} has {} MiB; ask for as much or more",
                found.shape.disk_mib
            )));
        }
        let contents = match to.shape == found.shape {
            true => found.contents.cut_to(to.contents),
            false => Contents::DiskOnly,
        };
        self.put_snapshot(Snapshot {
            id: copy,
            team: Some(team.clone()),
            shape: to.shape,
            contents,
            ..original.clone()
        });
        self.remember(team, key, Item::Step(copy), now);
        Ok(())
    }

    pub(super) fn cache(
        &mut self,
        team: &TeamName,
        key: CacheKey,
        item: Item,
        now: UnixMillis,
    ) -> Result<(), Rejection> {
        let known = self.catalog.cache.get(&(team.clone(), key)).filter(|it| it.item == item);
        match (known, item) {
            (Some(known), _) if known.used_at >= now => return Ok(()),
            (Some(_), _) => {}
            (None, Item::Upload(blob)) => self.consume_claim(team, blob)?,
            (None, Item::Step(id)) => {
                let found =
                    self.catalog.kept(team, id).map(|(it, _)| it).or(self.catalog.pinned(team, id));
                found.ok_or_else(|| Rejection::UnknownSnapshot(id.to_string()))?;
            }
        }
        self.remember(team, key, item, now);
        if let Item::Step(id) = item {
            self.stop_keeping(id);
        }
        Ok(())
    }

    fn remember(&mut self, team: &TeamName, key: CacheKey, item: Item, used_at: UnixMillis) {
        let old = self.catalog.cache.get(&(team.clone(), key)).map(|it| it.item);
        self.put(Row::Cached(Cached { team: team.clone(), key, item, used_at }));
        if let Some(Item::Step(old)) = old {
            self.release(old);
        }
        let all =
            self.catalog.index.cache_by_last_use.set(team).filter(|all| all.len() > MAX_CACHED);
        if let Some(&(_, oldest)) = all.and_then(|all| all.first()) {
            self.evict(team.clone(), oldest);
        }
    }

    pub(super) fn prune(&mut self, team: &TeamName) {
        let keys: Vec<_> =
            self.catalog.index.cache_by_last_use.get(team).map(|(_, key)| *key).collect();
        keys.into_iter().for_each(|key| self.evict(team.clone(), key));
        let variants: Vec<_> = self.catalog.variants(team).map(|variant| variant.id).collect();
        variants.into_iter().for_each(|id| self.drop_variant(team, id));
    }

    pub(super) fn evict(&mut self, team: TeamName, key: CacheKey) {
        let item = self.catalog.cache.get(&(team.clone(), key)).map(|it| it.item);
        self.delete(Key::Cached(team, key));
        if let Some(Item::Step(snapshot)) = item {
            self.release(snapshot);
        }
    }
}
