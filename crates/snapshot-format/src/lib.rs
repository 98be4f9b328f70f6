//! The formats of manifests and layers, which `docs/internals/formats.md` specifies. This crate is
//! pure: it has no I/O, clock or randomness.
//!
//! An address space, memory or disk, is a run of 4 KiB pages. A layer has some of them, each at its
//! own address, and a manifest says which layer has which range.

mod chunk;
mod envelope;
mod extents;
mod layer;
mod manifest;

pub use chunk::{
    CHUNK_BYTES, CHUNK_PAGES, Chunk, Mask, PAGE_BYTES, Page, Pages, offset_of, pages_in, pieces,
};
pub use envelope::Envelope;
pub use extents::Extents;
pub use layer::{
    ENCRYPTED_LAYER_HEADER, ENCRYPTION_BYTES, Frame, FrameLocation, Index, IndexWriter,
    LAYER_HEADER, LayerRef, max_layer_bytes,
};
pub use manifest::{MAX_MANIFEST_BYTES, Manifest};

/// Why stored bytes cannot be used.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum FormatError {
    #[error("its checksum does not match")]
    Checksum,
    #[error("it has format version {0}, which this release does not know; upgrade this node")]
    Version(u8),
    #[error("it is malformed: {0}")]
    Malformed(String),
    #[error(
        "it names the key {0}, which is not among the keys here; if the region had that key, put it back"
    )]
    Key(forkyard_model::SealingKeyId),
    #[error("it is not encrypted, though all of this region's objects are")]
    NotEncrypted,
}

impl FormatError {
    pub fn malformed(cause: impl ToString) -> Self {
        Self::Malformed(cause.to_string())
    }
}
