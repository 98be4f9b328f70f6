//! The indexes, which are derived from the catalog's rows and never stored.
//!
//! For each kind of row, one function both adds the row to the indexes and takes it out, as its
//! `present` says. That function reads no other row. So the indexes do not depend on the order in
//! which rows came, and nothing is left behind.

use std::collections::{BTreeMap, BTreeSet};

use forkyard_model::limits::CACHED_FOR;
use forkyard_model::{
    Blob, BlobId, BuildId, CacheKey, LayerId, Object, Resources, Revision, SandboxId, SnapshotId,
    SnapshotName, TeamName, TemplateName, UnixMillis, VolumeId, VolumeName, WorkerName,
};
use serde::Serialize;

use crate::state::groups::Groups;
use crate::state::team_totals::{self, TeamTotals, encoded_bytes};
use crate::{
    Backup, BlobClaim, Build, Cached, EndReason, Ended, Event, Hold, Inode, Item, Key, Node, Role,
    Sandbox, Secret, Snapshot, TeamTemplate, Template, Variant, VariantId, Volume,
};

/// Selects sandboxes by their team, and by whether they are at rest. A `None` selects all.
type ListKey = (Option<TeamName>, Option<bool>);

/// What a sandbox is listed under in its family tree.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Parent {
    Sandbox(SandboxId),
    /// The root of a tree is listed under its team.
    Team(TeamName),
}

impl Parent {
    fn of(parent: &Option<SandboxId>, team: &TeamName) -> Self {
        parent.clone().map_or_else(|| Self::Team(team.clone()), Self::Sandbox)
    }
}

