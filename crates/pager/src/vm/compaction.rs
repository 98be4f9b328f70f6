//! Merges a VM's layers before a capture, so that long lineages stay small.

use std::time::Duration;

use forkyard_model::{Contents, SnapshotId};
use forkyard_sys::IoContext;

use super::Vm;
use crate::error::Error;
use crate::image::merge::Merge;
use crate::layer::Space;

/// Compaction only saves space, so a capture does not wait longer for a store that is slow or down.
const LONGEST_COMPACTION: Duration = Duration::from_secs(5);

impl Vm {
    /// Merges the smallest layers of the memory and of the disk, if either has no room for another.
    pub async fn limit_layers(&self) -> Result<(), Error> {
        let base = self.base.lock().clone();
        let empty = |space| move || self.snapshots.empty_layer(space, self.shape);
        if let Some(merge) = Merge::of_smallest(&base.memory, empty(Space::Memory)).await? {
            self.rebase(|image| merge.apply(&mut image.memory));
        }
        if let Some(merge) = Merge::of_smallest(&base.disk, empty(Space::Disk)).await? {
            self.disk.apply_merge(&merge);
            self.rebase(|image| merge.apply(&mut image.disk));
        }
        Ok(())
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
            // The live disk is merged, not `base`. It lacks the pages that have been overwritten
            // since the last capture, so the merge has too little for `base`, which keeps the old
            // layers until the capture is taken.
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
}
