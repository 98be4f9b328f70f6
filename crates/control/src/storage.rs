//! A control node's folder: `raft.redb` and `raft.snapshot` are the truth, and `catalog.sled` can
//! be rebuilt from them.

mod backlog;
mod journal;
mod log;
mod mirror;
mod snapshot;
mod state_machine;
#[cfg(test)]
mod tests;
mod writer;

use std::fs::{DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::Arc;

use crate::format::{Owner, Position};
use crate::replica::Replica;
use crate::{Config, Error};
use journal::{Journal, Slot};
pub use log::Log;
pub use mirror::digest;
use snapshot::SnapshotFile;
pub use state_machine::StateMachine;
use writer::Writer;

/// How many synced entries stay in memory, where replication and apply find them.
const RECENT_ENTRIES: usize = 256;

/// A disk with less room than this is full.
const FULL_BYTES: u64 = 1 << 20;

const REFILL: &str = "if the folder is damaged and the other control nodes have a leader, empty it \
                      and they will refill it";

pub async fn open(config: &Config, replica: Arc<Replica>) -> Result<(Log, StateMachine), Error> {
    let dir = config.dir.clone();
    let owner = Owner { node: config.id };
    let opened = blocking(move || Ok(open_folder(&dir, &owner, replica, RECENT_ENTRIES))).await;
    opened.map_err(|source| Error::Folder { dir: config.dir.clone(), source })?
}

fn open_folder(
    dir: &Path,
    owner: &Owner,
    replica: Arc<Replica>,
    recent_entries: usize,
) -> Result<(Log, StateMachine), Error> {
    let failed = |source| Error::Folder { dir: dir.to_owned(), source };
    // The folder is private because the log contains the sandboxes' environments.
    DirBuilder::new().recursive(true).mode(0o700).create(dir).map_err(failed)?;
    let folder = File::open(dir).map_err(failed)?;
    folder.try_lock().map_err(|error| match error {
        TryLockError::WouldBlock => Error::FolderInUse(dir.to_owned()),
        TryLockError::Error(error) => failed(error),
    })?;

    let snapshot =
        SnapshotFile::open(dir.join("raft.snapshot"), folder.try_clone().map_err(failed)?);
    let snapshot = Arc::new(snapshot.map_err(failed)?);
    let journal = Arc::new(Journal::open(&dir.join("raft.redb"), folder, owner).map_err(failed)?);
    let found = journal.get::<Owner>(Slot::Owner).map_err(failed)?;
    let found = found.ok_or_else(|| failed(io::Error::other("raft.redb names no owner")))?;
    if found.node != owner.node {
        return Err(Error::OtherNode { dir: dir.to_owned(), owner: found.node, id: owner.node });
    }

    let purged = journal.get::<Position>(Slot::Purged).map_err(failed)?;
    if purged > snapshot.progress().and_then(|progress| progress.applied) {
        let gap = format!("raft.snapshot is missing, or older than the log's start; {REFILL}");
        return Err(failed(io::Error::other(gap)));
    }

    let writer = Arc::new(Writer::start(journal.clone()).map_err(failed)?);
    let log = Log::open(journal.clone(), writer, recent_entries).map_err(failed)?;
    let machine = StateMachine::open(&dir.join("catalog.sled"), &journal, snapshot, replica);
    Ok((log, machine.map_err(failed)?))
}

/// Turns an error into `DiskFull` if the disk is full. Not all of the storage libraries report that
/// as the cause of a failed write.
pub fn blame_full_disk(dir: &Path, error: Error) -> Error {
    let disk = dir.ancestors().find_map(|folder| rustix::fs::statvfs(folder).ok());
    let is_full = disk.is_some_and(|disk| disk.f_bavail.saturating_mul(disk.f_frsize) < FULL_BYTES);
    match error {
        Error::Raft(_) | Error::Folder { .. } if is_full => {
            Error::DiskFull { dir: dir.to_owned(), source: Box::new(error) }
        }
        error => error,
    }
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}
