use std::sync::Arc;

use forkyard_rpc::pager::Source;
use forkyard_snapshot_format::pages_in;
use tokio::task::spawn_blocking;

use super::{Ram, Vm};
use crate::disk;
use crate::error::Error;
use crate::image::{Extents, Image};

impl Vm {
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

    /// Adds what the run has needed so far to the working set of its snapshot.
    pub fn record_working_set(&self) -> Result<(), Error> {
        let touched = self.memory()?.fault_handler().map(|memory| memory.take_touched());
        self.working_set()?.extend(touched.unwrap_or_default());
        Ok(())
    }
}
