//! The catalog's rows and the indexes over them.
//!
//! Every change goes through [`Catalog::put`] and [`Catalog::delete`], which keep the indexes
//! right, so a catalog rebuilt from its rows equals the one that wrote them.

use std::collections::{BTreeMap, BTreeSet};

use forkyard_model::{
    ClusterId, Resources, Revision, SandboxId, SnapshotId, TemplateName, UnixMillis, WorkerName,
};

use crate::{Ended, Key, Rejection, Row, Sandbox, Snapshot, Template, Worker};

/// What a store must do to follow the catalog.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Change {
    Put(Row),
    Delete(Key),
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Catalog {
    cluster: Option<ClusterId>,
    workers: BTreeMap<WorkerName, Worker>,
    snapshots: BTreeMap<SnapshotId, Snapshot>,
    templates: BTreeMap<TemplateName, Template>,
    sandboxes: BTreeMap<SandboxId, Sandbox>,
    pub(crate) ended: BTreeMap<SandboxId, Ended>,

    reserved: BTreeMap<WorkerName, Resources>,
    pub(crate) runs_on: Groups<WorkerName, SandboxId>,
    pub(crate) pending_on: Groups<WorkerName, SnapshotId>,
    pub(crate) started_from: Groups<SnapshotId, SandboxId>,
    pub(crate) by_deadline: BTreeSet<(UnixMillis, SandboxId)>,
    pub(crate) by_start: BTreeSet<(UnixMillis, SandboxId)>,
    pub(crate) by_end: BTreeSet<(Revision, SandboxId)>,
}

impl FromIterator<Row> for Catalog {
    fn from_iter<I: IntoIterator<Item = Row>>(rows: I) -> Self {
        let mut catalog = Self::default();
        rows.into_iter().for_each(|row| catalog.put(row));
        catalog
    }
}

impl Catalog {
    pub fn cluster(&self) -> Option<ClusterId> {
        self.cluster
    }

    pub fn worker(&self, name: &WorkerName) -> Option<&Worker> {
        self.workers.get(name)
    }

    pub fn workers(&self) -> impl ExactSizeIterator<Item = &Worker> {
        self.workers.values()
    }

    pub fn snapshot(&self, id: SnapshotId) -> Option<&Snapshot> {
        self.snapshots.get(&id)
    }

    pub fn snapshots(&self) -> impl ExactSizeIterator<Item = &Snapshot> {
        self.snapshots.values()
    }

    pub fn template(&self, name: &TemplateName) -> Option<&Template> {
        self.templates.get(name)
    }

    pub fn templates(&self) -> impl ExactSizeIterator<Item = &Template> {
        self.templates.values()
    }

    /// A running sandbox, or what is known of why there is none.
    pub fn sandbox(&self, id: &SandboxId) -> Result<&Sandbox, Rejection> {
        self.sandboxes.get(id).ok_or_else(|| match self.ended.get(id) {
            Some(ended) => Rejection::Ended { id: id.clone(), reason: ended.reason.clone() },
            None => Rejection::UnknownSandbox(id.clone()),
        })
    }

    pub fn sandboxes(&self) -> impl ExactSizeIterator<Item = &Sandbox> {
        self.sandboxes.values()
    }

    pub fn reserved_on(&self, worker: &WorkerName) -> Resources {
        self.reserved.get(worker).copied().unwrap_or_default()
    }

    pub fn next_deadline(&self) -> Option<UnixMillis> {
        self.by_deadline.first().map(|(deadline, _)| *deadline)
    }

    pub fn rows(&self) -> impl Iterator<Item = Row> {
        (self.cluster.into_iter().map(Row::Cluster))
            .chain(self.workers.values().cloned().map(Row::Worker))
            .chain(self.snapshots.values().cloned().map(Row::Snapshot))
            .chain(self.templates.values().cloned().map(Row::Template))
            .chain(self.sandboxes.values().cloned().map(Row::Sandbox))
            .chain(self.ended.values().cloned().map(Row::Ended))
    }

    pub(crate) fn put(&mut self, row: Row) {
        self.delete(&row.key());
        match row {
            Row::Cluster(cluster) => self.cluster = Some(cluster),
            Row::Worker(worker) => {
                self.workers.insert(worker.offer.name.clone(), worker);
            }
            Row::Template(template) => {
                self.templates.insert(template.name.clone(), template);
            }
            Row::Snapshot(snapshot) => {
                if snapshot.pending.is_some() {
                    self.pending_on.insert(snapshot.origin.clone(), snapshot.id);
                }
                self.snapshots.insert(snapshot.id, snapshot);
            }
            Row::Sandbox(sandbox) => {
                let id = &sandbox.id;
                let reserved = self.reserved_on(&sandbox.worker).plus(sandbox.shape);
                self.reserved.insert(sandbox.worker.clone(), reserved);
                self.runs_on.insert(sandbox.worker.clone(), id.clone());
                self.started_from.insert(sandbox.snapshot, id.clone());
                self.by_deadline.insert((sandbox.deadline, id.clone()));
                self.by_start.insert((sandbox.started_at, id.clone()));
                self.sandboxes.insert(id.clone(), sandbox);
            }
            Row::Ended(ended) => {
                self.by_end.insert((ended.revision, ended.id.clone()));
                self.ended.insert(ended.id.clone(), ended);
            }
        }
    }

    pub(crate) fn delete(&mut self, key: &Key) {
        match key {
            Key::Cluster => self.cluster = None,
            Key::Worker(name) => drop(self.workers.remove(name)),
            Key::Template(name) => drop(self.templates.remove(name)),
            Key::Snapshot(id) => {
                if let Some(snapshot) = self.snapshots.remove(id) {
                    self.pending_on.remove(&snapshot.origin, id);
                }
            }
            Key::Sandbox(id) => {
                let Some(sandbox) = self.sandboxes.remove(id) else { return };
                let reserved = self.reserved_on(&sandbox.worker).minus(sandbox.shape);
                if reserved == Resources::default() {
                    self.reserved.remove(&sandbox.worker);
                } else {
                    self.reserved.insert(sandbox.worker.clone(), reserved);
                }
                self.runs_on.remove(&sandbox.worker, id);
                self.started_from.remove(&sandbox.snapshot, id);
                self.by_deadline.remove(&(sandbox.deadline, id.clone()));
                self.by_start.remove(&(sandbox.started_at, id.clone()));
            }
            Key::Ended(id) => {
                if let Some(ended) = self.ended.remove(id) {
                    self.by_end.remove(&(ended.revision, ended.id));
                }
            }
        }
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
    pub fn get(&self, key: &K) -> impl Iterator<Item = &V> + use<'_, K, V> {
        self.0.get(key).into_iter().flatten()
    }

    fn insert(&mut self, key: K, value: V) {
        self.0.entry(key).or_default().insert(value);
    }

    fn remove(&mut self, key: &K, value: &V) {
        let Some(group) = self.0.get_mut(key) else { return };
        group.remove(value);
        if group.is_empty() {
            self.0.remove(key);
        }
    }
}
