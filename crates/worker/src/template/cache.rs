//! One built snapshot in the template cache: a folder store, and a file that names the snapshot.
//!
//! That file is written last, so a build that was cut short leaves nothing that looks finished.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use forkyard_model::SnapshotId;
use forkyard_store::Location;
use forkyard_sys::IoContext;

use crate::error::Error;
use crate::host::folder::{remove_tree, write_atomically};

pub const REGION: &str = "template";

const FINISHED: &str = "snapshot";

/// How many entries the cache keeps. Each new size, agent, kernel or QEMU makes another, and the
/// least recently used are evicted.
const KEPT: usize = 8;

/// An entry locks the whole cache, so no other process uses any entry while this one exists.
pub struct CacheEntry {
    dir: PathBuf,
    _lock: File,
}

impl CacheEntry {
    pub async fn lock(cache: &Path, recipe: &str) -> Result<Self, Error> {
        let entries = cache.join("snapshots");
        let dir = entries.join(&blake3::hash(recipe.as_bytes()).to_hex()[..32]);
        let lock = {
            let dir = dir.clone();
            move || -> io::Result<File> {
                fs::create_dir_all(&entries)?;
                let lock = File::open(&entries)?;
                lock.lock()?;
                fs::create_dir_all(&dir)?;
                File::open(&dir)?.set_modified(SystemTime::now())?;
                evict(&entries)?;
                Ok(lock)
            }
        };
        match tokio::task::spawn_blocking(lock).await.context("lock the template cache")? {
            Ok(lock) => Ok(Self { dir, _lock: lock }),
            Err(source) => Err(Error::Folder { path: dir, source }),
        }
    }

    pub fn location(&self) -> Location {
        Location::Folder(self.dir.clone())
    }

    pub fn finished(&self) -> Option<SnapshotId> {
        fs::read_to_string(self.dir.join(FINISHED)).ok()?.parse().ok()
    }

    pub fn emptied(&self) -> Result<Location, Error> {
        remove_tree(&self.dir.join(REGION)).map_err(|error| self.failed(error))?;
        Ok(self.location())
    }

    pub fn finish(&self, snapshot: SnapshotId) -> Result<SnapshotId, Error> {
        let written = write_atomically(&self.dir.join(FINISHED), snapshot.to_string().as_bytes());
        written.map(|()| snapshot).map_err(|error| self.failed(error))
    }

    fn failed(&self, source: io::Error) -> Error {
        Error::Folder { path: self.dir.clone(), source }
    }
}

fn evict(entries: &Path) -> io::Result<()> {
    let used = |entry: io::Result<fs::DirEntry>| {
        entry.and_then(|e| Ok((e.metadata()?.modified()?, e.path())))
    };
    let mut entries = fs::read_dir(entries)?.map(used).collect::<io::Result<Vec<_>>>()?;
    entries.sort();
    entries.iter().rev().skip(KEPT).try_for_each(|(_, entry)| {
        _ = fs::remove_file(entry.join(FINISHED));
        remove_tree(entry)
    })
}
