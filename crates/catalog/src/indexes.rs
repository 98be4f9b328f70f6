//! What is derived from the catalog's rows.
//!
//! One function both enters a row and takes it out, and it reads no other row. So the indexes do
//! not depend on the order in which rows came, and nothing is left behind.

use std::collections::{BTreeMap, BTreeSet};

use forkyard_model::{
    LayerId, Object, Resources, Revision, SandboxId, SnapshotId, SnapshotName, TeamName,
    UnixMillis, WorkerName,
};

use crate::quotas::Holdings;
use crate::{Backup, EndReason, Ended, Event, Hold, Role, Sandbox, Snapshot, Template};

/// A team, and whether its sandboxes are at rest. Each `None` has them all.
type Shelf = (Option<TeamName>, Option<bool>);

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Indexes {
    /// Every worker, in order, so that a search can begin at any of them.
    pub roster: Vec<WorkerName>,
    pub reserved: BTreeMap<WorkerName, Resources>,
    pub runs_on: Groups<WorkerName, SandboxId>,
    pub held_by: Groups<SnapshotId, SandboxId>,
    /// A sandbox that is pausing has no deadline until its pause succeeds or fails.
    pub by_deadline: BTreeSet<(UnixMillis, SandboxId)>,
    pub by_save: BTreeSet<(UnixMillis, SandboxId)>,
    pub in_transit: BTreeSet<SandboxId>,
    pub by_start: Groups<Shelf, (UnixMillis, SandboxId)>,

    /// By parent. `None` has the roots.
    pub living_children: Groups<Option<SandboxId>, SandboxId>,
    /// Likewise, without the spare ones.
    pub ended_children: Groups<Option<SandboxId>, SandboxId>,
    pub by_end: Groups<Role, (Revision, SandboxId)>,
    pub killed_by: Groups<u64, SandboxId>,

    pub builds: BTreeSet<SnapshotId>,
    pub pending_on: Groups<WorkerName, SnapshotId>,
    /// The pending snapshots that hold each one that was borrowed.
    pub borrowed_by: Groups<SnapshotId, SnapshotId>,
    /// How many snapshots and backups name each object.
    pub uses: BTreeMap<Object, u32>,
    pub holding: Groups<SnapshotId, WorkerName>,
    pub holds_of: Groups<WorkerName, SnapshotId>,
    /// Pending ones too. The indexes below are of durable snapshots alone.
    pub kept_of: Groups<SandboxId, SnapshotId>,
    pub readers: Groups<LayerId, SnapshotId>,
    pub named: BTreeMap<(TeamName, SnapshotName), SnapshotId>,
    pub by_creation: Groups<TeamName, (UnixMillis, SnapshotId)>,
    pub by_expiry: BTreeSet<(UnixMillis, SnapshotId)>,

    pub holdings: BTreeMap<TeamName, Holdings>,
    pub events_of: Groups<Option<TeamName>, u64>,
}

impl Indexes {
    pub fn sandbox(&mut self, sandbox: &Sandbox, present: bool) {
        let Sandbox { id, team, worker, shape, .. } = sandbox;
        self.account(team, |held| held.sandbox(sandbox, present));
        if !sandbox.is_paused() {
            let before = self.reserved.remove(worker).unwrap_or_default();
            let after = if present { before.plus(*shape) } else { before.minus(*shape) };
            if after != Resources::default() {
                self.reserved.insert(worker.clone(), after);
            }
            self.runs_on.mark(worker.clone(), id.clone(), present);
        }
        for snapshot in sandbox.holds() {
            self.held_by.mark(snapshot, id.clone(), present);
        }
        if sandbox.pausing().is_none() {
            mark(&mut self.by_deadline, (sandbox.deadline, id.clone()), present);
        }
        if let Some(due) = sandbox.saves.due
            && sandbox.saves.under_way.is_none()
            && sandbox.pausing().is_none()
        {
            mark(&mut self.by_save, (due, id.clone()), present);
        }
        if sandbox.transit.is_some() {
            mark(&mut self.in_transit, id.clone(), present);
        }
        for paused in [None, Some(sandbox.is_at_rest())] {
            for team in [None, Some(team.clone())] {
                self.by_start.mark((team, paused), (sandbox.started_at, id.clone()), present);
            }
        }
        self.living_children.mark(sandbox.parent.clone(), id.clone(), present);
    }

