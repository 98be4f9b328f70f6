//! The snapshots that users keep, and their names.

use forkyard_model::limits::{MAX_KEPT_SNAPSHOTS, MAX_SNAPSHOT_NAMES};
use forkyard_model::{Contents, SandboxId, SnapshotId, SnapshotName, UnixMillis};

use super::Entry;
use crate::{Kept, Rejection, Row, Snapshot};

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
        name.iter().try_for_each(|name| self.check_name(name))?;
        let (sandbox, held) = self.catalog.with_snapshot(id)?;
        let earlier = held.kept.clone().filter(|_| sandbox.is_paused());
        if earlier.is_none() && self.catalog.index.by_creation.len() >= MAX_KEPT_SNAPSHOTS {
            return Err(Rejection::NoCapacity(format!(
                "the region keeps {MAX_KEPT_SNAPSHOTS} snapshots, which is its limit; delete some"
            )));
        }
        let mut kept = earlier.unwrap_or_else(|| Kept {
            names: Vec::new(),
            source: id.clone(),
            template: sandbox.template.clone(),
            spec: sandbox.spec.clone(),
            created_at: now,
            expires_at,
        });
        let name = name.filter(|name| !kept.names.contains(name));
        kept.names.extend(name.clone());
        kept.expires_at = kept.expires_at.max(expires_at);
        if !sandbox.is_paused() {
            return self.order_capture(id, snapshot, contents, true, Some(kept)).map(drop);
        }

        if contents == Contents::DiskOnly && held.contents != contents {
            return Err(Rejection::Invalid(format!(
                "sandbox {id} was paused with its memory, so a snapshot of it has that too; leave \
                 `memory` out, or resume it first"
            )));
        }
        if kept.names.len() > MAX_SNAPSHOT_NAMES {
            return Err(Rejection::Invalid(format!(
                "snapshot {} has {MAX_SNAPSHOT_NAMES} names, which is the limit; delete one",
                held.id
            )));
        }
        if held.kept.as_ref() != Some(&kept) {
            let snapshot = Snapshot { kept: Some(kept), ..held.clone() };
            name.inspect(|name| self.drop_name(name));
            self.put(Row::Snapshot(snapshot));
        }
        Ok(())
    }

    pub(super) fn delete_snapshot(&mut self, name: &SnapshotName) -> Result<(), Rejection> {
        let found = self.catalog.kept_as(name);
        if found.is_err() && self.catalog.template_called(name).is_some() {
            let cause = format!("{name} is a template; only snapshots can be deleted");
            return Err(Rejection::Invalid(cause));
        }
        let (snapshot, kept) = found?;
        // Each name was asked for as a snapshot of its own.
        if kept.names.len() > 1 && kept.names.contains(name) {
            self.drop_name(name);
        } else {
            self.stop_keeping(snapshot.id);
        }
        Ok(())
    }

    pub(super) fn stop_keeping(&mut self, id: SnapshotId) {
        let Some(mut snapshot) = self.catalog.snapshot(id).cloned() else { return };
        let Some(kept) = snapshot.kept.take() else { return };
        self.put(Row::Snapshot(snapshot));
        self.release(id);
        self.recast(Some(kept.source));
    }

    /// Takes a name from the snapshot that has it, unless that was created after `at`.
    pub(super) fn free_name(&mut self, name: &SnapshotName, at: UnixMillis) -> bool {
        let is_free = !self.catalog.kept_as(name).is_ok_and(|(_, kept)| kept.created_at > at);
        if is_free {
            self.drop_name(name);
        }
        is_free
    }

    fn drop_name(&mut self, name: &SnapshotName) {
        let Ok((snapshot, _)) = self.catalog.kept_as(name) else { return };
        let mut snapshot = snapshot.clone();
        snapshot.kept.iter_mut().for_each(|kept| kept.names.retain(|other| other != name));
        self.put(Row::Snapshot(snapshot));
    }

    /// Templates, names and ids are looked up alike, so a name must be neither of the others.
    fn check_name(&self, name: &SnapshotName) -> Result<(), Rejection> {
        let clash = if self.catalog.template_called(name).is_some() {
            "is the name of a template"
        } else if name.as_str().parse::<SnapshotId>().is_ok() {
            "would be read as a snapshot's id"
        } else {
            return Ok(());
        };
        Err(Rejection::Invalid(format!("{name} {clash}; give the snapshot another name")))
    }
}
