//! This node's catalog in memory, and the signals that it has changed.
//!
//! Only Raft's state machine writes the catalog. It reflects committed entries alone, but may lag
//! the region. After a crash it is rebuilt by `storage`.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicU64, Ordering};

use forkyard_catalog::{Applied, Catalog, Change, Key, Proposal, Row};
use forkyard_model::{BackupId, Revision, UnixMillis, WorkerName};
use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use tokio::sync::watch;

use crate::stories::RecentStories;

#[derive(Default)]
pub struct Replica {
    catalog: RwLock<Catalog>,
    pub stories: RecentStories,
    workers: Mutex<BTreeMap<WorkerName, watch::Sender<()>>>,
    snapshots: watch::Sender<()>,
    next_deadline: watch::Sender<Option<UnixMillis>>,
    drop_count: AtomicU64,
    /// The backups that this node is making, and their rows once their entries are applied.
    backups: Mutex<BTreeMap<BackupId, Option<RowsAt>>>,
}

type RowsAt = (Revision, Vec<Row>);

/// While this guard lives, applying the backup's entry keeps a copy of the catalog's rows as of
/// that entry.
pub struct BackupRows<'a>(&'a Replica, BackupId);

impl BackupRows<'_> {
    pub fn take(self) -> Option<RowsAt> {
        self.0.backups.lock().get_mut(&self.1)?.take()
    }
}

impl Drop for BackupRows<'_> {
    fn drop(&mut self) {
        self.0.backups.lock().remove(&self.1);
    }
}

impl Replica {
    pub fn catalog(&self) -> RwLockReadGuard<'_, Catalog> {
        self.catalog.read()
    }

    /// Calls `batch` until it breaks, and releases the catalog between calls so that commits go on.
    pub async fn scan<T>(&self, mut batch: impl FnMut(&Catalog) -> ControlFlow<T>) -> T {
        loop {
            if let ControlFlow::Break(answer) = batch(&self.catalog()) {
                return answer;
            }
            tokio::task::yield_now().await;
        }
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

    /// A count that rises after each entry that may have left an object in the store unneeded.
    pub fn drop_count(&self) -> u64 {
        self.drop_count.load(Ordering::Acquire)
    }

    pub fn rows_at_backup(&self, id: BackupId) -> BackupRows<'_> {
        self.backups.lock().insert(id, None);
        BackupRows(self, id)
    }

    pub fn apply(&self, revision: Revision, proposal: Proposal) -> Applied {
        let mut applied = self.catalog.write().apply(revision, proposal);
        let story = std::mem::take(&mut applied.story);
        if let Some((line, request)) = story.first().and_then(|it| Some((it, it.request?))) {
            tracing::info!(%request, sandbox = %line.sandbox, event = ?line.kind, "committed");
        }
        self.stories.record(revision, story);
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
                Change::Put(Row::Backup(backup))
                    if backup.stored.is_none_or(|it| it.revision == revision) =>
                {
                    if let Some(kept) = self.backups.lock().get_mut(&backup.id) {
                        // Other backups' rows stay with this region, and a row of level 1 is large
                        // because it contains its list.
                        let is_wanted = |row: &Row| match row {
                            Row::Backup(it) => it.id == backup.id && it.stored.is_some(),
                            row => !matches!(row, Row::Staged(_)),
                        };
                        *kept = Some((revision, self.catalog().rows().filter(is_wanted).collect()));
                    }
                }
                Change::Put(Row::Ended(ended)) if ended.revision == revision => {
                    tracing::info!(sandbox = %ended.id, reason = ?ended.reason, "ended");
                    self.snapshots.send_replace(());
                }
                _ => {}
            }
        }
        if applied.changes.iter().any(may_drop_objects) {
            self.drop_count.fetch_add(1, Ordering::Release);
        }
        self.announce_deadline();
        applied
    }

    pub fn replace(&self, catalog: Catalog) {
        *self.catalog.write() = catalog;
        self.stories.skip();
        self.workers.lock().values().for_each(|signal| signal.send_replace(()));
        self.snapshots.send_replace(());
        self.announce_deadline();
    }

    fn announce_deadline(&self) {
        let next = self.catalog().next_deadline();
        self.next_deadline.send_if_modified(|known| std::mem::replace(known, next) != next);
    }
}

fn may_drop_objects(change: &Change) -> bool {
    match change {
        Change::Delete(Key::Build(_) | Key::Cached(..) | Key::BlobClaim(_) | Key::Node(..)) => true,
        Change::Delete(key) => matches!(key, Key::Snapshot(_) | Key::Hold(..) | Key::Backup(_)),
        // Publishing a snapshot releases the objects that it kept while it was pending.
        Change::Put(Row::Snapshot(snapshot)) => snapshot.pending.is_none(),
        Change::Put(Row::Hold(hold)) => hold.narrowed,
        Change::Put(row) => matches!(row, Row::RestoreOrigin(_) | Row::Node(_)),
    }
}
