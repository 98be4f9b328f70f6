//! Keeps, names and deletes the snapshots that users ask for.

use forkyard_model::limits::MAX_KEPT_SNAPSHOTS;
use forkyard_model::story::Kind;
use forkyard_model::{Contents, SandboxId, SnapshotId, SnapshotName, TeamName, UnixMillis};

use super::Entry;
use super::captures::request_for;
use crate::{Kept, Rejection, Snapshot};

impl Entry<'_> {
    pub(super) fn keep(
        &mut self,
        id: &SandboxId,
        snapshot: SnapshotId,
        contents: Contents,
        name: Option<SnapshotName>,
        now: UnixMillis,
        expires_at: UnixMillis,
    ) -> Result<(), Rejection> {
        let is_kept = self.catalog.index.kept_of.set(id).is_some_and(|of| of.contains(&snapshot));
        if is_kept || self.was_ordered(id, snapshot)? {
            return Ok(());
        }
        let (sandbox, current) = self.catalog.with_snapshot(id)?;
        let team = sandbox.team.clone();
        name.iter().try_for_each(|name| self.check_name(&team, name))?;
        self.catalog.check_snapshot_quotas(&team)?;
        if self.catalog.index.by_expiry.len() >= MAX_KEPT_SNAPSHOTS {
            return Err(Rejection::NoCapacity(format!(
                "the region keeps {MAX_KEPT_SNAPSHOTS} snapshots, which is its limit; delete some"
            )));
        }
        let mut kept = Kept {
            name,
            source: id.clone(),
            template: sandbox.template.clone(),
            spec: sandbox.spec.clone(),
            created_at: now,
            expires_at,
        };
        let asked = sandbox.clone().with_request(request_for(snapshot));
        if !sandbox.is_paused() {
            self.order_capture(id, snapshot, contents, true, Some(kept))?;
            self.add_story_line(&asked, Kind::Snapshot, format!("kept as {snapshot}"));
            self.store(asked);
            return Ok(());
        }
        self.catalog.check_unused(snapshot)?;
        // The guest was not asked to flush, so the disk alone would lack what the guest had cached.
        if contents == Contents::DiskOnly && current.contents != contents {
            return Err(Rejection::Invalid(format!(
                "sandbox {id} was paused with its memory, so a snapshot of it has that too; leave \
                 `memory` out, or resume it first"
            )));
        }
        let stored = current.clone();
        kept.name.take_if(|name| !self.free_name(&team, name, now));
        self.put_snapshot(Snapshot { id: snapshot, team: Some(team), kept: Some(kept), ..stored });
        self.add_story_line(&asked, Kind::Snapshot, format!("kept as {snapshot}"));
        self.store(asked);
        Ok(())
    }

    pub(super) fn delete_snapshot(
        &mut self,
        team: &TeamName,
        name: &SnapshotName,
    ) -> Result<(), Rejection> {
        if let Ok((name, None)) = name.split()
            && let Ok(template) = self.catalog.own_template(team, &name)
        {
            self.delete_template(template.clone());
            return Ok(());
        }
        let found = self.catalog.kept_as(team, name);
        if found.is_err() && self.catalog.template_called(name).is_some() {
            let cause = format!("{name} is the region's own template, and cannot be deleted");
            return Err(Rejection::Invalid(cause));
        }
        self.stop_keeping(found?.0.id);
        Ok(())
    }

    pub(super) fn stop_keeping(&mut self, id: SnapshotId) {
        let Some(mut snapshot) = self.catalog.snapshot(id).cloned() else { return };
        let Some(kept) = snapshot.kept.take() else { return };
        self.put_snapshot(snapshot);
        self.release(id);
        self.update_roles(Some(kept.source));
    }

    /// Takes a name from the snapshot that has it, unless that snapshot was created after `at`.
    /// Returns whether the name is now free.
    pub(super) fn free_name(
        &mut self,
        team: &TeamName,
        name: &SnapshotName,
        at: UnixMillis,
    ) -> bool {
        match self.catalog.kept_as(team, name) {
            Ok((_, kept)) if kept.created_at > at => return false,
            Ok((snapshot, kept)) => {
                let kept = Some(Kept { name: None, ..kept.clone() });
                self.put_snapshot(Snapshot { kept, ..snapshot.clone() });
            }
            Err(_) => {}
        }
        true
    }

    /// Templates, names and ids are looked up alike, so a name must be neither of the others.
    fn check_name(&self, team: &TeamName, name: &SnapshotName) -> Result<(), Rejection> {
        let is_own =
            name.split().is_ok_and(|(name, _)| self.catalog.own_template(team, &name).is_ok());
        let clash = if is_own || self.catalog.template_called(name).is_some() {
            "is the name of a template"
        } else if name.as_str().parse::<SnapshotId>().is_ok() {
            "would be read as a snapshot's id"
        } else {
            return Ok(());
        };
        Err(Rejection::Invalid(format!("{name} {clash}; give the snapshot another name")))
    }
}