/// The part of a snapshot's name that comes before any tag.
pub(crate) fn untagged(name: &SnapshotName) -> &str {
    name.as_str().split_once(':').map_or(name.as_str(), |(untagged, _)| untagged)
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Indexes {
    /// Every worker, in order, so that a search can begin at any of them.
    pub worker_names: Vec<WorkerName>,
    pub reserved: BTreeMap<WorkerName, Resources>,
    pub runs_on: Groups<WorkerName, SandboxId>,
    /// The sandboxes that use each snapshot.
    pub used_by: Groups<SnapshotId, SandboxId>,
    /// A sandbox that is pausing has no deadline until its pause succeeds or fails.
    pub by_deadline: BTreeSet<(UnixMillis, SandboxId)>,
    pub by_save: BTreeSet<(UnixMillis, SandboxId)>,
    pub in_transit: BTreeSet<SandboxId>,
    pub by_start: Groups<ListKey, (UnixMillis, SandboxId)>,

    pub living_children: Groups<Parent, SandboxId>,
    /// The ended sandboxes that are still in a family tree.
    pub ended_children: Groups<Parent, SandboxId>,
    pub by_end: Groups<Role, (Revision, SandboxId)>,
    pub killed_by: Groups<u64, SandboxId>,

    /// The snapshots that are builds of the region's templates, replaced ones included.
    pub builds: BTreeSet<SnapshotId>,
    pub pending_on: Groups<WorkerName, SnapshotId>,
    /// For each borrowed snapshot, the pending snapshots that descend from it.
    pub borrowed_by: Groups<SnapshotId, SnapshotId>,
    /// How many rows name each object.
    pub uses: BTreeMap<Object, u32>,
    /// The workers that hold the whole of each snapshot.
    pub holders_of: Groups<SnapshotId, WorkerName>,
    pub holds_of: Groups<WorkerName, SnapshotId>,
    /// The kept snapshots of each sandbox, pending ones included. The indexes of snapshots that
    /// follow have only durable ones.
    pub kept_of: Groups<SandboxId, SnapshotId>,
    /// The durable snapshots that use each layer.
    pub readers: Groups<LayerId, SnapshotId>,
    pub named: BTreeMap<(TeamName, SnapshotName), SnapshotId>,
    pub by_creation: Groups<TeamName, (UnixMillis, SnapshotId)>,
    pub kept_by_source: Groups<(TeamName, SandboxId), (UnixMillis, SnapshotId)>,
    /// The kept snapshots that have a name, grouped by that name without its tag.
    pub kept_by_name: Groups<(TeamName, String), (UnixMillis, SnapshotId)>,
    pub by_expiry: BTreeSet<(UnixMillis, SnapshotId)>,

    pub totals: BTreeMap<TeamName, TeamTotals>,
    /// The encoded size of all teams' rows.
    pub bytes: u64,
    pub events_of: Groups<Option<TeamName>, u64>,

    pub templates_of: Groups<TeamName, TemplateName>,
    pub public: BTreeMap<TemplateName, TeamName>,
    pub open_builds: Groups<TeamName, BuildId>,
    /// How many builds, cached steps and variants use each snapshot.
    pub pins: BTreeMap<SnapshotId, u32>,
    pub cache_by_last_use: Groups<TeamName, (UnixMillis, CacheKey)>,
    pub variants_by_last_use: Groups<TeamName, (UnixMillis, VariantId)>,
    /// The variants that boot each snapshot's disk.
    pub variants_of: Groups<SnapshotId, (TeamName, VariantId)>,
    pub claims_of: Groups<TeamName, BlobId>,
    /// When each open build, cached item, variant and claim ends by itself.
    pub row_deadlines: BTreeSet<(UnixMillis, Key)>,
    pub volumes_of: Groups<TeamName, (VolumeName, VolumeId)>,
    pub mounted_by: Groups<VolumeId, SandboxId>,
    pub children: BTreeMap<(VolumeId, Inode, String), Inode>,
    pub node_counts: BTreeMap<VolumeId, u32>,
}

impl Indexes {
    pub fn sandbox(&mut self, sandbox: &Sandbox, present: bool) {
        let Sandbox { id, team, worker, shape, .. } = sandbox;
        self.update_totals(team, |totals| totals.sandbox(sandbox, present));
        self.count_bytes(team, sandbox, present);
        if !sandbox.is_paused() {
            let before = self.reserved.remove(worker).unwrap_or_default();
            let after = if present { before.plus(*shape) } else { before.minus(*shape) };
            if after != Resources::default() {
                self.reserved.insert(worker.clone(), after);
            }
            self.runs_on.set_member(worker.clone(), id.clone(), present);
        }
        for snapshot in sandbox.used_snapshots() {
            self.used_by.set_member(snapshot, id.clone(), present);
        }
        if sandbox.pausing().is_none() {
            set_member(&mut self.by_deadline, (sandbox.deadline, id.clone()), present);
        }
        if let Some(due) = sandbox.saves.due
            && sandbox.saves.under_way.is_none()
            && sandbox.pausing().is_none()
        {
            set_member(&mut self.by_save, (due, id.clone()), present);
        }
        if sandbox.transit.is_some() {
            set_member(&mut self.in_transit, id.clone(), present);
        }
        for paused in [None, Some(sandbox.is_at_rest())] {
            for team in [None, Some(team.clone())] {
                self.by_start.set_member((team, paused), (sandbox.started_at, id.clone()), present);
            }
        }
        for mount in &sandbox.spec.mounts {
            self.mounted_by.set_member(mount.volume, id.clone(), present);
        }
        self.living_children.set_member(Parent::of(&sandbox.parent, team), id.clone(), present);
    }

    fn update_totals(&mut self, team: &TeamName, change: impl FnOnce(&mut TeamTotals)) {
        let totals = self.totals.entry(team.clone()).or_default();
        change(totals);
        if *totals == TeamTotals::default() {
            self.totals.remove(team);
        }
    }

    fn count_bytes(&mut self, team: &TeamName, row: &impl Serialize, present: bool) {
        let bytes = encoded_bytes(row);
        team_totals::count(&mut self.bytes, bytes, present);
        self.update_totals(team, |totals| {
            team_totals::count(&mut totals.row_bytes, bytes, present)
        });
    }

    pub fn secret(&mut self, secret: &Secret, present: bool) {
        self.count_bytes(&secret.team, secret, present);
    }

    pub fn team_template(&mut self, template: &TeamTemplate, present: bool) {
        let TeamTemplate { team, name, public, .. } = template;
        self.count_bytes(team, template, present);
        self.templates_of.set_member(team.clone(), name.clone(), present);
        if *public {
            set_entry(&mut self.public, name.clone(), team.clone(), present);
        }
    }

    pub fn build(&mut self, build: &Build, present: bool) {
        self.count_bytes(&build.team, build, present);
        if let Some(deadline) = build.deadline() {
            self.open_builds.set_member(build.team.clone(), build.id, present);
            set_member(&mut self.row_deadlines, (deadline, Key::Build(build.id)), present);
        }
        build.pins().for_each(|snapshot| count_uses(&mut self.pins, snapshot, present));
        build.log.iter().for_each(|(blob, _)| self.blob(&build.team, *blob, present));
    }

    pub fn cached(&mut self, cached: &Cached, present: bool) {
        let Cached { team, key, item, used_at } = cached;
        self.count_bytes(team, cached, present);
        self.cache_by_last_use.set_member(team.clone(), (*used_at, *key), present);
        set_member(
            &mut self.row_deadlines,
            (*used_at + CACHED_FOR, Key::Cached(team.clone(), *key)),
            present,
        );
        match *item {
            Item::Step(snapshot) => count_uses(&mut self.pins, snapshot, present),
            Item::Upload(blob) => self.blob(team, blob, present),
        }
    }

    pub fn variant(&mut self, variant: &Variant, present: bool) {
        let Variant { team, id, used_at, .. } = variant;
        self.count_bytes(team, variant, present);
        self.variants_by_last_use.set_member(team.clone(), (*used_at, *id), present);
        self.variants_of.set_member(id.source, (team.clone(), *id), present);
        let deadline = (variant.deadline(), Key::Variant(team.clone(), *id));
        set_member(&mut self.row_deadlines, deadline, present);
        variant.snapshot().into_iter().for_each(|it| count_uses(&mut self.pins, it, present));
    }

    pub fn claim(&mut self, BlobClaim { id, team, until }: &BlobClaim, present: bool) {
        self.claims_of.set_member(team.clone(), *id, present);
        set_member(&mut self.row_deadlines, (*until, Key::BlobClaim(*id)), present);
        count_uses(&mut self.uses, Object::Blob(*id), present);
    }

    pub fn volume(&mut self, volume: &Volume, present: bool) {
        let Volume { id, team, name, .. } = volume;
        self.count_bytes(team, volume, present);
        self.volumes_of.set_member(team.clone(), (name.clone(), *id), present);
    }

    pub fn node(&mut self, node: &Node, present: bool) {
        self.count_bytes(&node.team, node, present);
        set_entry(
            &mut self.children,
            (node.volume, node.parent, node.name.clone()),
            node.inode,
            present,
        );
        count_uses(&mut self.node_counts, node.volume, present);
        node.blob().into_iter().for_each(|blob| self.blob(&node.team, blob, present));
    }

    fn blob(&mut self, team: &TeamName, blob: Blob, present: bool) {
        count_uses(&mut self.uses, Object::Blob(blob.id), present);
        self.update_totals(team, |totals| totals.blob(blob, present));
    }

    pub fn event(&mut self, event: &Event, present: bool) {
        self.events_of.set_member(event.audit_action.team.clone(), event.number, present);
    }

    pub fn ended(&mut self, ended: &Ended, present: bool) {
        let Ended { id, reason, revision, parent, role, team } = ended;
        self.by_end.set_member(*role, (*revision, id.clone()), present);
        if *role != Role::Unlinked {
            self.ended_children.set_member(Parent::of(parent, team), id.clone(), present);
        }
        if let EndReason::Killed { request } = reason {
            self.killed_by.set_member(*request, id.clone(), present);
        }
    }

    pub fn worker(&mut self, name: &WorkerName, present: bool) {
        match (self.worker_names.binary_search(name), present) {
            (Err(at), true) => self.worker_names.insert(at, name.clone()),
            (Ok(at), false) => drop(self.worker_names.remove(at)),
            _ => {}
        }
    }

    pub fn template(&mut self, template: &Template, present: bool) {
        for build in template.snapshots.iter().chain(&template.replaced) {
            set_member(&mut self.builds, *build, present);
        }
    }

    pub fn hold(&mut self, hold: &Hold, present: bool) {
        let Hold { snapshot, worker, team, layers, narrowed, .. } = hold;
        self.holds_of.set_member(worker.clone(), *snapshot, present);
        match narrowed {
            true => self.count(hold.objects(), present),
            false => self.holders_of.set_member(*snapshot, worker.clone(), present),
        }
        if let Some(team) = team {
            self.update_totals(team, |totals| totals.needed_layers.count(layers, present));
        }
    }

    pub fn backup(&mut self, backup: &Backup, present: bool) {
        self.count(backup.objects.iter().copied(), present);
    }

    fn count(&mut self, objects: impl Iterator<Item = Object>, present: bool) {
        objects.for_each(|object| count_uses(&mut self.uses, object, present));
    }

    pub fn snapshot(&mut self, snapshot: &Snapshot, present: bool) {
        let id = snapshot.id;
        if let Some(team) = &snapshot.team {
            self.update_totals(team, |totals| totals.snapshot(snapshot, present));
            self.count_bytes(team, snapshot, present);
        }
        if let Some(kept) = &snapshot.kept {
            self.kept_of.set_member(kept.source.clone(), id, present);
        }
        self.count(snapshot.objects(), present);
        if let Some(pending) = &snapshot.pending {
            if let Some(borrowed) = pending.borrows {
                self.borrowed_by.set_member(borrowed, id, present);
            }
            return self.pending_on.set_member(snapshot.origin.clone(), id, present);
        }
        for layer in &snapshot.layers {
            self.readers.set_member(layer.id, id, present);
        }
        let (Some(kept), Some(team)) = (&snapshot.kept, &snapshot.team) else { return };
        let position = (kept.created_at, id);
        self.by_creation.set_member(team.clone(), position, present);
        self.kept_by_source.set_member((team.clone(), kept.source.clone()), position, present);
        set_member(&mut self.by_expiry, (kept.expires_at, id), present);
        if let Some(name) = &kept.name {
            set_entry(&mut self.named, (team.clone(), name.clone()), id, present);
            self.kept_by_name.set_member((team.clone(), untagged(name).into()), position, present);
        }
    }
}

fn count_uses<K: Ord + Copy>(counts: &mut BTreeMap<K, u32>, key: K, present: bool) {
    let count = counts.entry(key).or_default();
    *count = if present { *count + 1 } else { count.saturating_sub(1) };
    if *count == 0 {
        counts.remove(&key);
    }
}

fn set_entry<K: Ord, V>(map: &mut BTreeMap<K, V>, key: K, value: V, present: bool) {
    if present {
        map.insert(key, value);
    } else {
        map.remove(&key);
    }
}

fn set_member<V: Ord>(set: &mut BTreeSet<V>, value: V, present: bool) {
    if present {
        set.insert(value);
    } else {
        set.remove(&value);
    }
}
