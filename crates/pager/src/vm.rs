//! One VM as the pager knows it: its memory, its disk, and the image that they last equalled.
//!
//! Its worker makes one call at a time. A capture goes on in the background after `take_capture` has
//! returned, and holds one of `copy_slots` until it has been copied.

use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use forkyard_model::{Contents, Shape, SnapshotId};
use forkyard_rpc::pager::{ChangedBytes, Source};
use forkyard_snapshot_format::pages_in;
use forkyard_sys::IoContext;
use forkyard_sys::mapping::Listener;
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};
use tokio::task::spawn_blocking;

use crate::disk::{self, Disk};
use crate::error::{Error, FailureSignal};
use crate::image::merge::Merge;
use crate::image::{Extents, Image, PendingRead};
use crate::layer::Space;
use crate::memory::{Capture, ExternalMemory, MappedMemory};
use crate::page_faults::FaultHandler;
use crate::snapshots::{LocalSnapshots, Snapshot, WorkingSet};
use crate::stats;

/// A capture need not wait for those before it to be copied, up to this many.
const MAX_COPYING: u32 = 4;

/// How long the copy of a capture is put off. It would take a processor, and its layer's lock, from
/// the children that are starting, which copy the few pages that they need themselves.
const COPY_DELAY: Duration = Duration::from_millis(200);

/// Compaction only saves space, so a capture does not wait longer for a store that is slow or down.
const LONGEST_COMPACTION: Duration = Duration::from_secs(5);

pub struct Vm {
    snapshots: Arc<LocalSnapshots>,
    pub shape: Shape,
    listener: Mutex<Option<Listener>>,
    memory: OnceLock<Ram>,
    pub disk: Disk,
    /// The VM is this image, plus its dirty pages and the head of its disk.
    base: Mutex<Arc<Image>>,
    /// Set when the VM is bound.
    working_set: OnceLock<WorkingSet>,
    /// That of its own captures.
    next_working_set: OnceLock<WorkingSet>,
    copy_slots: Arc<Semaphore>,
    /// Held from taking the dirty pages until `base` has them. If a lost capture left `base` in
    /// between, the new one would have gaps, and so zeros, for its pages.
    capture_lock: Mutex<()>,
    /// Ends the head starts, since something waits for the copies.
    copy_now: Notify,
    pub failure: FailureSignal,
}

#[derive(Clone)]
enum Ram {
    Mapped(Arc<MappedMemory>),
    External(Arc<ExternalMemory>),
}

