//! What a restarted worker must know in order to carry out each order once.
//!
//! The pager keeps this state in memory, because it is true for exactly as long as the pager lives,
//! and because a full disk must not stop it from being written.

use std::collections::{HashMap, HashSet};

use forkyard_rpc::pager::{Changed, ChangedBytes, PagerSnapshot, Record, SnapshotId, VmId};

#[derive(Default)]
pub struct RestartState {
    notes: HashMap<VmId, String>,
    /// For each VM, the sum of what was found changed by its captures and by those that led up to
    /// the snapshot it started from.
    totals: HashMap<VmId, ChangedBytes>,
    captures: HashMap<SnapshotId, Changed>,
    /// The uploads that borrowers wait for.
    pub awaited_uploads: HashSet<SnapshotId>,
}

impl RestartState {
    pub fn record(&mut self, Record { vm, note }: Record) {
        self.notes.insert(vm, note);
    }

    pub fn forget(&mut self, vm: VmId) {
        self.notes.remove(&vm);
    }

    pub fn bound(&mut self, vm: VmId, snapshot: SnapshotId) {
        self.totals.extend(self.captures.get(&snapshot).map(|changed| (vm, changed.in_all)));
    }

    pub fn captured(
        &mut self,
        vm: VmId,
        snapshot: SnapshotId,
        since_last: ChangedBytes,
    ) -> Changed {
        let in_all = self.totals.entry(vm).or_default();
        in_all.memory_bytes += since_last.memory_bytes;
        in_all.disk_bytes += since_last.disk_bytes;
        let changed = Changed { since_last, in_all: *in_all };
        self.captures.insert(snapshot, changed);
        changed
    }

    pub fn closed(&mut self, vm: VmId) {
        self.totals.remove(&vm);
    }

    pub fn released(&mut self, snapshot: SnapshotId) {
        self.captures.remove(&snapshot);
        self.awaited_uploads.remove(&snapshot);
    }

    pub fn records(&self) -> Vec<Record> {
        self.notes.iter().map(|(&vm, note)| Record { vm, note: note.clone() }).collect()
    }

    pub fn describe(&self, id: SnapshotId) -> PagerSnapshot {
        PagerSnapshot {
            id,
            changed: self.captures.get(&id).copied(),
            owed: self.awaited_uploads.contains(&id),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.notes.is_empty() && self.captures.is_empty() && self.awaited_uploads.is_empty()
    }
}
