//! Binds an empty VM to the snapshot or disk that its run starts from.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use forkyard_rpc::pager::Source;
use forkyard_snapshot_format::pages_in;

use super::Vm;
use crate::disk;
use crate::error::Error;
use crate::image::Image;
use crate::memory::Binding;
use crate::snapshots::Snapshot;

impl Vm {
    /// Gives an empty VM its contents, and returns the state of its devices.
    pub async fn bind(&self, source: Source, as_file: bool) -> Result<Vec<u8>, Error> {
        let restores = matches!(source, Source::Snapshot(_));
        let snapshot = self.load(source).await?;
        if snapshot.shape != self.shape {
            return Err(Error::Misuse("the snapshot is of another shape than the VM"));
        }
        let memory = self.memory()?.clone();
        (self.working_set.set(snapshot.working_set.clone()))
            .map_err(|_| Error::Misuse("it is bound already"))?;
        snapshot.count_start();
        *self.base.lock() = snapshot.image.clone();
        self.disk.bind(snapshot.image.disk.clone());

        self.fail_if_a_lender_does(&snapshot.image);
        let prefetch = tokio::spawn({
            let snapshot = snapshot.clone();
            let failure = self.failure.clone();
            async move {
                tokio::select! {
                    () = snapshot.prefetch() => {}
                    _ = failure.raised() => {}
                }
            }
        });
        let binding = Binding {
            image: snapshot.image.clone(),
            working_set: snapshot.working_set.chunks(),
            prefetch,
            restores,
            as_file,
            snapshots: self.snapshots.clone(),
            failure: self.failure.clone(),
        };
        memory.bind(binding).await?;
        self.is_bound.store(true, Ordering::Release);
        Ok(snapshot.devices.clone())
    }

    async fn load(&self, source: Source) -> Result<Arc<Snapshot>, Error> {
        Ok(match source {
            Source::Snapshot(id) => self.snapshots.get_or_load(id).await?,
            Source::DiskOf(id) => {
                let whole = self.snapshots.get_or_load(id).await?;
                // A template's build may boot this disk on other hardware, and with a larger disk.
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
        })
    }

    /// Fails the VM if a snapshot that `image` borrows from is lost. The guest might run on without
    /// the pages that this host lacks, but no snapshot of it could ever be stored.
    fn fail_if_a_lender_does(&self, image: &Image) {
        for remote in image.remote_snapshots() {
            let failure = self.failure.clone();
            tokio::spawn(async move {
                tokio::select! {
                    stored = remote.wait_until_stored() => {
                        stored.unwrap_or_else(|error| failure.raise(&error));
                    }
                    _ = failure.raised() => {}
                }
            });
        }
    }

    /// Adds what the run has needed so far to the working set of its snapshot.
    pub fn record_working_set(&self) -> Result<(), Error> {
        let touched = self.memory()?.fault_handler().map(|faults| faults.take_touched());
        self.working_set()?.extend(touched.unwrap_or_default());
        Ok(())
    }
}
