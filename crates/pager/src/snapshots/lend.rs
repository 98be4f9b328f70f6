//! Serves a pending snapshot to the workers that borrow it.

use std::sync::Weak;

use forkyard_model::SnapshotId;
use forkyard_rpc::lender::{MAX_WANTED_CHUNKS, Wanted};
use forkyard_snapshot_format::{Chunk, Frame, Page};
use forkyard_sys::IoContext;

use super::LocalSnapshots;
use crate::error::Error;

impl LocalSnapshots {
    /// Encodes the manifest of a snapshot as it stands, with an alias for each layer that is not
    /// stored yet.
    pub async fn draft(&self, id: SnapshotId) -> Result<Vec<u8>, Error> {
        let snapshot = self.get_or_load(id).await?;
        let draft = snapshot.manifest(id, self.fix_layouts(&snapshot))?.encode();
        Ok(draft.map_err(std::io::Error::other).context("describe a snapshot")?)
    }

    pub async fn frames(&self, Wanted { alias, chunks }: Wanted) -> Result<Vec<Frame>, Error> {
        if chunks.len() > MAX_WANTED_CHUNKS {
            return Err(Error::Misuse("too many chunks are wanted at once"));
        }
        if chunks.iter().any(|chunk| *chunk >= Chunk::of(Page::MAX)) {
            return Err(Error::Misuse("no layer has such a chunk"));
        }
        let layer = self.named_layers.lock().get(&alias).and_then(Weak::upgrade);
        layer.ok_or(Error::Misuse("that layer is not lent any more"))?.lend(chunks).await
    }
}
