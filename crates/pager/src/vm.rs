//! One VM as the pager knows it: its memory, its disk, and the image that they last equalled.
//!
//! Its worker makes one call at a time. A capture goes on in the background after `seal` has
//! returned, and holds one of `unsettled` until it has been copied.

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
use crate::error::{Alarm, Error};
use crate::image::{Extents, Image, Reading};
use crate::layer::Space;
use crate::library::fold::Fold;
use crate::library::{Library, Snapshot, WorkingSet};
use crate::memory::{Capture, External, Mapped, Memory};
use crate::stats;

/// A capture need not wait for those before it to be copied, up to this many.
const MAX_UNSETTLED: u32 = 4;

/// How long the copy of a capture is put off. It would take a processor, and its layer's lock, from
/// the children that are starting, which copy the few pages that they need themselves.
const HEAD_START: Duration = Duration::from_millis(200);

/// Compaction only saves space, so a capture does not wait longer for a store that is slow or down.
const LONGEST_COMPACTION: Duration = Duration::from_secs(5);

pub struct Vm {
    library: Arc<Library>,
    pub shape: Shape,
    listener: Mutex<Option<Listener>>,
    memory: OnceLock<Ram>,
    pub disk: Disk,
    /// The VM is this image, plus its dirty pages and the head of its disk.
    base: Mutex<Arc<Image>>,
    /// Set when the VM is bound.
    working_set: OnceLock<WorkingSet>,
    /// That of its own captures.
    bequest: OnceLock<WorkingSet>,
    unsettled: Arc<Semaphore>,
    /// Held from taking the dirty pages until `base` has them. If a lost capture left `base` in
    /// between, the new one would have gaps, and so zeros, for its pages.
    freezing: Mutex<()>,
    /// Ends the head starts, since something waits for the copies.
    hurry: Notify,
    pub alarm: Alarm,
}

#[derive(Clone)]
enum Ram {
    Mapped(Arc<Mapped>),
    External(Arc<External>),
}

impl Ram {
    fn faults(&self) -> Option<&Arc<Memory>> {
        match self {
            Self::Mapped(mapped) => Some(&mapped.memory),
            Self::External(external) => external.faults.get().map(|served| &**served),
        }
    }
}

impl Vm {
    pub fn new(library: Arc<Library>, shape: Shape, listener: Listener) -> Result<Self, Error> {
        let disk = Disk::new(library.empty_layer(Space::Disk, shape)?, library.room.clone());
        Ok(Self {
            library,
            shape,
            listener: Mutex::new(Some(listener)),
            memory: OnceLock::new(),
            disk,
            base: Mutex::default(),
            working_set: OnceLock::new(),
            bequest: OnceLock::new(),
            freezing: Mutex::default(),
            hurry: Notify::new(),
            unsettled: Semaphore::new(MAX_UNSETTLED as usize).into(),
            alarm: Alarm::default(),
        })
    }

    /// Takes over the memory of the VMM that has connected.
    pub async fn attach(&self) -> Result<(), Error> {
        let listener = self.take_listener()?;
        let (pages, alarm) = (pages_in(self.shape.memory_mib), self.alarm.clone());
        let attach =
            move || Mapped::attach(listener.accept().context("meet the VMM")?, pages, alarm);
        let mapped = spawn_blocking(attach).await??;
        self.library.watch(&mapped.memory);
        _ = self.memory.set(Ram::Mapped(mapped.into()));
        Ok(())
    }

