//! What a pager asks of the worker that has captured a snapshot, until that is in the store.

use forkyard_model::LayerId;
pub use forkyard_model::SnapshotId;
use forkyard_snapshot_format::{Chunk, Frame};
use serde::{Deserialize, Serialize};

pub use crate::worker::AwaitCapture;

include!(concat!(env!("OUT_DIR"), "/forkyard.v1.Lender.rs"));

/// This many chunks are 1 MiB. A fault that waits for one chunk of a request waits for them all.
pub const MAX_WANTED_CHUNKS: usize = 16;

/// An encoded manifest in which each layer that is not stored has an alias and a placeholder.
#[derive(Serialize, Deserialize)]
pub struct Draft(#[serde(with = "serde_bytes")] pub Vec<u8>);

/// An error says why the worker does not have the snapshot. The store may have it by now.
pub type Lent = Result<Draft, String>;

/// Chunks that a draft takes from one of its layers.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Wanted {
    pub alias: LayerId,
    pub chunks: Vec<Chunk>,
}

/// The frames of the wanted chunks. A chunk that has no frame is zeros.
pub type Frames = Vec<Frame>;

/// Whether the upload is still going on. The answer is false once it has ended, well or not, and
/// true after `POLL_WAIT`.
pub type Uploading = bool;
