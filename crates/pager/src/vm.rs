//! One VM as the pager knows it: its memory, its disk, and the image that they last equalled.
//!
//! A VM is attached to its VMM while it is empty, gets its contents in [`bind`], has any number of
//! captures taken ([`capture`]), and is closed. Its worker makes one call at a time, but the copy
//! of a capture goes on in the background. The VM always equals `base`, plus its dirty pages and
//! the head of its disk. A crash of the pager ends the VM.

mod bind;
mod capture;
mod compaction;
mod shrink;

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use capture::MAX_COPYING;
use forkyard_model::{Shape, SnapshotId};
use forkyard_snapshot_format::Page;
use forkyard_sys::mapping::Listener;
use parking_lot::Mutex;
use rangemap::RangeSet;
use tokio::sync::{Notify, Semaphore};

use crate::brake::Brake;
use crate::disk::{self, Disk};
use crate::error::Error;
use crate::failure::FailureSignal;
use crate::image::{Extents, Image, PendingRead};
use crate::layer::Space;
use crate::memory::{GuestMemory, MemoryKind};
use crate::snapshots::{LocalSnapshots, Snapshot};
use crate::working_set::WorkingSet;

pub struct Vm {
    snapshots: Arc<LocalSnapshots>,
    pub shape: Shape,
    listener: Mutex<Option<Listener>>,
    memory: OnceLock<Arc<dyn GuestMemory>>,
    pub disk: Disk,
    /// The image that the VM equalled at its last capture, or when it was bound.
    base: Mutex<Arc<Image>>,
    /// Whether the VM has got all its contents.
    is_bound: AtomicBool,
    /// The working set of the snapshot that the VM was bound to.
    working_set: OnceLock<WorkingSet>,
    /// The working set that this VM's snapshots will record.
    next_working_set: OnceLock<WorkingSet>,
    /// Each capture has one permit until it has been copied.
    copy_slots: Arc<Semaphore>,
    /// Locked from taking the dirty pages until `base` has them. If a lost capture were removed
    /// from `base` in between, the new one would have gaps, and so zeros, for its pages. It has
    /// the pages that have been written back since the last capture.
    capture_lock: Mutex<RangeSet<Page>>,
    /// Until when the worker is taken to be capturing the VM, for which the VMM must run.
    capturing_until: Mutex<Option<Instant>>,
    pub brake: Arc<Brake>,
    /// Locked while the layers of write-backs are merged.
    merging: tokio::sync::Mutex<()>,
    /// What [`Self::plan_compaction`] was last told.
    compact_exempt: Mutex<Option<Vec<SnapshotId>>>,
    /// Ends the delay before each copy, because something waits for the copies.
    copy_now: Notify,
    pub failure: FailureSignal,
}

impl Vm {
    pub fn new(
        snapshots: Arc<LocalSnapshots>,
        shape: Shape,
        listener: Listener,
    ) -> Result<Self, Error> {
        let disk =
            Disk::new(snapshots.empty_layer(Space::Disk, shape)?, snapshots.reclaimer.clone());
        Ok(Self {
            snapshots,
            shape,
            listener: Mutex::new(Some(listener)),
            memory: OnceLock::new(),
            disk,
            base: Mutex::default(),
            is_bound: AtomicBool::new(false),
            working_set: OnceLock::new(),
            next_working_set: OnceLock::new(),
            capture_lock: Mutex::default(),
            capturing_until: Mutex::default(),
            brake: Arc::default(),
            merging: Default::default(),
            compact_exempt: Mutex::default(),
            copy_now: Notify::new(),
            copy_slots: Semaphore::new(MAX_COPYING as usize).into(),
            failure: FailureSignal::default(),
        })
    }

    /// Takes over the memory of the VMM that has connected.
    pub async fn attach(&self, kind: MemoryKind) -> Result<(), Error> {
        let listener =
            self.listener.lock().take().ok_or(Error::Misuse("it is attached already"))?;
        let brake = self.brake.clone();
        let memory =
            kind.attach(listener, self.pages(), &self.snapshots, brake, self.failure.clone());
        _ = self.memory.set(memory.await?);
        Ok(())
    }

    /// Reads as [`Disk::read`] does, from the file that the VMM maps as its memory.
    pub fn read_memory(&self, offset: u64, length: usize) -> Result<(PendingRead, usize), Error> {
        let (pages, skip) = disk::covering(offset, length);
        Ok((self.memory()?.read_file(pages)?, skip))
    }

    fn disk_only(&self, shape: Shape, disk: Extents) -> Snapshot {
        let image = self.snapshots.track_image(Image { memory: Extents::default(), disk });
        Snapshot::new(shape, image, Vec::new(), WorkingSet::default())
    }

    /// Replaces `base` with a changed copy, and returns the new image.
    fn rebase(&self, change: impl FnOnce(&mut Image)) -> Arc<Image> {
        let mut base = self.base.lock();
        let mut image = Image::clone(&base);
        change(&mut image);
        let before = std::mem::replace(&mut *base, self.snapshots.track_image(image));
        self.snapshots.discard(before);
        base.clone()
    }

    /// Returns once no child depends on the VM's process any more.
    pub async fn close(&self) {
        self.copy_now.notify_waiters();
        let _no_more_copies = self.copy_slots.acquire_many(MAX_COPYING).await;
        self.failure.raise(&Error::Lost("the VM was closed".into()));
        if let Some(faults) = self.memory.get().and_then(|memory| memory.fault_handler()) {
            faults.close();
        }
    }

    fn memory(&self) -> Result<&Arc<dyn GuestMemory>, Error> {
        self.memory.get().ok_or(Error::Misuse("the VM is not attached"))
    }

    fn working_set(&self) -> Result<&WorkingSet, Error> {
        self.working_set.get().ok_or(Error::Misuse("the VM is not bound"))
    }
}

#[cfg(test)]
mod tests;
