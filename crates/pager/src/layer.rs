//! A layer on this host: a sparse file with each page at its own address.
//!
//! A layer's contents never change once it is in an image, but its file may not have them all. A
//! page is *resident* in the file, *pending* in the VM that is being captured ([`copy`]), *spilled*
//! to the host's disk ([`evict`], [`spill`]), or only *elsewhere*: in the store, or with the worker
//! that lends the layer ([`fetch`]).
//!
//! Only [`Chunks`] says what the file has: a write into tmpfs can briefly expose a page of zeros,
//! and a page that has been taken out reads as zeros too. So the file is read and mapped only under
//! the layer's lock, or while it is pinned. No file has a name, so a crash leaves nothing.

mod chunks;
mod copy;
mod evict;
mod fetch;
mod spill;
mod upload;

use std::cmp::Ordering;
use std::collections::HashSet;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{self, AtomicU64};
use std::time::{Duration, Instant};

use chunks::Chunks;
pub use chunks::resident_bytes;
pub use copy::ProcessMemory;
pub use evict::Prefer;
use forkyard_model::{LayerId, SnapshotId};
use forkyard_snapshot_format::{Chunk, LayerRef, Mask, PAGE_BYTES, Page, Pages, offset_of};
use forkyard_store::StoredLayer;
use forkyard_sys::IoContext;
use parking_lot::Mutex;
use rangemap::RangeSet;
use rustix::fs::{FallocateFlags, MemfdFlags, Mode, fallocate, memfd_create};
pub use spill::SpillSpace;
use tokio::sync::{Notify, OnceCell};

use crate::error::Error;
use crate::remote_snapshot::RemoteSnapshot;

/// Unlike truncating, punching a hole leaves the private copies that VMs have made of the pages.
const PUNCH: FallocateFlags = FallocateFlags::PUNCH_HOLE.union(FallocateFlags::KEEP_SIZE);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Space {
    Memory,
    Disk,
}

pub struct Layer {
    /// Orders layers and tells them apart. A layer gets its lasting id only when it is uploaded.
    serial: u64,
    /// The name by which workers know the layer until it is uploaded. No object has this name.
    alias: LayerId,
    space: Space,
    file: File,
    made_at: Instant,
    state: Mutex<State>,
    /// Locked for the whole of an eviction, so that only one writes to the spill file.
    evicting: Mutex<()>,
    /// Signalled when chunks leave `fetching`.
    fetched: Notify,
    stored: OnceCell<StoredLayer>,
    /// The snapshot that the layer was borrowed with, if another worker captured it and had yet to
    /// upload it.
    remote: Option<Arc<RemoteSnapshot>>,
}

struct State {
    chunks: Chunks,
    /// Pages still to be copied from `source`, where they are write-protected until then.
    pending: RangeSet<Page>,
    source: Option<Arc<ProcessMemory>>,
    fetching: HashSet<Chunk>,
    /// Why the pending pages will never arrive.
    lost: Option<String>,
    /// The chunks that the layer's object will have, in order. It is set once another worker may
    /// rely on them.
    fixed_layout: Option<Vec<Chunk>>,
    /// Whether the layer's pages came through the host's cache, and were not captured here.
    is_from_store: bool,
    /// Whether the layer's object may have been collected.
    only_local: bool,
    pins: usize,
}

/// One chunk of a layer, for as long as the layer is locked.
pub struct LockedChunk<'a> {
    file: &'a File,
    chunks: &'a mut Chunks,
    chunk: Chunk,
}

impl LockedChunk<'_> {
    /// The pages that are in the layer's file, and so can be mapped.
    pub fn resident(&self) -> Mask {
        self.chunks.resident(self.chunk)
    }

    /// The pages that are spilled, and not resident.
    pub fn spilled(&self) -> Mask {
        self.chunks.only_spilled(self.chunk)
    }

    /// Reads the pages in `wanted` that this host has.
    pub fn read(&mut self, wanted: Mask) -> Result<Pages, Error> {
        Ok(self.chunks.read(self.file, self.chunk, wanted).context("read a layer")?)
    }

    /// Makes the spilled pages in `wanted` resident.
    pub fn restore(&mut self, wanted: Mask) -> Result<(), Error> {
        Ok(self.chunks.restore(self.file, self.chunk, wanted).context("read spilled memory")?)
    }
}

impl Layer {
    /// Makes an empty layer in tmpfs, which is what lets VMMs map and share it.
    pub fn memory(pages: Page) -> Result<Self, Error> {
        let file = memfd_create("forkyard-layer", MemfdFlags::CLOEXEC).context("make a layer")?;
        let file = File::from(file);
        file.set_len(offset_of(pages)).context("make a layer")?;
        // A new memfd is open to all, so a VMM that found a `/proc` could reopen it for writing.
        rustix::fs::fchmod(&file, Mode::RUSR).context("make a layer")?;
        Ok(Self::over(file, Space::Memory))
    }

