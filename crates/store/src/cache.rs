//! The host's bounded cache of layer objects, shared by all its runs.
//!
//! Each layer is one sparse file that mirrors the parts of its object that have been read. Nothing
//! records which parts those are: readers verify checksums, so a hole, a torn write and a rotted
//! block are all just misses, and a crash leaves nothing to repair. Layers are evicted whole, least
//! recently used first.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use forkyard_model::LayerId;
use lru::LruCache;
use parking_lot::Mutex;
use rustix::fs::{Advice, fadvise};

use crate::{Error, stats};

/// Keeps the folder from filling the file system's inodes with tiny layers.
const MAX_LAYERS: usize = 100_000;

/// What a write may take beyond its length: a block at each end, and one of metadata.
const WRITE_SLACK_BYTES: u64 = 3 * 4096;

pub struct Cache {
    dir: PathBuf,
    limit_bytes: u64,
    usage: Mutex<Usage>,
}

struct Usage {
    layers: LruCache<LayerId, u64>,
    total_bytes: u64,
    /// For each file that may be in the kernel's page cache, how often it has been aged since its use.
    ages: HashMap<LayerId, u8>,
}

impl Usage {
    fn set(&mut self, layer: LayerId, file: &fs::Metadata) {
        let bytes = file.blocks() * 512;
        self.total_bytes = self.total_bytes + bytes - self.layers.put(layer, bytes).unwrap_or(0);
        metrics::gauge!(stats::CACHE_BYTES).set(self.total_bytes as f64);
    }
}

impl Cache {
    /// Takes over whatever an earlier process left in `dir`.
    pub fn open(dir: &Path, limit_bytes: u64) -> Result<Self, Error> {
        stats::describe_cache();
        let usage = Mutex::new(Usage {
            layers: LruCache::unbounded(),
            total_bytes: 0,
            ages: HashMap::new(),
        });
        let cache = Self { dir: dir.to_owned(), limit_bytes, usage };
        cache.scan_folder().map_err(|source| Error::Folder { path: dir.to_owned(), source })?;
        Ok(cache)
    }

    fn scan_folder(&self) -> io::Result<()> {
        fs::create_dir_all(&self.dir)?;
        let mut found = Vec::new();
        for entry in fs::read_dir(&self.dir)? {
            let entry = entry?;
            if let Some(layer) = entry.file_name().to_str().and_then(|name| name.parse().ok()) {
                found.push((layer, entry.metadata()?));
            }
        }
        found.sort_by_key(|(_, file)| file.mtime());
        let mut usage = self.usage.lock();
        found.iter().for_each(|(layer, file)| usage.set(*layer, file));
        self.make_room(&mut usage, 0)
    }

    /// Lists the cached layers, the most recently used first.
    pub fn layers(&self) -> Vec<LayerId> {
        self.usage.lock().layers.iter().map(|(layer, _)| *layer).collect()
    }

    /// Forgets layers that nothing will read again.
    pub fn evict(&self, layers: &[LayerId]) {
        for &layer in layers {
            // The cache is locked for one file at a time, since guests wait on reads.
            if let Err(error) = self.remove(&mut self.usage.lock(), layer) {
                tracing::warn!(%layer, %error, "cannot evict a layer from the host cache");
            }
        }
    }

    /// Gives back all the cache's space, for a disk that is full. What is needed is fetched again.
    pub fn shrink(&self) {
        self.evict(&self.layers());
    }

    /// Has the kernel drop its copy of each file, on the second and third calls after the file was
    /// used. It takes two, because the first only starts to write back what is dirty.
    pub fn age_page_cache(&self) {
        let mut unused = Vec::new();
        self.usage.lock().ages.retain(|layer, age| {
            *age += 1;
            unused.extend((*age > 1).then_some(*layer));
            *age < 3
        });
        for file in unused.into_iter().filter_map(|layer| File::open(self.path(layer)).ok()) {
            _ = fadvise(file, 0, None, Advice::DontNeed);
        }
    }

    /// Returns whatever the cache has in that range. The bytes are right only if their checksum
    /// says so.
    pub(crate) fn read(&self, layer: LayerId, range: Range<u64>) -> Option<Vec<u8>> {
        let mut usage = self.usage.lock();
        usage.layers.get(&layer)?;
        usage.ages.insert(layer, 0);
        drop(usage);
        let mut bytes = vec![0; (range.end - range.start) as usize];
        File::open(self.path(layer)).ok()?.read_exact_at(&mut bytes, range.start).ok()?;
        Some(bytes)
    }

    /// Caches a part of a layer's object. The caller has the bytes already, so a failure costs only
    /// a later miss.
    pub(crate) fn write(&self, layer: LayerId, offset: u64, bytes: &[u8]) {
        let needed = bytes.len() as u64 + WRITE_SLACK_BYTES;
        if needed > self.limit_bytes {
            return;
        }
        let mut usage = self.usage.lock();
        usage.layers.promote(&layer);
        usage.ages.insert(layer, 0);
        let written = self.make_room(&mut usage, needed).and_then(|()| {
            let file =
                File::options().write(true).create(true).truncate(false).open(self.path(layer))?;
            let written = file.write_all_at(bytes, offset);
            usage.set(layer, &file.metadata()?);
            written
        });
        if let Err(error) = written {
            tracing::warn!(%layer, %error, "cannot write to the host cache");
        }
    }

    fn make_room(&self, usage: &mut Usage, needed: u64) -> io::Result<()> {
        while usage.total_bytes + needed > self.limit_bytes || usage.layers.len() >= MAX_LAYERS {
            let Some((&layer, _)) = usage.layers.peek_lru() else { break };
            self.remove(usage, layer)?;
        }
        metrics::gauge!(stats::CACHE_BYTES).set(usage.total_bytes as f64);
        Ok(())
    }

    fn remove(&self, usage: &mut Usage, layer: LayerId) -> io::Result<()> {
        let Some(bytes) = usage.layers.pop(&layer) else { return Ok(()) };
        usage.total_bytes -= bytes;
        metrics::gauge!(stats::CACHE_BYTES).set(usage.total_bytes as f64);
        match fs::remove_file(self.path(layer)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => Ok(()),
        }
    }

    fn path(&self, layer: LayerId) -> PathBuf {
        self.dir.join(layer.to_string())
    }
}
