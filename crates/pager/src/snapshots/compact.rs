//! Rewrites the sparse layers of a snapshot between its capture and its upload.
//!
//! [`LocalSnapshots::get_or_load`] waits meanwhile. So runs, borrowers and every attempt at the
//! upload see one image, and none of them uses a layer that the snapshot's manifest leaves out.

use std::sync::Arc;
use std::time::Duration;

use forkyard_model::SnapshotId;
use forkyard_sys::IoContext;
use tokio::sync::watch;
use tokio::time::timeout;

use super::{LocalSnapshots, Snapshot};
use crate::error::Error;
use crate::image::Image;
use crate::image::merge::Merge;
use crate::image::sparse::{self, MAX_REWRITTEN_PAGES};
use crate::layer::Space;

/// Compaction only saves space, so an upload does not wait longer for a store that is slow or down.
const LONGEST_COMPACTION: Duration = Duration::from_secs(5);

impl LocalSnapshots {
    /// Starts to compact a snapshot that has just been captured, and that nothing has used yet.
    /// `adopt` is given each merge, so that the captured VM can let go of the old layers too.
    pub fn compact(
        self: &Arc<Self>,
        id: SnapshotId,
        exempt: Vec<SnapshotId>,
        adopt: impl Fn(Space, &Merge) + Send + 'static,
    ) {
        let Some(old) = self.by_id.lock().get(&id).and_then(|cell| cell.get().cloned()) else {
            return;
        };
        let (under_way, ended) = watch::channel(());
        self.compacting.lock().insert(id, ended);
        let snapshots = self.clone();
        tokio::spawn(async move {
            let (memory, disk) = tokio::join!(
                snapshots.merge_sparse(&old, Space::Memory, &exempt),
                snapshots.merge_sparse(&old, Space::Disk, &exempt),
            );
            tokio::task::spawn_blocking(move || {
                if memory.is_some() || disk.is_some() {
                    let mut image = Image::clone(&old.image);
                    memory.iter().for_each(|merge| merge.apply(&mut image.memory));
                    disk.iter().for_each(|merge| merge.apply(&mut image.disk));
                    // This image keeps the new layers from being trimmed until the VM has them.
                    let image = snapshots.track_image(image);
                    memory.iter().for_each(|merge| adopt(Space::Memory, merge));
                    disk.iter().for_each(|merge| adopt(Space::Disk, merge));
                    let new = Snapshot::new(
                        old.shape,
                        image,
                        old.devices.clone(),
                        old.working_set.clone(),
                    );
                    let cell = Arc::new(Arc::new(new).into());
                    snapshots.by_id.lock().entry(id).and_modify(|entry| *entry = cell);
                }
                snapshots.compacting.lock().remove(&id);
                drop(under_way);
                snapshots.discard(old);
            });
        });
    }

    pub(super) async fn await_compaction(&self, id: SnapshotId) {
        let ended = self.compacting.lock().get(&id).cloned();
        if let Some(mut ended) = ended {
            _ = ended.changed().await;
        }
    }

    /// Copies what it can in time of the live pages of the sparse layers, if there are any.
    async fn merge_sparse(
        &self,
        snapshot: &Snapshot,
        space: Space,
        exempt: &[SnapshotId],
    ) -> Option<Merge> {
        let extents = match space {
            Space::Memory => &snapshot.image.memory,
            Space::Disk => &snapshot.image.disk,
        };
        let mut merge = None;
        let copy = async {
            let old = sparse::find(extents, exempt).await?;
            if old.is_empty() {
                return Ok(());
            }
            let merge = merge.insert(Merge::new(old, self.empty_layer(space, snapshot.shape)?));
            merge.copy(extents, MAX_REWRITTEN_PAGES as usize, &self.spill).await
        };
        let copied = timeout(LONGEST_COMPACTION, copy).await.context("read sparse layers in time");
        if let Err(error) = copied.map_err(Error::from).flatten() {
            let error = forkyard_rpc::chain(&error);
            tracing::warn!(error, ?space, "a snapshot keeps some sparse layers");
        }
        merge
    }
}