impl Ram {
    fn fault_handler(&self) -> Option<&Arc<FaultHandler>> {
        match self {
            Self::Mapped(mapped) => Some(&mapped.faults),
            Self::External(external) => external.fault_thread.get().map(|served| &**served),
        }
    }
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
            working_set: OnceLock::new(),
            next_working_set: OnceLock::new(),
            capture_lock: Mutex::default(),
            copy_now: Notify::new(),
            copy_slots: Semaphore::new(MAX_COPYING as usize).into(),
            failure: FailureSignal::default(),
        })
    }

    /// Takes over the memory of the VMM that has connected.
    pub async fn attach(&self) -> Result<(), Error> {
        let listener = self.take_listener()?;
        let (pages, failure) = (pages_in(self.shape.memory_mib), self.failure.clone());
        let attach = move || {
            MappedMemory::attach(listener.accept().context("meet the VMM")?, pages, failure)
        };
        let mapped = spawn_blocking(attach).await??;
        self.snapshots.track_fault_handler(&mapped.faults);
        _ = self.memory.set(Ram::Mapped(mapped.into()));
        Ok(())
    }

    /// For a VMM that maps its own memory, and whose root is `jail`.
    pub fn attach_external(&self, jail: OwnedFd) -> Result<(), Error> {
        let external =
            ExternalMemory::new(pages_in(self.shape.memory_mib), jail, self.take_listener()?);
        _ = self.memory.set(Ram::External(external.into()));
        Ok(())
    }

    fn take_listener(&self) -> Result<Listener, Error> {
        self.listener.lock().take().ok_or(Error::Misuse("it is attached already"))
    }

    /// Gives an empty VM its contents, and returns the state of its devices.
    pub async fn bind(&self, source: Source, as_file: bool) -> Result<Vec<u8>, Error> {
        let restores = matches!(source, Source::Snapshot(_));
        let snapshot = match source {
            Source::Snapshot(id) => self.snapshots.get_or_load(id).await?,
            Source::DiskOf(id) => {
                let whole = self.snapshots.get_or_load(id).await?;
                // A template's build may boot it on other hardware, and a larger disk.
                let shape = if whole.shape.disk_mib <= self.shape.disk_mib {
                    self.shape
                } else {
                    whole.shape
                };
                Arc::new(self.disk_only(shape, whole.image.disk.clone()))
            }
            Source::Boot { disk } => {
                let disk = disk::import(&disk, pages_in(self.shape.disk_mib))?;
                Arc::new(self.disk_only(self.shape, disk))
            }
        };
        if snapshot.shape != self.shape {
            return Err(Error::Misuse("the snapshot is of another shape than the VM"));
        }
        let memory = self.memory()?;
        (self.working_set.set(snapshot.working_set.clone()))
            .map_err(|_| Error::Misuse("it is bound already"))?;
        *self.base.lock() = snapshot.image.clone();
        self.disk.bind(snapshot.image.disk.clone());

        // It could run on without the pages that it lacks, but could never be stored.
        for remote in snapshot.image.remote_snapshots() {
            let failure = self.failure.clone();
            tokio::spawn(async move {
                tokio::select! {
                    ended = remote.wait_until_stored() => ended.unwrap_or_else(|error| failure.raise(&error)),
                    _ = failure.raised() => {}
                }
            });
        }
        let prefetch = tokio::spawn({
            let (snapshot, failure) = (snapshot.clone(), self.failure.clone());
            async move {
                tokio::select! {
                    () = snapshot.prefetch() => {}
                    _ = failure.raised() => {}
                }
            }
        });
        let (image, chunks) = (snapshot.image.clone(), snapshot.working_set.chunks());
        match memory {
            Ram::Mapped(mapped) => {
                let memory = Arc::clone(&mapped.faults);
                let bind = move || mapped.bind(&image.memory, &chunks).map(|()| chunks);
                let chunks = spawn_blocking(bind).await??;
                tokio::spawn(async move {
                    // Whatever fails here fails again in a fault, if the guest needs it.
                    _ = prefetch.await;
                    spawn_blocking(move || memory.premap(chunks));
                });
            }
            Ram::External(_) if !restores => {}
            Ram::External(external) if as_file => {
                let memory = Image { memory: image.memory.clone(), disk: Extents::default() };
                _ = external.file.set(self.snapshots.track_image(memory));
            }
            Ram::External(external) => {
                let (snapshots, failure) = (self.snapshots.clone(), self.failure.clone());
                // The VMM connects only once it has the state of its devices.
                spawn_blocking(move || {
                    match external.serve(image.memory.clone(), failure.clone()) {
                        Ok(memory) => snapshots.track_fault_handler(memory),
                        Err(error) => failure.raise(&error),
                    }
                });
            }
        }
        Ok(snapshot.devices.clone())
    }

    /// As [`Disk::read`], for the file that an external VMM has mapped.
    pub fn read_memory(&self, offset: u64, length: usize) -> Result<(PendingRead, usize), Error> {
        let Some(Ram::External(external)) = self.memory.get() else {
            return Err(Error::Misuse("the VM is not external"));
        };
        let image = external.file.get().ok_or(Error::Misuse("the VM is not bound to a file"))?;
        let (pages, skip) = disk::covering(offset, length);
        Ok((PendingRead::start(&image.memory, pages)?, skip))
    }

    fn disk_only(&self, shape: Shape, disk: Extents) -> Snapshot {
        let image = self.snapshots.track_image(Image { memory: Extents::default(), disk });
        Snapshot { shape, image, devices: Vec::new(), working_set: WorkingSet::default() }
    }

    /// Makes the stopped VM's disk a snapshot.
    pub fn take_disk_capture(&self, id: SnapshotId) -> Result<ChangedBytes, Error> {
        self.failure.check()?;
        let (disk, written) =
            self.disk.rotate_head(self.snapshots.empty_layer(Space::Disk, self.shape)?);
        self.rebase(|image| image.disk = disk.clone());
        self.snapshots.insert(id, self.disk_only(self.shape, disk));
        Ok(ChangedBytes { memory_bytes: 0, disk_bytes: stats::captured("disk", written) })
    }

    /// Adds what the run has needed so far to the working set of its snapshot.
    pub fn record_working_set(&self) -> Result<(), Error> {
        let touched = self.memory()?.fault_handler().map(|memory| memory.take_touched());
        self.working_set()?.extend(touched.unwrap_or_default());
        Ok(())
    }

    /// Does all that a capture needs and that need not happen while the VM is stopped.
    pub async fn prepare_capture(&self, contents: Contents) -> Result<(), Error> {
        self.await_copies(1).await;
        let base = self.base.lock().clone();
        let empty = |space| move || self.snapshots.empty_layer(space, self.shape);
        if let Some(merge) = Merge::of_smallest(&base.memory, empty(Space::Memory)).await? {
            self.rebase(|image| merge.apply(&mut image.memory));
        }
        if let Some(merge) = Merge::of_smallest(&base.disk, empty(Space::Disk)).await? {
            self.disk.apply_merge(&merge);
            self.rebase(|image| merge.apply(&mut image.disk));
        }
        if contents == Contents::Everything {
            match self.memory()? {
                Ram::Mapped(mapped) => spawn_blocking(move || mapped.write_protect()).await??,
                // Its jail has room for one capture.
                Ram::External(_) => self.await_copies(MAX_COPYING).await,
            }
        }
        self.disk.check_not_waiting()
    }

    /// Leaves sparse stored layers out of the next capture, if that can be done soon.
    pub async fn compact(&self, contents: Contents, exempt: &[SnapshotId]) {
        let compact = async {
            let base = self.base.lock().clone();
            let empty = |space| move || self.snapshots.empty_layer(space, self.shape);
            if contents == Contents::Everything
                && let Some(merge) =
                    Merge::of_sparse(&base.memory, exempt, empty(Space::Memory)).await?
            {
                self.rebase(|image| merge.apply(&mut image.memory));
            }
            // With what has been overwritten since, so the fold has too little for `base`, which
            // keeps the old layers until the seal.
            let disk = self.disk.extents();
            if let Some(merge) = Merge::of_sparse(&disk, exempt, empty(Space::Disk)).await? {
                self.disk.apply_merge(&merge);
            }
            Ok(())
        };
        let compacted = tokio::time::timeout(LONGEST_COMPACTION, compact).await;
        if let Err(error) =
            compacted.context("read sparse layers in time").map_err(Error::from).flatten()
        {
            tracing::warn!(error = forkyard_rpc::chain(&error), "a capture is not compacted");
        }
    }

    fn rebase(&self, change: impl FnOnce(&mut Image)) -> Arc<Image> {
        let mut base = self.base.lock();
        let mut image = Image::clone(&base);
        change(&mut image);
        let before = std::mem::replace(&mut *base, self.snapshots.track_image(image));
        self.snapshots.discard(before);
        base.clone()
    }

    /// Makes the stopped VM's state a snapshot, which children can start from at once.
    pub async fn take_capture(
        self: Arc<Self>,
        id: SnapshotId,
        devices: Vec<u8>,
    ) -> Result<ChangedBytes, Error> {
        let slot = self.copy_slots.clone().acquire_owned().await;
        let (sender, receiver) = tokio::sync::oneshot::channel();
        // A task of its own, so that a caller that gives up leaves no capture half made.
        tokio::spawn(async move {
            let (vm, copy_now) = (self.clone(), self.copy_now.notified());
            match spawn_blocking(move || vm.capture_blocking(id, devices)).await? {
                Err(error) => drop(sender.send(Err(error))),
                Ok((changed, copy)) => {
                    _ = sender.send(Ok(changed));
                    _ = tokio::time::timeout(COPY_DELAY, copy_now).await;
                    spawn_blocking(copy).await?;
                }
            }
            drop(slot);
            Ok::<_, Error>(())
        });
        receiver.await.map_err(|_| Error::Lost("the capture was cut short".into()))?
    }

    /// Does the part of a capture that needs the VM stopped, and returns the rest.
    fn capture_blocking(
        self: Arc<Self>,
        id: SnapshotId,
        devices: Vec<u8>,
    ) -> Result<(ChangedBytes, impl FnOnce()), Error> {
        self.failure.check()?;
        let memory = self.memory()?;
        let inherited = self.working_set()?;
        let working_set =
            self.next_working_set.get_or_init(|| WorkingSet::new(inherited.chunks())).clone();
        let next_head = self.snapshots.empty_layer(Space::Disk, self.shape)?;
        let guard = self.capture_lock.lock();
        let capture = match &memory {
            Ram::Mapped(mapped) => mapped.take_capture()?,
            Ram::External(external) => external.take_capture()?,
        };
        let (disk, written) = self.disk.rotate_head(next_head);

        let image = self.rebase(|image| {
            image.memory.overlay(capture.pages.iter().cloned(), &capture.layer);
            image.disk = disk;
        });
        drop(guard);
        let snapshot = Snapshot { shape: self.shape, image: image.clone(), devices, working_set };
        self.snapshots.insert(id, snapshot);

        let dirty = capture.pages.iter().map(ExactSizeIterator::len).sum();
        let memory_bytes = stats::captured("memory", dirty);
        Ok((
            ChangedBytes { memory_bytes, disk_bytes: stats::captured("disk", written) },
            move || {
                let copied = match &memory {
                    Ram::Mapped(mapped) => mapped.copy_and_remap(&capture),
                    Ram::External(_) => capture.layer.copy_all(),
                };
                if let Err(error) = copied {
                    tracing::error!(snapshot = %id, error = forkyard_rpc::chain(&error), "lost a capture");
                    self.remove_lost_capture(&capture);
                }
                // Until here it has kept its layer from being trimmed under the remap.
                self.snapshots.discard(image);
            },
        ))
    }

    /// Takes a lost capture's layer out of `base`. Where that leaves gaps, the pages are dirty again,
    /// and the next capture fills them.
    fn remove_lost_capture(&self, lost: &Capture) {
        let replacement_layer = lost.replacement_layer(pages_in(self.shape.memory_mib));
        let Ok(replacement_layer) =
            replacement_layer.inspect_err(|error| self.failure.raise(error))
        else {
            return;
        };
        let _guard = self.capture_lock.lock();
        self.rebase(|image| {
            let kept = image.memory.iter().filter_map(|(range, layer)| {
                Some((
                    range,
                    if *layer == lost.layer { replacement_layer.clone()? } else { layer.clone() },
                ))
            });
            image.memory = kept.collect();
        });
    }

    /// Returns once no child depends on the VM's process any more.
    pub async fn close(&self) {
        self.await_copies(MAX_COPYING).await;
        self.failure.raise(&Error::Lost("the VM was closed".into()));
        if let Some(memory) = self.memory.get().and_then(Ram::fault_handler) {
            memory.close();
        }
    }

    /// Waits until there is room for that many more captures.
    async fn await_copies(&self, slots: u32) {
        if self.copy_slots.available_permits() < slots as usize {
            self.copy_now.notify_waiters();
            drop(self.copy_slots.acquire_many(slots).await);
        }
    }

    fn memory(&self) -> Result<Ram, Error> {
        self.memory.get().cloned().ok_or(Error::Misuse("the VM is not attached"))
    }

    fn working_set(&self) -> Result<&WorkingSet, Error> {
        self.working_set.get().ok_or(Error::Misuse("the VM is not bound"))
    }
}

#[cfg(test)]
mod tests;
