//! The changes to the catalog that have yet to be written to sled.
//!
//! Raft's state machine owns the backlog. Changes are written in batches on another thread, and a
//! row that changes many times in one batch is written once. A crash may lose any number of them,
//! since the log has them all.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use forkyard_catalog::{Change, Key};
use parking_lot::Mutex;
use tokio::task::{JoinHandle, spawn_blocking};

use super::mirror::Mirror;
use crate::format::Progress;

const WRITE_EVERY: Duration = Duration::from_millis(250);
/// With this many rows waiting, applying waits for sled.
const MAX_ROWS: usize = 16_384;

pub struct Backlog {
    mirror: Arc<Mutex<Mirror>>,
    changes: BTreeMap<Key, Change>,
    /// The last batch, and when it was begun.
    writing: Option<(JoinHandle<io::Result<()>>, Instant)>,
}

impl Backlog {
    pub fn of(mirror: Mirror) -> Self {
        Self { mirror: Arc::new(Mutex::new(mirror)), changes: BTreeMap::new(), writing: None }
    }

    pub fn extend(&mut self, changes: Vec<Change>) {
        self.changes.extend(changes.into_iter().map(|change| (change.key(), change)));
    }

    /// Begins to write the waiting changes, which reach `progress`, if a batch is due. An error is
    /// that of the batch before.
    pub async fn write_if_due(&mut self, progress: &Progress) -> io::Result<()> {
        let is_due = |(batch, began): &(JoinHandle<_>, Instant)| {
            batch.is_finished() && began.elapsed() > WRITE_EVERY
        };
        if self.changes.len() < MAX_ROWS && !self.writing.as_ref().is_none_or(is_due) {
            return Ok(());
        }
        let changes = std::mem::take(&mut self.changes);
        let progress = progress.clone();
        self.write(|mirror| mirror.follow(changes.into_values().collect(), progress)).await
    }

    /// Drops what is waiting, and begins `batch` once the last one is done.
    pub async fn write(
        &mut self,
        batch: impl FnOnce(&mut Mirror) -> io::Result<()> + Send + 'static,
    ) -> io::Result<()> {
        self.changes.clear();
        if let Some((last, _)) = self.writing.take() {
            last.await??;
        }
        let mirror = self.mirror.clone();
        self.writing = Some((spawn_blocking(move || batch(&mut mirror.lock())), Instant::now()));
        Ok(())
    }
}
