//! The cache of built images, which all of a host's processes share.
//!
//! ```text
//! base-v1/systems/<hash of the recipe>/   kernel, disk.ext4, modules/, digest
//! base-v1/initrds/<hash of the file>
//! base-v1/stock/<hash of the recipe>/     a Dockerfile and its context
//! base-v1/{systems,initrds,stock}.{lock,partial}
//! ```
//!
//! An entry is made under `.partial` by the holder of the `.lock`, synced, and renamed into place;
//! it never changes after that, so readers take no lock. A crash leaves at most a `.partial`,
//! which the next writer removes. Adding an entry drops the least recently used past a limit.

use std::cmp::Reverse;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::error::{Error, cannot};
use crate::system::System;

/// Several are kept because several versions of Forkyard may run on one host.
pub const KEPT_SYSTEMS: usize = 3;
pub const KEPT_INITRDS: usize = 16;
const KEPT_STOCK: usize = 8;

pub struct Cache {
    systems: Shelf,
    initrds: Shelf,
    stock: Shelf,
}

impl Cache {
    pub fn at(folder: &Path) -> Result<Self, Error> {
        let root = std::path::absolute(folder).map_err(cannot("use the cache", folder))?;
        let shelf = |name, kept| Shelf { folder: root.join("base-v1").join(name), kept };
        Ok(Self {
            systems: shelf("systems", KEPT_SYSTEMS),
            stock: shelf("stock", KEPT_STOCK),
            initrds: shelf("initrds", KEPT_INITRDS),
        })
    }

    /// The folder of the system that `recipe` gives. On a miss `build` is lent an empty folder,
    /// and returns the one inside it that holds the result.
    pub fn system(
        &self,
        recipe: &blake3::Hash,
        build: impl FnOnce(&Path) -> Result<PathBuf, Error>,
    ) -> Result<PathBuf, Error> {
        let is_whole = |entry: &Path| System::in_folder(entry.to_owned()).is_whole();
        self.systems.get_or_make(recipe, is_whole, |work| {
            let built = build(work)?;
            System::in_folder(built.clone()).seal()?;
            Ok(built)
        })
    }

    /// As `system`.
    pub fn stock(
        &self,
        recipe: &blake3::Hash,
        build: impl FnOnce(&Path) -> Result<PathBuf, Error>,
    ) -> Result<PathBuf, Error> {
        self.stock.get_or_make(recipe, |entry| entry.join("layer.tar").exists(), build)
    }

    pub fn initrd(&self, hash: &blake3::Hash, archive: &[u8]) -> Result<PathBuf, Error> {
        self.initrds.get_or_make(hash, Path::exists, |work| {
            let path = work.join("initrd");
            let save = |mut file: File| file.write_all(archive).and_then(|()| file.sync_all());
            File::create(&path).and_then(save).map_err(cannot("write", &path))?;
            Ok(path)
        })
    }
}

/// Entries of one kind.
struct Shelf {
    folder: PathBuf,
    kept: usize,
}

impl Shelf {
    fn get_or_make(
        &self,
        key: &blake3::Hash,
        is_whole: impl Fn(&Path) -> bool,
        make: impl FnOnce(&Path) -> Result<PathBuf, Error>,
    ) -> Result<PathBuf, Error> {
        let entry = self.folder.join(&key.to_hex()[..32]);
        if !is_whole(&entry) {
            let _lock = self.lock()?;
            if !is_whole(&entry) {
                self.add(&entry, make)?;
            }
        }
        // Only eviction reads this, and a read-only cache has none.
        let _ = File::open(&entry).and_then(|entry| entry.set_modified(SystemTime::now()));
        Ok(entry)
    }

    fn lock(&self) -> Result<File, Error> {
        let path = self.folder.with_extension("lock");
        let lock = match fs::create_dir_all(&self.folder).and_then(|()| File::create(&path)) {
            Err(error) if is_for_lack_of_root(&error) => return Err(Error::NotRoot),
            opened => opened.map_err(cannot("write to the cache at", &self.folder))?,
        };
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            tracing::info!("base template: waiting for another process that is building it");
        }
        lock.lock().map_err(cannot("lock", &path))?;
        Ok(lock)
    }

    fn add(
        &self,
        entry: &Path,
        make: impl FnOnce(&Path) -> Result<PathBuf, Error>,
    ) -> Result<(), Error> {
        let work = self.folder.with_extension("partial");
        remove(&work)?;
        // Private, because a build's inputs may hold the passwords of mirrors and proxies.
        DirBuilder::new().mode(0o700).create(&work).map_err(cannot("create", &work))?;
        let added = make(&work).and_then(|made| {
            remove(entry)?;
            self.make_room()?;
            fs::rename(made, entry).map_err(cannot("create", entry))
        });
        added.and(remove(&work))
    }

    fn make_room(&self) -> Result<(), Error> {
        let last_use = |entry: io::Result<fs::DirEntry>| {
            let entry = entry?;
            Ok((Reverse(entry.metadata()?.modified()?), entry.path()))
        };
        let entries = fs::read_dir(&self.folder).and_then(|all| all.map(last_use).collect());
        let mut entries: Vec<_> = entries.map_err(cannot("read", &self.folder))?;
        entries.sort();
        entries.iter().skip(self.kept - 1).try_for_each(|(_, path)| remove(path))
    }
}

fn is_for_lack_of_root(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::PermissionDenied && !rustix::process::geteuid().is_root()
}

fn remove(path: &Path) -> Result<(), Error> {
    match if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) } {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed.map_err(cannot("remove", path)),
    }
}
