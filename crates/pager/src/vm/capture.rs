//! Takes a capture of a VM, which is stopped for only the second of these four steps.
//! 1. **Write-protect** ([`Vm::prepare_capture`]). While the guest runs, the dirty pages are
//!    write-protected, so that the next step has only the pages written since then to deal with.
//! 2. **Take the capture** ([`Vm::take_capture`]). With the VM stopped, the rest of the dirty pages
//!    are write-protected, and all of them become the pending contents of a new layer. The disk's
//!    head is rotated. Nothing is copied, yet the snapshot now exists: the VM may run again, and
//!    children may start.
//! 3. **Copy.** After a short delay, a background task copies the pages into the layer. A page that
//!    the guest is about to write, or that a child needs, is copied at once instead. If the copy
//!    fails, the snapshot is lost, and the VM's next capture has its pages.
//! 4. **Remap.** The pages that the guest has not written since are mapped from the new layer, which
//!    frees the VM's own copy of them. Steps 3 and 4 take turns, a piece of memory at a time.
//!
//! [`crate::memory::GuestMemory`] has the methods for these steps. A VMM that tracks its own dirty pages
//! needs no write protection and cannot be remapped.

use std::sync::Arc;
use std::time::{Duration, Instant};

use forkyard_model::{Contents, SnapshotId};
use forkyard_rpc::pager::ChangedBytes;
use tokio::task::{block_in_place, spawn_blocking};

use super::Vm;
use crate::error::Error;
use crate::layer::Space;
use crate::memory::Capture;
use crate::snapshots::Snapshot;
use crate::stats;
use crate::working_set::WorkingSet;

/// A capture need not wait for those before it to be copied, up to this many.
pub const MAX_COPYING: u32 = 4;

/// How long the copy of a capture is delayed. The copy would take a processor, and its layer's
/// lock, from the children that are starting, which copy the few pages that they need themselves.
const COPY_DELAY: Duration = Duration::from_millis(200);

/// How long a worker may need its VMM to run: before it takes a capture, which covers a slow flush,
/// and afterwards, to resume the guest.
const LONGEST_PREPARATION: Duration = Duration::from_secs(150);
const LONGEST_RESUME: Duration = Duration::from_secs(2);

impl Vm {
    pub fn is_being_captured(&self) -> bool {
        self.capturing_until.lock().is_some_and(|until| Instant::now() < until)
    }

    /// Whether the guest's writes have to be copied, and so take memory that its VMM does not show.
    pub fn is_being_copied(&self) -> bool {
        self.copy_slots.available_permits() < MAX_COPYING as usize
    }

    fn expect_capture_for(&self, time: Duration) {
        *self.capturing_until.lock() = Some(Instant::now() + time);
    }

    /// Does all that a capture needs and that need not happen while the VM is stopped.
    pub async fn prepare_capture(&self, contents: Contents) -> Result<(), Error> {
        self.await_copies(1).await;
        self.limit_layers().await?;
        if contents == Contents::Everything {
            let memory = self.memory()?.clone();
            if !memory.captures_may_overlap() {
                self.await_copies(MAX_COPYING).await;
            }
            memory.write_protect().await?;
        }
        self.disk.check_not_waiting()?;
        self.expect_capture_for(LONGEST_PREPARATION);
        Ok(())
    }

    /// Makes the stopped VM's disk a snapshot.
    pub fn take_disk_capture(&self, id: SnapshotId) -> Result<ChangedBytes, Error> {
        self.failure.check()?;
        self.expect_capture_for(LONGEST_RESUME);
        let _guard = block_in_place(|| self.capture_lock.lock());
        let (disk, written) =
            self.disk.rotate_head(self.snapshots.empty_layer(Space::Disk, self.shape)?);
        self.rebase(|image| image.disk = disk.clone());
        self.snapshots.insert(id, self.disk_only(self.shape, disk));
        Ok(ChangedBytes { memory_bytes: 0, disk_bytes: stats::captured("disk", written) })
    }

