//! One VM as the pager knows it: its memory, its disk, and the image that they last equalled.
//!
//! Its worker makes one call at a time. A capture goes on in the background after `seal` has
//! returned, and holds `capturing` until it is settled.

use std::sync::{Arc, OnceLock};

use forkyard_image::pages_in;
use forkyard_model::{Shape, SnapshotId};
use forkyard_rpc::pager::{Sealed, Source};
use forkyard_sys::mapping::Listener;
use parking_lot::Mutex;
use tokio::task::spawn_blocking;

use crate::disk::{self, Disk};
use crate::error::{Alarm, Doing, Error};
use crate::image::{Extents, Image};
use crate::layer::Space;
use crate::library::fold::Fold;
use crate::library::{Library, Snapshot, WorkingSet};
use crate::memory::Memory;
use crate::stats;

pub struct Vm {
    library: Arc<Library>,
    shape: Shape,
    listener: Mutex<Option<Listener>>,
    memory: OnceLock<Attached>,
    pub disk: Arc<Disk>,
    /// The VM is this image, plus its dirty pages and the head of its disk.
    base: Mutex<Arc<Image>>,
    /// Set when the VM is bound.
    working_set: OnceLock<WorkingSet>,
    capturing: Arc<tokio::sync::Mutex<()>>,
    pub alarm: Alarm,
}

/// The thread that answers faults holds the memory too, so it must be told when no `Vm` does: an
/// attach can finish after its caller has given up, or after the VM was closed.
struct Attached(Arc<Memory>);

impl Drop for Attached {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl Vm {
    pub fn new(library: Arc<Library>, shape: Shape, listener: Listener) -> Result<Self, Error> {
        let alarm = Alarm::default();
        let head = library.empty_layer(Space::Disk, shape)?;
        Ok(Self {
            library,
            shape,
            listener: Mutex::new(Some(listener)),
            memory: OnceLock::new(),
            disk: Arc::new(Disk::new(pages_in(shape.disk_mib), head, alarm.clone())),
            base: Mutex::default(),
            working_set: OnceLock::new(),
            capturing: Arc::default(),
            alarm,
        })
    }

    /// Takes over the memory of the VMM that has connected.
    pub async fn attach(&self) -> Result<(), Error> {
        let listener =
            self.listener.lock().take().ok_or(Error::Misuse("it is attached already"))?;
        let (pages, alarm) = (pages_in(self.shape.memory_mib), self.alarm.clone());
        let attach = move || {
            Memory::attach(listener.accept().doing("meet the VMM")?, pages, alarm).map(Attached)
        };
        let memory = spawn_blocking(attach).await??;
        self.library.watch(&self.memory.get_or_init(|| memory).0);
        Ok(())
    }