    /// Makes an empty layer in an unnamed file, so that a crash leaves nothing.
    pub fn disk(dir: &Path) -> Result<Self, Error> {
        Ok(Self::over(tempfile::tempfile_in(dir).context("make a disk layer")?, Space::Disk))
    }

    /// Makes a layer over a disk image that the pager does not own, and has opened read-only.
    pub fn imported(image: File, chunks: impl IntoIterator<Item = (Chunk, Mask)>) -> Self {
        let mut layer = Self::over(image, Space::Disk);
        for (chunk, mask) in chunks {
            layer.state.get_mut().chunks.add(chunk, mask);
        }
        layer
    }

    fn over(file: File, space: Space) -> Self {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let serial = SERIAL.fetch_add(1, atomic::Ordering::Relaxed);
        let alias = LayerId { snapshot: SnapshotId(rand::random()), part: 0 };
        Self {
            serial,
            alias,
            space,
            file,
            made_at: Instant::now(),
            state: Mutex::new(State {
                chunks: Chunks::new(space),
                pending: RangeSet::new(),
                source: None,
                fetching: HashSet::new(),
                lost: None,
                fixed_layout: None,
                is_from_store: false,
                only_local: false,
                pins: 0,
            }),
            evicting: Mutex::default(),
            fetched: Notify::new(),
            stored: OnceCell::new(),
            remote: None,
        }
    }

    pub fn borrowed_as(mut self, alias: LayerId, remote: Arc<RemoteSnapshot>) -> Self {
        self.alias = alias;
        self.remote = Some(remote);
        self
    }

    /// Records where the layer is stored, for a layer that another worker has uploaded.
    pub fn found_in_store(&self, stored: StoredLayer) {
        _ = self.stored.set(stored);
        self.state.lock().is_from_store = self.remote.is_none();
    }

    pub fn serial(&self) -> u64 {
        self.serial
    }

    pub fn space(&self) -> Space {
        self.space
    }

    pub fn age(&self) -> Duration {
        self.made_at.elapsed()
    }

    pub fn stored(&self) -> Option<LayerRef> {
        self.stored.get().map(StoredLayer::reference)
    }

    pub fn remote(&self) -> Option<&Arc<RemoteSnapshot>> {
        self.remote.as_ref()
    }

    pub fn memory_bytes(&self) -> u64 {
        let file = self.file.metadata().ok().filter(|_| self.space == Space::Memory);
        file.map_or(0, |file| file.blocks() * 512)
    }

    /// Reopens the file read-only for a VMM, which must not be able to write a page that others
    /// share.
    pub fn read_only(&self) -> Result<File, Error> {
        Ok(File::open(format!("/proc/self/fd/{}", self.file.as_raw_fd()))
            .context("reopen a layer")?)
    }

    /// Writes whole pages. The layer must not be in any image yet.
    pub fn write(&self, first: Page, bytes: &[u8]) -> Result<(), Error> {
        let mut state = self.state.lock();
        self.file.write_all_at(bytes, offset_of(first)).context("write a layer")?;
        for (chunk, mask) in Chunk::covering(first..first + (bytes.len() / PAGE_BYTES) as Page) {
            state.chunks.add(chunk, mask);
        }
        Ok(())
    }

    /// Runs `work` on a chunk under the layer's lock, after copying the chunk if it is pending.
    /// Returns `None` if some of the pages in `wanted` are only elsewhere.
    pub fn with_chunk<T>(
        &self,
        chunk: Chunk,
        wanted: Mask,
        work: impl FnOnce(LockedChunk) -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        let mut state = self.state.lock();
        self.copy(&mut state, chunk)?;
        let chunks = &mut state.chunks;
        let has_them = chunks.has(chunk, wanted);
        has_them.then(|| work(LockedChunk { file: &self.file, chunks, chunk })).transpose()
    }
}

impl Drop for Layer {
    /// Closing the file is not enough: a VMM keeps all of it for as long as it maps one page of it,
    /// even a page that it has since overwritten.
    fn drop(&mut self) {
        if self.space == Space::Memory
            && let Ok(file) = self.file.metadata()
        {
            _ = fallocate(&self.file, PUNCH, 0, file.len());
        }
    }
}

impl PartialEq for Layer {
    fn eq(&self, other: &Self) -> bool {
        self.serial == other.serial
    }
}

impl Eq for Layer {}

impl PartialOrd for Layer {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Layer {
    fn cmp(&self, other: &Self) -> Ordering {
        self.serial.cmp(&other.serial)
    }
}