    fn account(&mut self, team: &TeamName, change: impl FnOnce(&mut Holdings)) {
        let held = self.holdings.entry(team.clone()).or_default();
        change(held);
        if *held == Holdings::default() {
            self.holdings.remove(team);
        }
    }

    pub fn event(&mut self, event: &Event, present: bool) {
        self.events_of.mark(event.deed.team.clone(), event.number, present);
    }

    pub fn ended(&mut self, ended: &Ended, present: bool) {
        let Ended { id, reason, revision, parent, role, .. } = ended;
        self.by_end.mark(*role, (*revision, id.clone()), present);
        if *role != Role::Spare {
            self.ended_children.mark(parent.clone(), id.clone(), present);
        }
        if let EndReason::Killed { request } = reason {
            self.killed_by.mark(*request, id.clone(), present);
        }
    }

    pub fn worker(&mut self, name: &WorkerName, present: bool) {
        match (self.roster.binary_search(name), present) {
            (Err(at), true) => self.roster.insert(at, name.clone()),
            (Ok(at), false) => drop(self.roster.remove(at)),
            _ => {}
        }
    }

    pub fn template(&mut self, template: &Template, present: bool) {
        for build in &template.snapshots {
            mark(&mut self.builds, *build, present);
        }
    }

    pub fn hold(&mut self, Hold { snapshot, worker, .. }: &Hold, present: bool) {
        self.holding.mark(*snapshot, worker.clone(), present);
        self.holds_of.mark(worker.clone(), *snapshot, present);
    }

    pub fn backup(&mut self, backup: &Backup, present: bool) {
        self.count(backup.objects.iter().copied(), present);
    }

    fn count(&mut self, objects: impl Iterator<Item = Object>, present: bool) {
        for object in objects {
            let uses = self.uses.entry(object).or_default();
            *uses = if present { *uses + 1 } else { uses.saturating_sub(1) };
            if *uses == 0 {
                self.uses.remove(&object);
            }
        }
    }

    pub fn snapshot(&mut self, snapshot: &Snapshot, present: bool) {
        let id = snapshot.id;
        if let Some(team) = &snapshot.team {
            self.account(team, |held| held.snapshot(snapshot, present));
        }
        if let Some(kept) = &snapshot.kept {
            self.kept_of.mark(kept.source.clone(), id, present);
        }
        self.count(snapshot.objects(), present);
        if let Some(pending) = &snapshot.pending {
            if let Some(borrowed) = pending.borrows {
                self.borrowed_by.mark(borrowed, id, present);
            }
            return self.pending_on.mark(snapshot.origin.clone(), id, present);
        }
        for layer in &snapshot.layers {
            self.readers.mark(layer.id, id, present);
        }
        let (Some(kept), Some(team)) = (&snapshot.kept, &snapshot.team) else { return };
        self.by_creation.mark(team.clone(), (kept.created_at, id), present);
        mark(&mut self.by_expiry, (kept.expires_at, id), present);
        if let Some(name) = &kept.name {
            if present {
                self.named.insert((team.clone(), name.clone()), id);
            } else {
                self.named.remove(&(team.clone(), name.clone()));
            }
        }
    }
}

fn mark<V: Ord>(set: &mut BTreeSet<V>, value: V, present: bool) {
    if present {
        set.insert(value);
    } else {
        set.remove(&value);
    }
}

/// Ordered sets by key, none of them empty.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Groups<K, V>(BTreeMap<K, BTreeSet<V>>);

impl<K, V> Default for Groups<K, V> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Ord, V: Ord> Groups<K, V> {
    pub fn set(&self, key: &K) -> Option<&BTreeSet<V>> {
        self.0.get(key)
    }

    pub fn get(&self, key: &K) -> impl Iterator<Item = &V> + use<'_, K, V> {
        self.set(key).into_iter().flatten()
    }

    pub fn count(&self, key: &K) -> usize {
        self.set(key).map_or(0, BTreeSet::len)
    }

    pub fn largest(&self) -> Option<&BTreeSet<V>> {
        self.0.values().max_by_key(|set| set.len())
    }

    pub fn has(&self, key: &K) -> bool {
        self.0.contains_key(key)
    }

    fn mark(&mut self, key: K, value: V, present: bool) {
        if present {
            self.0.entry(key).or_default().insert(value);
        } else if self.0.get_mut(&key).is_some_and(|set| set.remove(&value) && set.is_empty()) {
            self.0.remove(&key);
        }
    }
}