    /// Gives an empty VM its contents, and returns the state of its devices.
    pub async fn bind(&self, source: Source) -> Result<Vec<u8>, Error> {
        let snapshot = match source {
            Source::Snapshot(id) => self.library.snapshot(id).await?,
            Source::DiskOf(id) => {
                let whole = self.library.snapshot(id).await?;
                Arc::new(self.disk_only(whole.shape, whole.image.disk.clone()))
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

        let prefetch = tokio::spawn({
            let (snapshot, alarm) = (snapshot.clone(), self.alarm.clone());
            async move {
                tokio::select! {
                    () = snapshot.prefetch() => {}
                    _ = alarm.raised() => {}
                }
            }
        });
        let (mapped, image) = (memory.clone(), snapshot.image.clone());
        spawn_blocking(move || mapped.bind(&image.memory)).await??;
        let chunks = snapshot.working_set.chunks();
        tokio::spawn(async move {
            // Whatever fails here fails again in a fault, if the guest needs it.
            _ = prefetch.await;
            spawn_blocking(move || memory.premap(chunks));
        });
        Ok(snapshot.devices.clone())
    }

    fn disk_only(&self, shape: Shape, disk: Extents) -> Snapshot {
        let image = self.library.admit(Image { memory: Extents::default(), disk });
        Snapshot { shape, image, devices: Vec::new(), working_set: WorkingSet::default() }
    }

    /// Makes the stopped VM's disk a snapshot.
    pub async fn seal_disk(&self, id: SnapshotId) -> Result<Sealed, Error> {
        let _settled = self.capturing.lock().await;
        self.alarm.check()?;
        let (disk, written) = self.disk.seal(self.library.empty_layer(Space::Disk, self.shape)?);
        let before = self.base.lock().clone();
        let image = Image { memory: before.memory.clone(), disk: disk.clone() };
        *self.base.lock() = self.library.admit(image);
        self.library.hold(id, self.disk_only(self.shape, disk));
        Ok(Sealed { memory_bytes: 0, disk_bytes: stats::captured("disk", written) })
    }

    /// Adds what the run has needed so far to the working set of its snapshot.
    pub fn learn(&self) -> Result<(), Error> {
        self.working_set()?.extend(self.memory()?.take_touched());
        Ok(())
    }

    /// Does all that a capture needs and that need not happen while the VM is stopped.
    pub async fn prepare(&self) -> Result<(), Error> {
        let _settled = self.capturing.lock().await;
        let base = self.base.lock().clone();
        let empty = |space| move || self.library.empty_layer(space, self.shape);
        let memory = Fold::of(&base.memory, empty(Space::Memory)).await?;
        let disk = Fold::of(&base.disk, empty(Space::Disk)).await?;
        if memory.is_none() && disk.is_none() {
            return Ok(());
        }
        let mut folded = Image::clone(&base);
        if let Some(fold) = memory {
            fold.apply(&mut folded.memory);
        }
        if let Some(fold) = disk {
            fold.apply(&mut folded.disk);
            self.disk.fold(&fold);
        }
        *self.base.lock() = self.library.admit(folded);
        Ok(())
    }

    /// Makes the stopped VM's state a snapshot, which children can start from at once.
    pub async fn seal(self: Arc<Self>, id: SnapshotId, devices: Vec<u8>) -> Result<Sealed, Error> {
        let capturing = self.capturing.clone().lock_owned().await;
        let (sealed, done) = tokio::sync::oneshot::channel();
        spawn_blocking(move || {
            let _capturing = capturing;
            match self.freeze(id, devices) {
                Err(error) => drop(sealed.send(Err(error))),
                Ok((changed, settle)) => {
                    _ = sealed.send(Ok(changed));
                    settle();
                }
            }
        });
        done.await.map_err(|_| Error::Lost("the capture was cut short".into()))?
    }

    /// Does the part of a capture that needs the VM stopped, and returns the rest.
    fn freeze(&self, id: SnapshotId, devices: Vec<u8>) -> Result<(Sealed, impl FnOnce()), Error> {
        self.alarm.check()?;
        let memory = self.memory()?;
        let working_set = WorkingSet::new(self.working_set()?.chunks());
        let next_head = self.library.empty_layer(Space::Disk, self.shape)?;
        let capture = memory.freeze()?;
        let (disk, written) = self.disk.seal(next_head);

        let before = self.base.lock().clone();
        let mut extents = before.memory.clone();
        extents.overlay(capture.ranges.iter().cloned(), &capture.layer);
        let image = self.library.admit(Image { memory: extents, disk });
        *self.base.lock() = image.clone();
        let snapshot = Snapshot { shape: self.shape, image: image.clone(), devices, working_set };
        self.library.hold(id, snapshot);

        let dirty = capture.ranges.iter().map(ExactSizeIterator::len).sum();
        let memory_bytes = stats::captured("memory", dirty);
        Ok((Sealed { memory_bytes, disk_bytes: stats::captured("disk", written) }, move || {
            if let Err(error) = memory.settle(&capture) {
                tracing::error!(snapshot = %id, error = forkyard_rpc::chain(&error), "lost a capture");
                let undone = Image { memory: before.memory.clone(), disk: image.disk.clone() };
                *self.base.lock() = self.library.admit(undone);
            }
            self.library.discard(before);
        }))
    }

    /// Returns once no child depends on the VM's process any more.
    pub async fn close(&self) {
        let _settled = self.capturing.lock().await;
        self.alarm.raise(&Error::Lost("the VM was closed".into()));
        if let Some(Attached(memory)) = self.memory.get() {
            memory.close();
        }
    }

    fn memory(&self) -> Result<Arc<Memory>, Error> {
        Ok(self.memory.get().ok_or(Error::Misuse("the VM is not attached"))?.0.clone())
    }

    fn working_set(&self) -> Result<&WorkingSet, Error> {
        self.working_set.get().ok_or(Error::Misuse("the VM is not bound"))
    }
}

#[cfg(test)]
mod tests;
