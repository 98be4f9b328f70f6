//! A layer object: a header, one compressed frame for each chunk that is not all zeros, an index.

use std::collections::BTreeMap;
use std::ops::Range;

use forkyard_model::{LayerId, LayerUse};
use serde::{Deserialize, Serialize};

use crate::{CHUNK_BYTES, CHUNK_PAGES, Chunk, FormatError, Mask, PAGE_BYTES, Page, Pages};

const VERSION: u8 = 1;
pub const LAYER_HEADER: [u8; 4] = [VERSION, b'F', b'Y', b'L'];
pub const ENCRYPTED_LAYER_HEADER: [u8; 4] = [2, b'F', b'Y', b'L'];

/// How much longer each frame, and the index, is in an encrypted layer. The store encrypts them, and
/// the index describes them as they were before.
pub const ENCRYPTION_BYTES: usize = 36;

const ENTRY_BYTES: usize = 26;

/// Zstandard never grows a chunk by as much as a page.
const MAX_FRAME_BYTES: usize = CHUNK_BYTES + PAGE_BYTES;

/// The fastest level that still codes entropy: an upload delays a fork.
const LEVEL: i32 = 1;

/// The largest size that a layer with this many frames can have.
pub fn max_layer_bytes(frames: usize) -> u64 {
    (frames as u64 + 1) * (MAX_FRAME_BYTES + ENTRY_BYTES + ENCRYPTION_BYTES) as u64
}

fn overhead(encrypted: bool) -> u32 {
    if encrypted { ENCRYPTION_BYTES as u32 } else { 0 }
}

type Checksum = [u8; 16];

fn checksum(bytes: &[u8]) -> Checksum {
    let mut checksum = Checksum::default();
    blake3::Hasher::new().update(bytes).finalize_xof().fill(&mut checksum);
    checksum
}

/// How a manifest names a stored layer. It has the checksum of the index, which has that of each
/// frame.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct LayerRef {
    pub id: LayerId,
    index_offset: u64,
    frames: u32,
    #[serde(with = "serde_bytes")]
    index_checksum: Checksum,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    encrypted: bool,
}

impl LayerRef {
    /// Stands for a layer that is not stored. Nothing can be read through it.
    pub fn placeholder(id: LayerId) -> Self {
        Self {
            id,
            index_offset: 0,
            frames: 0,
            index_checksum: Checksum::default(),
            encrypted: false,
        }
    }

    pub fn is_placeholder(&self) -> bool {
        self.index_offset == 0
    }

    pub fn is_encrypted(&self) -> bool {
        self.encrypted
    }

    /// Where the index lies in the object, which ends with it.
    pub fn index_range(&self) -> Range<u64> {
        let length = 1 + u64::from(self.frames) * ENTRY_BYTES as u64;
        let length = length + u64::from(overhead(self.encrypted));
        self.index_offset..self.index_offset.saturating_add(length)
    }

    /// How many chunks the object has.
    pub fn frames(&self) -> u32 {
        self.frames
    }

    pub fn usage(&self) -> LayerUse {
        LayerUse { id: self.id, stored_bytes: self.index_range().end }
    }

    pub(crate) fn fits(&self, pages: Page) -> bool {
        self.frames <= pages.div_ceil(CHUNK_PAGES)
    }
}

/// One chunk, compressed.
#[derive(Serialize, Deserialize)]
pub struct Frame {
    chunk: Chunk,
    mask: Mask,
    #[serde(with = "serde_bytes")]
    checksum: Checksum,
    #[serde(with = "serde_bytes")]
    bytes: Vec<u8>,
}

impl Frame {
    /// Compresses each chunk into a frame. A chunk that is all zeros gets none.
    pub fn encode_all(chunks: impl IntoIterator<Item = Pages>) -> std::io::Result<Vec<Self>> {
        let mut compressor = zstd::bulk::Compressor::new(LEVEL)?;
        let encode = |pages: Pages| {
            let bytes = compressor.compress(&pages.bytes)?;
            Ok(Self { chunk: pages.chunk, mask: pages.mask, checksum: checksum(&bytes), bytes })
        };
        chunks.into_iter().filter(|pages| pages.mask != Mask::NONE).map(encode).collect()
    }

    pub fn decode(&self) -> Result<Pages, FormatError> {
        let Self { chunk, mask, checksum, .. } = *self;
        FrameLocation { chunk, mask, checksum, offset: 0, length: 0 }.decode(&self.bytes)
    }
}

/// Builds the index while frames are written after [`LAYER_HEADER`], in any order of chunks.
pub struct IndexWriter {
    bytes: Vec<u8>,
    offset: u64,
    encrypted: bool,
}

impl Default for IndexWriter {
    fn default() -> Self {
        Self::new(false)
    }
}

