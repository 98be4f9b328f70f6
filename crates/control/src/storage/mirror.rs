//! The applied catalog in sled, so that a start need not replay the log.
//!
//! Each write ends with a head record, which says how far into the log the rows go. sled does not
//! really sync, so a crash can leave an older write, a part of one, or damage. The digest in the
//! head tells which.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io, panic};

use forkyard_catalog::{Catalog, Change, Key, Row};
use serde::{Deserialize, Serialize};

use crate::format::{self, Progress};

const HEAD: &[u8] = b"head";
/// Ids are random, so a batch touches pages all over the tree, and reads each that is not cached.
const CACHE_BYTES: u64 = 64 << 20;
/// A larger write is made in several batches, so that the catalog is never in memory twice.
const BATCH_BYTES: usize = 16 << 20;

#[derive(Serialize, Deserialize)]
struct Head {
    progress: Progress,
    digest: Digest,
}

/// The XOR of the hashes of all rows, so their order does not matter.
#[derive(Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
struct Digest(#[serde(with = "serde_bytes")] [u8; 32]);

impl Digest {
    /// Adds a row that is absent, or takes out one that is present.
    fn toggle(&mut self, key: &[u8], value: &[u8]) {
        let hash = blake3::Hasher::new().update(key).update(&[0]).update(value).finalize();
        self.0.iter_mut().zip(hash.as_bytes()).for_each(|(ours, theirs)| *ours ^= theirs);
    }
}

pub fn digest(rows: &[Row]) -> io::Result<[u8; 32]> {
    let mut digest = Digest::default();
    for row in rows {
        digest.toggle(&name(&row.key()), &format::encode(row)?);
    }
    Ok(digest.0)
}

pub struct Mirror {
    tree: sled::Db,
    digest: Digest,
}

impl Mirror {
    /// Opens the mirror and reads its catalog. Any error means that the folder must be rebuilt.
    pub fn load(path: &Path) -> io::Result<(Self, Progress, Catalog)> {
        // sled panics on some kinds of damage.
        let loaded = panic::catch_unwind(|| {
            let mut mirror = Self::over(open(path)?);
            let (progress, catalog) = mirror.contents()?;
            Ok((mirror, progress, catalog))
        });
        loaded.unwrap_or_else(|_| Err(io::Error::other("sled panicked while reading it")))
    }

    /// Unless `tree` is empty, read its `contents` before writing.
    pub(super) fn over(tree: sled::Db) -> Self {
        Self { tree, digest: Digest::default() }
    }

    pub(super) fn contents(&mut self) -> io::Result<(Progress, Catalog)> {
        let mut head = None;
        let mut digest = Digest::default();
        let mut rows = Vec::<Row>::new();
        for pair in self.tree.iter() {
            let (key, value) = pair?;
            if key == HEAD {
                head = Some(format::decode::<Head>("its head", &value)?);
            } else {
                digest.toggle(&key, &value);
                rows.push(format::decode("a row", &value)?);
            }
        }
        let head =
            head.unwrap_or(Head { progress: Progress::default(), digest: Digest::default() });
        if head.digest != digest {
            return Err(io::Error::other("its rows do not match their digest"));
        }
        self.digest = digest;
        Ok((head.progress, rows.into_iter().collect()))
    }

    pub fn recreate(path: &Path) -> io::Result<Self> {
        if path.try_exists()? {
            fs::remove_dir_all(path)?;
        }
        Ok(Self::over(open(path)?))
    }

    pub fn follow(&mut self, changes: Vec<Change>, progress: Progress) -> io::Result<()> {
        self.write(BTreeMap::new(), changes, progress)
    }

    pub fn replace(&mut self, rows: Vec<Row>, progress: Progress) -> io::Result<()> {
        let keys = self.tree.iter().keys().map(|key| Ok((key?.to_vec(), None)));
        let mut removals = keys.collect::<io::Result<BTreeMap<_, _>>>()?;
        removals.remove(HEAD);
        self.write(removals, rows.into_iter().map(Change::Put), progress)
    }

    fn write(
        &mut self,
        mut values: BTreeMap<Vec<u8>, Option<Row>>,
        changes: impl IntoIterator<Item = Change>,
        progress: Progress,
    ) -> io::Result<()> {
        for change in changes {
            match change {
                Change::Put(row) => values.insert(name(&row.key()), Some(row)),
                Change::Delete(key) => values.insert(name(&key), None),
            };
        }
        let mut batch = sled::Batch::default();
        let mut bytes = 0;
        for (key, value) in values {
            if bytes > BATCH_BYTES {
                self.tree.apply_batch(std::mem::take(&mut batch))?;
                bytes = 0;
            }
            if let Some(old) = self.tree.get(&key)? {
                self.digest.toggle(&key, &old);
            }
            match value {
                Some(row) => {
                    let value = format::encode(&row)?;
                    bytes += value.len();
                    self.digest.toggle(&key, &value);
                    batch.insert(key, value);
                }
                None => batch.remove(key),
            }
        }
        batch.insert(HEAD, format::encode(&Head { progress, digest: self.digest })?);
        Ok(self.tree.apply_batch(batch)?)
    }
}

fn open(path: &Path) -> io::Result<sled::Db> {
    Ok(sled::Config::new().path(path).cache_capacity(CACHE_BYTES).open()?)
}

fn name(key: &Key) -> Vec<u8> {
    let name = match key {
        Key::Cluster => "cluster".to_owned(),
        Key::Worker(name) => format!("worker/{name}"),
        Key::Snapshot(id) => format!("snapshot/{id}"),
        Key::Template(name) => format!("template/{name}"),
        Key::Sandbox(id) => format!("sandbox/{id}"),
        Key::Ended(id) => format!("ended/{id}"),
        Key::Hold(snapshot, worker) => format!("hold/{snapshot}/{worker}"),
        Key::Backup(id) => format!("backup/{id}"),
        Key::RestoreOrigin => "heritage".to_owned(),
        Key::Level => "level".to_owned(),
        Key::Encryption => "encryption".to_owned(),
        Key::Control(id) => format!("control/{id}"),
        Key::Team(name) => format!("team/{name}"),
        Key::ApiKey(id) => format!("key/{id}"),
        Key::Access => "access".to_owned(),
        Key::Secret(team, secret) => format!("secret/{team}/{secret}"),
        Key::TeamTemplate(team, name) => format!("team-template/{team}/{name}"),
        Key::Build(id) => format!("build/{id}"),
        Key::Cached(team, key) => format!("cached/{team}/{key}"),
        Key::Variant(team, id) => format!("variant/{team}/{id}"),
        Key::BlobClaim(id) => format!("claim/{id}"),
        Key::Volume(id) => format!("volume/{id}"),
        Key::Node(volume, inode) => format!("node/{volume}/{inode}"),
        Key::Event(number) => format!("event/{number}"),
        Key::ReservedTime(team) => format!("spent/{team}"),
        Key::Staged(number) => format!("staged/{number}"),
    };
    name.into_bytes()
}