    /// Makes the stopped VM's state a snapshot, which children can start from at once.
    pub async fn take_capture(
        self: Arc<Self>,
        id: SnapshotId,
        devices: Vec<u8>,
    ) -> Result<ChangedBytes, Error> {
        let slot = self.copy_slots.clone().acquire_owned().await;
        let (sender, receiver) = tokio::sync::oneshot::channel();
        // The capture has a task of its own, so that a caller that gives up leaves none half made.
        tokio::spawn(async move {
            let vm = self.clone();
            let copy_now = self.copy_now.notified();
            match spawn_blocking(move || vm.capture_blocking(id, devices)).await? {
                Err(error) => drop(sender.send(Err(error))),
                Ok((changed, copy_and_remap)) => {
                    _ = sender.send(Ok(changed));
                    _ = tokio::time::timeout(COPY_DELAY, copy_now).await;
                    spawn_blocking(copy_and_remap).await?;
                }
            }
            drop(slot);
            Ok::<_, Error>(())
        });
        receiver.await.map_err(|_| Error::Lost("the capture was cut short".into()))?
    }

    /// Does the part of a capture that needs the VM stopped, and returns a closure that copies and
    /// remaps.
    pub(super) fn capture_blocking(
        self: Arc<Self>,
        id: SnapshotId,
        devices: Vec<u8>,
    ) -> Result<(ChangedBytes, impl FnOnce()), Error> {
        self.failure.check()?;
        let memory = self.memory()?.clone();
        let inherited = self.working_set()?;
        let working_set =
            self.next_working_set.get_or_init(|| WorkingSet::new(inherited.chunks())).clone();
        let next_head = self.snapshots.empty_layer(Space::Disk, self.shape)?;
        self.expect_capture_for(LONGEST_RESUME);
        let mut guard = self.capture_lock.lock();
        let capture = memory.take_capture()?;
        let (disk, written) = self.disk.rotate_head(next_head);

        let image = self.rebase(|image| {
            capture.apply(&mut image.memory);
            image.disk = disk;
        });
        let written_back = std::mem::take(&mut *guard);
        drop(guard);
        let snapshot = Snapshot::new(self.shape, image.clone(), devices, working_set);
        self.snapshots.insert(id, snapshot);

        let dirty = capture.pages.union(&written_back).map(|range| range.len()).sum();
        let memory_bytes = stats::captured("memory", dirty);
        let disk_bytes = stats::captured("disk", written);
        let copy_and_remap = move || {
            let is_tight =
                || self.snapshots.spill.is_wanted.load(std::sync::atomic::Ordering::Relaxed);
            if let Err(error) = memory.copy(&capture, &is_tight) {
                tracing::error!(snapshot = %id, error = forkyard_rpc::chain(&error), "lost a capture");
                self.remove_lost_capture(&capture);
            }
            // Until here, the image has kept the new layer from being trimmed during the remap.
            self.snapshots.discard(image);
        };
        Ok((ChangedBytes { memory_bytes, disk_bytes }, copy_and_remap))
    }

    /// Takes a lost capture's layer out of `base`. Where that leaves gaps, the pages are dirty again,
    /// and the next capture fills them.
    pub(super) fn remove_lost_capture(&self, lost: &Capture) {
        let replacement = lost.replacement_layer(self.pages());
        let Ok(replacement) = replacement.inspect_err(|error| self.failure.raise(error)) else {
            return;
        };
        let _guard = self.capture_lock.lock();
        self.rebase(|image| {
            let kept = image.memory.iter().filter_map(|(range, layer)| {
                Some((
                    range,
                    if *layer == lost.layer { replacement.clone()? } else { layer.clone() },
                ))
            });
            image.memory = kept.collect();
        });
    }

    /// Waits until `slots` more captures could be taken. With [`MAX_COPYING`], it waits for every
    /// copy.
    pub(super) async fn await_copies(&self, slots: u32) {
        if self.copy_slots.available_permits() < slots as usize {
            self.copy_now.notify_waiters();
            drop(self.copy_slots.acquire_many(slots).await);
        }
    }
}