impl IndexWriter {
    pub fn new(encrypted: bool) -> Self {
        Self { bytes: vec![VERSION], offset: LAYER_HEADER.len() as u64, encrypted }
    }

    /// Where the next frame goes, or else the index.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// Adds a frame to the index, and returns the bytes to write next.
    pub fn push(&mut self, frame: Frame) -> Vec<u8> {
        self.bytes.extend(frame.chunk.0.to_le_bytes());
        self.bytes.extend(frame.mask.0.to_le_bytes());
        self.bytes.extend((frame.bytes.len() as u32).to_le_bytes());
        self.bytes.extend(frame.checksum);
        self.offset += frame.bytes.len() as u64 + u64::from(overhead(self.encrypted));
        frame.bytes
    }

    /// Returns the layer's reference, and what to write last.
    pub fn finish(&self, id: LayerId) -> (LayerRef, &[u8]) {
        let frames = (self.bytes.len() / ENTRY_BYTES) as u32;
        let index_checksum = checksum(&self.bytes);
        let Self { offset: index_offset, encrypted, .. } = *self;
        (LayerRef { id, index_offset, frames, index_checksum, encrypted }, &self.bytes)
    }
}

/// Where a chunk's frame lies in the object.
#[derive(Debug, Clone, Copy)]
pub struct FrameLocation {
    chunk: Chunk,
    mask: Mask,
    offset: u64,
    length: u32,
    checksum: Checksum,
}

impl FrameLocation {
    pub fn range(&self) -> Range<u64> {
        self.offset..self.offset + u64::from(self.length)
    }

    /// Checks the frame's bytes, and returns the frame still compressed.
    pub fn frame(&self, bytes: &[u8]) -> Result<Frame, FormatError> {
        if checksum(bytes) != self.checksum {
            return Err(FormatError::Checksum);
        }
        let Self { chunk, mask, checksum, .. } = *self;
        Ok(Frame { chunk, mask, checksum, bytes: bytes.to_vec() })
    }

    pub fn decode(&self, frame: &[u8]) -> Result<Pages, FormatError> {
        if checksum(frame) != self.checksum {
            return Err(FormatError::Checksum);
        }
        if self.chunk >= Chunk::of(Page::MAX) {
            return Err(FormatError::malformed("a frame lies outside any address space"));
        }
        let length = self.mask.count() * PAGE_BYTES;
        let bytes = zstd::bulk::decompress(frame, length).map_err(FormatError::malformed)?;
        if bytes.len() != length {
            return Err(FormatError::malformed("a frame is shorter than its pages"));
        }
        Ok(Pages { chunk: self.chunk, mask: self.mask, bytes })
    }
}

#[derive(Debug)]
pub struct Index(BTreeMap<Chunk, FrameLocation>);

impl Index {
    pub fn decode(layer: &LayerRef, bytes: &[u8]) -> Result<Self, FormatError> {
        if checksum(bytes) != layer.index_checksum {
            return Err(FormatError::Checksum);
        }
        let entries = match bytes.split_first() {
            Some((&VERSION, entries)) => entries,
            other => return Err(FormatError::Version(other.map_or(0, |(version, _)| *version))),
        };
        let mut locations = BTreeMap::new();
        let mut offset = LAYER_HEADER.len() as u64;
        for entry in entries.as_chunks::<ENTRY_BYTES>().0 {
            let [c0, c1, c2, c3, m0, m1, l0, l1, l2, l3, checksum @ ..] = *entry;
            let chunk = Chunk(u32::from_le_bytes([c0, c1, c2, c3]));
            let mask = Mask(u16::from_le_bytes([m0, m1]));
            let length = u32::from_le_bytes([l0, l1, l2, l3]);
            let stored = length.saturating_add(overhead(layer.encrypted));
            let location = FrameLocation { chunk, mask, offset, length: stored, checksum };
            if length as usize > MAX_FRAME_BYTES || locations.insert(chunk, location).is_some() {
                return Err(FormatError::malformed("a frame is too long or comes twice"));
            }
            offset += u64::from(stored);
        }
        if offset != layer.index_offset {
            return Err(FormatError::malformed("the frames do not end where the index starts"));
        }
        Ok(Self(locations))
    }

    pub fn locations(&self) -> impl Iterator<Item = FrameLocation> {
        self.0.values().copied()
    }

    /// The pages that the object has. Pages of zeros are not among them.
    pub fn pages(&self) -> impl Iterator<Item = (Chunk, Mask)> {
        self.locations().map(|location| (location.chunk, location.mask))
    }

    /// Finds a chunk's frame. A chunk that is all zeros has none.
    pub fn location(&self, chunk: Chunk) -> Option<FrameLocation> {
        self.0.get(&chunk).copied()
    }
}
