//! This node's catalog in memory, and the signals that it has changed.
//!
//! Only Raft's state machine writes it. It holds committed entries alone, but may lag the region.

use std::collections::BTreeMap;

use forkyard_catalog::{Applied, Catalog, Change, Command, Key, Row};
use forkyard_model::{Revision, UnixMillis, WorkerName};
use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use tokio::sync::watch;

#[derive(Default)]
pub struct Replica {
    catalog: RwLock<Catalog>,
    workers: Mutex<BTreeMap<WorkerName, watch::Sender<()>>>,
    snapshots: watch::Sender<()>,
    next_deadline: watch::Sender<Option<UnixMillis>>,
}

impl Replica {
    pub fn catalog(&self) -> RwLockReadGuard<'_, Catalog> {
        self.catalog.read()
    }

    /// Signals each later change to a worker's row, and so to its assignment.
    pub fn watch_worker(&self, name: &WorkerName) -> watch::Receiver<()> {
        self.workers.lock().entry(name.clone()).or_default().subscribe()
    }

    /// Signals each later change to any snapshot, or to a sandbox that has been moved. Every pause
    /// and transit ends with one.
    pub fn watch_snapshots(&self) -> watch::Receiver<()> {
        self.snapshots.subscribe()
    }

    pub fn watch_next_deadline(&self) -> watch::Receiver<Option<UnixMillis>> {
        self.next_deadline.subscribe()
    }

    pub fn apply(&self, revision: Revision, command: Command) -> Applied {
        let applied = self.catalog.write().apply(revision, command);
        for change in &applied.changes {
            match change {
                Change::Put(Row::Worker(worker)) => {
                    if let Some(signal) = self.workers.lock().get(&worker.offer.name) {
                        signal.send_replace(());
                    }
                }
                Change::Put(Row::Snapshot(_)) | Change::Delete(Key::Snapshot(_)) => {
                    self.snapshots.send_replace(());
                }
                Change::Put(Row::Sandbox(sandbox)) if sandbox.last_move.is_some() => {
                    self.snapshots.send_replace(());
                }
                Change::Put(Row::Ended(ended)) if ended.revision == revision => {
                    tracing::info!(sandbox = %ended.id, reason = ?ended.reason, "ended");
                    self.snapshots.send_replace(());
                }
                _ => {}
            }
        }
        self.announce_deadline();
        applied
    }

    pub fn replace(&self, catalog: Catalog) {
        *self.catalog.write() = catalog;
        self.workers.lock().values().for_each(|signal| signal.send_replace(()));
        self.snapshots.send_replace(());
        self.announce_deadline();
    }

    fn announce_deadline(&self) {
        let next = self.catalog().next_deadline();
        self.next_deadline.send_if_modified(|known| std::mem::replace(known, next) != next);
    }
}