    /// For a VMM that maps its own memory, and whose root is `jail`.
    pub fn attach_external(&self, jail: OwnedFd) -> Result<(), Error> {
        let external = External::new(pages_in(self.shape.memory_mib), jail, self.take_listener()?);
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
            Source::Snapshot(id) => self.library.snapshot(id).await?,
            Source::DiskOf(id) => {
                let whole = self.library.snapshot(id).await?;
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
        for loan in snapshot.image.loans() {
            let alarm = self.alarm.clone();
            tokio::spawn(async move {
                tokio::select! {
                    ended = loan.ended() => ended.unwrap_or_else(|error| alarm.raise(&error)),
                    _ = alarm.raised() => {}
                }
            });
        }
        let prefetch = tokio::spawn({
            let (snapshot, alarm) = (snapshot.clone(), self.alarm.clone());
            async move {
                tokio::select! {
                    () = snapshot.prefetch() => {}
                    _ = alarm.raised() => {}
                }
            }
        });
        let (image, chunks) = (snapshot.image.clone(), snapshot.working_set.chunks());
        match memory {
            Ram::Mapped(mapped) => {
                let memory = Arc::clone(&mapped.memory);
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
                _ = external.file.set(self.library.admit(memory));
            }
            Ram::External(external) => {
                let (library, alarm) = (self.library.clone(), self.alarm.clone());
                // The VMM connects only once it has the state of its devices.
                spawn_blocking(move || match external.serve(image.memory.clone(), alarm.clone()) {
                    Ok(memory) => library.watch(memory),
                    Err(error) => alarm.raise(&error),
                });
            }
        }
        Ok(snapshot.devices.clone())
    }

    /// As [`Disk::read`], for the file that an external VMM has mapped.
    pub fn read_memory(&self, offset: u64, length: usize) -> Result<(Reading, usize), Error> {
        let Some(Ram::External(external)) = self.memory.get() else {
            return Err(Error::Misuse("the VM is not external"));
        };
        let image = external.file.get().ok_or(Error::Misuse("the VM is not bound to a file"))?;
        let (pages, skip) = disk::covering(offset, length);
        Ok((Reading::start(&image.memory, pages)?, skip))
    }

    fn disk_only(&self, shape: Shape, disk: Extents) -> Snapshot {
        let image = self.library.admit(Image { memory: Extents::default(), disk });
        Snapshot { shape, image, devices: Vec::new(), working_set: WorkingSet::default() }
    }

    /// Makes the stopped VM's disk a snapshot.
    pub fn seal_disk(&self, id: SnapshotId) -> Result<ChangedBytes, Error> {
        self.alarm.check()?;
        let (disk, written) = self.disk.seal(self.library.empty_layer(Space::Disk, self.shape)?);
        self.rebase(|image| image.disk = disk.clone());
        self.library.hold(id, self.disk_only(self.shape, disk));
        Ok(ChangedBytes { memory_bytes: 0, disk_bytes: stats::captured("disk", written) })
    }

    /// Adds what the run has needed so far to the working set of its snapshot.
    pub fn learn(&self) -> Result<(), Error> {
        let touched = self.memory()?.faults().map(|memory| memory.take_touched());
        self.working_set()?.extend(touched.unwrap_or_default());
        Ok(())
    }

    /// Does all that a capture needs and that need not happen while the VM is stopped.
    pub async fn prepare(&self, contents: Contents) -> Result<(), Error> {
        self.await_copies(1).await;
        let base = self.base.lock().clone();
        let empty = |space| move || self.library.empty_layer(space, self.shape);
        if let Some(fold) = Fold::of(&base.memory, empty(Space::Memory)).await? {
            self.rebase(|image| fold.apply(&mut image.memory));
        }
        if let Some(fold) = Fold::of(&base.disk, empty(Space::Disk)).await? {
            self.disk.fold(&fold);
            self.rebase(|image| fold.apply(&mut image.disk));
        }
        if contents == Contents::Everything {
            match self.memory()? {
                Ram::Mapped(mapped) => spawn_blocking(move || mapped.chill()).await??,
                // Its jail has room for one capture.
                Ram::External(_) => self.await_copies(MAX_UNSETTLED).await,
            }
        }
        self.disk.check_not_waiting()
    }

    /// Leaves sparse stored layers out of the next capture, if that can be done soon.
    pub async fn compact(&self, contents: Contents, spared: &[SnapshotId]) {
        let compact = async {
            let base = self.base.lock().clone();
            let empty = |space| move || self.library.empty_layer(space, self.shape);
            if contents == Contents::Everything
                && let Some(fold) =
                    Fold::of_sparse(&base.memory, spared, empty(Space::Memory)).await?
            {
                self.rebase(|image| fold.apply(&mut image.memory));
            }
            // With what has been overwritten since, so the fold has too little for `base`, which
            // keeps the old layers until the seal.
            let disk = self.disk.extents();
            if let Some(fold) = Fold::of_sparse(&disk, spared, empty(Space::Disk)).await? {
                self.disk.fold(&fold);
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
        let before = std::mem::replace(&mut *base, self.library.admit(image));
        self.library.discard(before);
        base.clone()
    }

    /// Makes the stopped VM's state a snapshot, which children can start from at once.
    pub async fn seal(
        self: Arc<Self>,
        id: SnapshotId,
        devices: Vec<u8>,
    ) -> Result<ChangedBytes, Error> {
        let unsettled = self.unsettled.clone().acquire_owned().await;
        let (sealed, done) = tokio::sync::oneshot::channel();
        // A task of its own, so that a caller that gives up leaves no capture half made.
        tokio::spawn(async move {
            let (vm, hurry) = (self.clone(), self.hurry.notified());
            match spawn_blocking(move || vm.freeze(id, devices)).await? {
                Err(error) => drop(sealed.send(Err(error))),
                Ok((changed, settle)) => {
                    _ = sealed.send(Ok(changed));
                    _ = tokio::time::timeout(HEAD_START, hurry).await;
                    spawn_blocking(settle).await?;
                }
            }
            drop(unsettled);
            Ok::<_, Error>(())
        });
        done.await.map_err(|_| Error::Lost("the capture was cut short".into()))?
    }

    /// Does the part of a capture that needs the VM stopped, and returns the rest.
    fn freeze(
        self: Arc<Self>,
        id: SnapshotId,
        devices: Vec<u8>,
    ) -> Result<(ChangedBytes, impl FnOnce()), Error> {
        self.alarm.check()?;
        let memory = self.memory()?;
        let inherited = self.working_set()?;
        let working_set = self.bequest.get_or_init(|| WorkingSet::new(inherited.chunks())).clone();
        let next_head = self.library.empty_layer(Space::Disk, self.shape)?;
        let freezing = self.freezing.lock();
        let capture = match &memory {
            Ram::Mapped(mapped) => mapped.freeze()?,
            Ram::External(external) => external.freeze()?,
        };
        let (disk, written) = self.disk.seal(next_head);

        let image = self.rebase(|image| {
            image.memory.overlay(capture.pages.iter().cloned(), &capture.layer);
            image.disk = disk;
        });
        drop(freezing);
        let snapshot = Snapshot { shape: self.shape, image: image.clone(), devices, working_set };
        self.library.hold(id, snapshot);

        let dirty = capture.pages.iter().map(ExactSizeIterator::len).sum();
        let memory_bytes = stats::captured("memory", dirty);
        Ok((
            ChangedBytes { memory_bytes, disk_bytes: stats::captured("disk", written) },
            move || {
                let settled = match &memory {
                    Ram::Mapped(mapped) => mapped.settle(&capture),
                    Ram::External(_) => capture.layer.copy_all(),
                };
                if let Err(error) = settled {
                    tracing::error!(snapshot = %id, error = forkyard_rpc::chain(&error), "lost a capture");
                    self.disown(&capture);
                }
                // Until here it has kept its layer from being trimmed under the remap.
                self.library.discard(image);
            },
        ))
    }

    /// Takes a lost capture's layer out of `base`. Where that leaves gaps, the pages are dirty again,
    /// and the next capture fills them.
    fn disown(&self, lost: &Capture) {
        let stand_in = lost.stand_in(pages_in(self.shape.memory_mib));
        let Ok(stand_in) = stand_in.inspect_err(|error| self.alarm.raise(error)) else { return };
        let _freezing = self.freezing.lock();
        self.rebase(|image| {
            let kept = image.memory.iter().filter_map(|(range, layer)| {
                Some((range, if *layer == lost.layer { stand_in.clone()? } else { layer.clone() }))
            });
            image.memory = kept.collect();
        });
    }

    /// Returns once no child depends on the VM's process any more.
    pub async fn close(&self) {
        self.await_copies(MAX_UNSETTLED).await;
        self.alarm.raise(&Error::Lost("the VM was closed".into()));
        if let Some(memory) = self.memory.get().and_then(Ram::faults) {
            memory.close();
        }
    }

    /// Waits until there is room for that many more captures.
    async fn await_copies(&self, room: u32) {
        if self.unsettled.available_permits() < room as usize {
            self.hurry.notify_waiters();
            drop(self.unsettled.acquire_many(room).await);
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
