//! The cache of built images, which all of a host's processes share.
//!
//! ```text
//! base-v1/systems/<hash of the recipe>[-<time>]/   kernel, disk.ext4, modules/, digest
//! base-v1/stock/<hash of the recipe>[-<time>]/     layer.tar
//! base-v1/{initrds,kernels}/<hash of the file>
//! base-v1/{systems,stock,initrds,kernels}.{lock,partial}
//! ```
//!
//! The process that has locked `.lock` makes an entry under `.partial`, syncs it, and renames it
//! into place. An entry never changes after that, so readers take no lock. When an entry is too
//! old, a newer one is added, with the time in its name. A crash leaves at most a `.partial`, which
//! the next writer removes. Adding an entry drops the least recently used ones past a limit.

use std::cmp::Reverse;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use crate::error::{Error, cannot};
use crate::system::{System, make_read_only_and_sync, modified};

/// Several systems are kept because several versions of Forkyard may run on one host.
pub const KEPT_SYSTEMS: usize = 3;
pub const KEPT_INITRDS: usize = 16;
const KEPT_STOCK: usize = 8;
const KEPT_KERNELS: usize = 4;

pub struct Cache {
    systems: Section,
    initrds: Section,
    kernels: Section,
    stock: Section,
}

impl Cache {
    pub fn at(folder: &Path) -> Result<Self, Error> {
        let root = std::path::absolute(folder).map_err(cannot("use the cache", folder))?;
        let section = |name, kept, made_at| Section {
            folder: root.join("base-v1").join(name),
            kept,
            made_at,
        };
        Ok(Self {
            systems: section("systems", KEPT_SYSTEMS, |it| {
                System::in_folder(it.to_owned()).built_at()
            }),
            stock: section("stock", KEPT_STOCK, |it| modified(&it.join("layer.tar"))),
            initrds: section("initrds", KEPT_INITRDS, modified),
            kernels: section("kernels", KEPT_KERNELS, modified),
        })
    }

    /// The newest system that `recipe` has given, however old.
    pub fn any_system(&self, recipe: &blake3::Hash) -> Option<PathBuf> {
        self.systems.find(recipe, Duration::MAX)
    }

    /// The folder of the system that `recipe` gives. On a miss, `build` is given an empty folder,
    /// and returns the subfolder that contains the result.
    pub fn system(
        &self,
        recipe: &blake3::Hash,
        max_age: Duration,
        build: impl FnOnce(&Path) -> Result<PathBuf, Error>,
    ) -> Result<PathBuf, Error> {
        self.systems.get_or_make(recipe, max_age, |work| {
            let built = build(work)?;
            System::in_folder(built.clone()).finish()?;
            Ok(built)
        })
    }

    /// The folder of a stock template's packages, which is found or built as in [`Cache::system`].
    pub fn stock(
        &self,
        recipe: &blake3::Hash,
        max_age: Duration,
        build: impl FnOnce(&Path) -> Result<PathBuf, Error>,
    ) -> Result<PathBuf, Error> {
        self.stock.get_or_make(recipe, max_age, build)
    }

    pub fn initrd(&self, hash: &blake3::Hash, archive: &[u8]) -> Result<PathBuf, Error> {
        self.initrds.file(hash, archive)
    }

    pub fn kernel(&self, hash: &blake3::Hash, code: &[u8]) -> Result<PathBuf, Error> {
        self.kernels.file(hash, code)
    }
}

/// The cache's folder for entries of one kind.
struct Section {
    folder: PathBuf,
    kept: usize,
    /// Tells when an entry was made, or gives `None` if a part of the entry is missing.
    made_at: fn(&Path) -> Option<SystemTime>,
}

impl Section {
    fn file(&self, hash: &blake3::Hash, contents: &[u8]) -> Result<PathBuf, Error> {
        self.get_or_make(hash, Duration::MAX, |work| {
            let path = work.join("file");
            let saved = fs::write(&path, contents).and_then(|()| make_read_only_and_sync(&path));
            saved.map_err(cannot("write", &path)).map(|()| path)
        })
    }

    /// Finds the key's entry, or makes one. If making it fails, an entry that is too old is
    /// returned.
    fn get_or_make(
        &self,
        key: &blake3::Hash,
        max_age: Duration,
        make: impl FnOnce(&Path) -> Result<PathBuf, Error>,
    ) -> Result<PathBuf, Error> {
        if let Some(entry) = self.find(key, max_age) {
            return Ok(entry);
        }
        let old = self.find(key, Duration::MAX);
        let made = self.lock().and_then(|_lock| {
            if let Some(entry) = self.find(key, max_age) {
                return Ok(entry);
            }
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis();
            let suffix = if old.is_some() { format!("-{now}") } else { String::new() };
            let entry = self.folder.join(name_of(key) + &suffix);
            self.add(&entry, make).map(|()| entry)
        });
        match (made, old) {
            (Err(error), Some(old)) => {
                tracing::warn!(
                    error = &error as &dyn std::error::Error,
                    "cannot get newer packages, so guests keep the old"
                );
                Ok(old)
            }
            (made, _) => made,
        }
    }

    /// The newest of the key's entries, unless it is older than `max_age`.
    fn find(&self, key: &blake3::Hash, max_age: Duration) -> Option<PathBuf> {
        let name = name_of(key);
        let entries = fs::read_dir(&self.folder).ok()?.flatten();
        let entries = entries.filter(|it| it.file_name().to_string_lossy().starts_with(&name));
        let dated = entries.filter_map(|it| Some(((self.made_at)(&it.path())?, it.path())));
        let (made_at, entry) = dated.max()?;
        if made_at.elapsed().unwrap_or_default() > max_age {
            return None;
        }
        mark_used(&entry);
        Some(entry)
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
        // The folder is private, because a build's inputs may contain the passwords of mirrors and
        // proxies.
        DirBuilder::new().mode(0o700).create(&work).map_err(cannot("create", &work))?;
        let added = make(&work).and_then(|made| {
            remove(entry)?;
            self.make_room()?;
            mark_used(&made);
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

fn name_of(key: &blake3::Hash) -> String {
    key.to_hex()[..32].to_owned()
}

/// Records a use in the entry's modification time. A failure is ignored, because only eviction
/// reads that time, and a read-only cache evicts nothing.
fn mark_used(entry: &Path) {
    _ = File::open(entry).and_then(|entry| entry.set_modified(SystemTime::now()));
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
