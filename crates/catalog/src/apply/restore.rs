//! Fills a new region from a backup, and retires the region that the backup was made of.

use forkyard_model::{BackupId, ClusterId, Revision, UnixMillis};

use super::Entry;
use crate::{
    Catalog, EndReason, Ended, Event, Key, Rejection, RestoreOrigin, Row, Sandbox, Template,
};

impl Entry<'_> {
    pub(super) fn restore(
        &mut self,
        backup: BackupId,
        rows: Vec<Row>,
        now: UnixMillis,
    ) -> Result<(), Rejection> {
        let restore_origin = self.catalog.restore_origin();
        if restore_origin.is_some_and(|restore_origin| restore_origin.backup == backup) {
            return Ok(());
        }
        let old: Catalog = rows.into_iter().collect();
        let is_unused = self.catalog.is_unused();
        let Some(source) =
            old.cluster().filter(|it| is_unused && Some(*it) != self.catalog.cluster())
        else {
            return Err(Rejection::Invalid(
                "a backup can be restored only into a new region that has no sandbox, snapshot, \
                 template, volume, backup, team, key or secret; start control nodes and workers \
                 with empty folders"
                    .into(),
            ));
        };
        let downtime = now.since(old.backup(backup).map_or(now, |it| it.at));
        let revision = self.revision;
        // The old region's revisions mean nothing in this one, and nothing has run since its
        // backup.
        let inherited = |sandbox: &Sandbox| Sandbox {
            egress_revision: revision,
            running_since: sandbox.running_since + downtime,
            ..sandbox.clone()
        };
        let mut regions = vec![source];
        let mut unretired = vec![source];
        if let Some(older) = old.restore_origin() {
            regions.extend(&older.regions);
            unretired.extend(&older.unretired);
        }
        self.put(Row::RestoreOrigin(RestoreOrigin { backup, regions, unretired }));

        // These are automatic backups of the empty region. They must not count as the backup that
        // allows retiring the old region.
        let own_backups: Vec<_> = self.catalog.backups().map(|backup| backup.id).collect();
        own_backups.into_iter().for_each(|id| self.delete_backup(id));
        let own_events: Vec<_> = self.catalog.events.values().cloned().collect();
        own_events.iter().for_each(|event| self.delete(Key::Event(event.number)));
        for row in old.rows() {
            match row {
                Row::Snapshot(ref snapshot) if snapshot.pending.is_none() => self.put(row),
                Row::Team(_) | Row::ApiKey(_) | Row::Secret(_) | Row::Event(_) => self.put(row),
                Row::TeamTemplate(_) | Row::Build(_) | Row::Cached(_) => self.put(row),
                // This region has its own `base`, and no gateway here is making the old one's variants.
                Row::Variant(ref it)
                    if it.snapshot().is_some() && !old.index.builds.contains(&it.id.source) =>
                {
                    self.put(row)
                }
                Row::Volume(_) | Row::Node(_) | Row::ReservedTime(..) => self.put(row),
                Row::Sandbox(sandbox) => self.put(Row::Sandbox(inherited(&sandbox).into())),
                Row::Ended(ended) => self.put(Row::Ended(Ended { revision: Revision(0), ..ended })),
                _ => {}
            }
        }
        for event in own_events {
            self.record(Event { number: self.catalog.next_event(), ..(*event).clone() });
        }
        self.bump_access_revision();
        old.templates().for_each(|template| self.inherit(template, &old));
        for sandbox in old.sandboxes().filter(|sandbox| !sandbox.is_paused()) {
            let resumed = sandbox.run_origin.map(|it| it.fallback);
            let reason = EndReason::NotInBackup;
            match sandbox.saves.last.or(resumed) {
                Some(save) => {
                    self.return_to_save(inherited(sandbox), save, false, reason.to_string(), now)
                }
                None => self.end(&sandbox.id, reason),
            }
        }
        for snapshot in old.snapshots() {
            self.release(snapshot.id);
            self.update_roles(snapshot.kept.as_ref().map(|kept| kept.source.clone()));
        }
        // The backup may be of a lower format level.
        self.apply_default_policies();
        let offers: Vec<_> = self.catalog.workers().map(|it| it.offer.clone()).collect();
        offers.iter().for_each(|offer| self.record_hardware(offer));
        Ok(())
    }

    /// Takes the old region's builds of a template for the kinds of worker that have made none
    /// here.
    fn inherit(&mut self, template: &Template, old: &Catalog) {
        for build in old.builds_of(template) {
            if let Some(template) = self.template_without_build(&template.name, &build.compat) {
                self.add_build(template, build.clone());
            }
        }
    }

    pub(super) fn retire(&mut self, region: ClusterId) -> Result<(), Rejection> {
        let Some(mut restore_origin) = self.catalog.restore_origin().cloned() else {
            let cause = "this region was not restored from a backup, so it has none to retire";
            return Err(Rejection::Invalid(cause.into()));
        };
        if let Some(source) =
            restore_origin.regions.first().filter(|_| !restore_origin.regions.contains(&region))
        {
            let cause = format!("this region was restored from {source}, not from {region}");
            return Err(Rejection::Invalid(cause));
        }
        if restore_origin.unretired.extract_if(.., |it| *it == region).count() == 0 {
            return Ok(());
        }
        if self.catalog.backups().all(|backup| backup.object_count().is_none()) {
            return Err(Rejection::Invalid(
                "retiring a region deletes its backups, and this one has none of its own; run \
                 `forkyard cluster backup` first"
                    .into(),
            ));
        }
        self.put(Row::RestoreOrigin(restore_origin));
        Ok(())
    }
}
