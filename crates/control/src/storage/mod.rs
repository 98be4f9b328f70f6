//! A control node's folder: `raft.redb` is the truth, and `catalog.sled` can be rebuilt from it.

mod backlog;
mod journal;
mod log;
mod machine;
mod mirror;
#[cfg(test)]
mod tests;
mod writer;

use std::fs::{DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::Arc;

use crate::format::Owner;
use crate::replica::Replica;
use crate::{Config, Error};
use journal::{Journal, Slot};
pub use log::Log;
pub use machine::Machine;
use writer::Writer;

/// How many synced entries stay in memory, where replication and apply find them.
const RECENT_ENTRIES: usize = 256;

pub async fn open(config: &Config, replica: Arc<Replica>) -> Result<(Log, Machine), Error> {
    let (dir, owner) = (config.dir.clone(), Owner { node: config.id, peers: config.peer_ids() });
    let opened = blocking(move || Ok(open_folder(&dir, &owner, replica, RECENT_ENTRIES))).await;
    opened.map_err(|source| Error::Folder { dir: config.dir.clone(), source })?
}

fn open_folder(
    dir: &Path,
    owner: &Owner,
    replica: Arc<Replica>,
    recent_entries: usize,
) -> Result<(Log, Machine), Error> {
    let failed = |source| Error::Folder { dir: dir.to_owned(), source };
    // The log holds the sandboxes' environments.
    DirBuilder::new().recursive(true).mode(0o700).create(dir).map_err(failed)?;
    let folder = File::open(dir).map_err(failed)?;
    folder.try_lock().map_err(|error| match error {
        TryLockError::WouldBlock => Error::FolderInUse(dir.to_owned()),
        TryLockError::Error(error) => failed(error),
    })?;

    let journal = Arc::new(Journal::open(&dir.join("raft.redb"), folder, owner).map_err(failed)?);
    let found = journal.get::<Owner>(Slot::Owner).map_err(failed)?;
    let found = found.ok_or_else(|| failed(io::Error::other("raft.redb names no owner")))?;
    if found.node != owner.node {
        return Err(Error::OtherNode { dir: dir.to_owned(), owner: found.node, id: owner.node });
    }
    if found.peers != owner.peers {
        let listed = owner.peers.clone();
        return Err(Error::OtherPeers { dir: dir.to_owned(), formed: found.peers, listed });
    }

    let writer = Arc::new(Writer::start(journal.clone()).map_err(failed)?);
    let log = Log::open(journal.clone(), writer.clone(), recent_entries).map_err(failed)?;
    let machine = Machine::open(&dir.join("catalog.sled"), journal, writer, replica);
    Ok((log, machine.map_err(failed)?))
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}
