//! Spill files, which keep a layer's chunks on the host's disk while they are out of memory.
//!
//! A layer has one unnamed file, which only grows, and is rewritten once it is mostly waste. Holes
//! would be simpler, but some file systems take a millisecond to free each extent.
//!
//! A chunk is compressed, and then encrypted under a key that only this process ever has. So a
//! guest's memory cannot be read from the disk, and a damaged chunk is never taken for a good one.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use forkyard_snapshot_format::{CHUNK_BYTES, Chunk, Mask, PAGE_BYTES, Pages};
use rustix::fs::statvfs;

use super::chunks::drop_page_cache;

/// The fastest level that still codes entropy: guests may be waiting for the memory.
const LEVEL: i32 = 1;

/// A file with less waste is not worth a rewrite, unless it has nothing else.
const MIN_WASTE_BYTES: u64 = 1 << 20;

/// The part of the host's disk that all spill files share.
pub struct SpillSpace {
    dir: PathBuf,
    limit_bytes: u64,
    /// The free space that spill files leave on the disk, for guests' own writes.
    reserve_bytes: u64,
    used_bytes: AtomicU64,
    key: LessSafeKey,
    next_nonce: AtomicU64,
    /// Whether the worker is so short of memory that merges and captures must free it as they go.
    pub is_wanted: AtomicBool,
}

impl SpillSpace {
    pub fn new(dir: PathBuf, limit_bytes: u64, reserve_bytes: u64) -> Self {
        let key = UnboundKey::new(&AES_256_GCM, &rand::random::<[u8; 32]>());
        Self {
            dir,
            limit_bytes,
            reserve_bytes,
            used_bytes: AtomicU64::new(0),
            key: LessSafeKey::new(key.expect("the key has the right length")),
            next_nonce: AtomicU64::new(0),
            is_wanted: AtomicBool::new(false),
        }
    }

    pub fn room_bytes(&self) -> u64 {
        let under_limit = self.limit_bytes.saturating_sub(self.used_bytes.load(Relaxed));
        under_limit.min(self.free_bytes().saturating_sub(self.reserve_bytes))
    }

    /// A rewrite frees more than it takes, so it may borrow half of the reserve and pass the limit.
    pub(super) fn has_room_to_rewrite(&self, bytes: u64) -> bool {
        bytes <= self.free_bytes().saturating_sub(self.reserve_bytes / 2)
    }

    fn free_bytes(&self) -> u64 {
        statvfs(&self.dir).map_or(0, |disk| disk.f_bavail * disk.f_frsize)
    }
}

/// What is needed to read one chunk back.
#[derive(Clone, Copy)]
pub(super) struct Record {
    offset: u64,
    /// A chunk that does not compress is stored as it is, and so has the length of its pages.
    length: u32,
    mask: Mask,
    /// The pages in `mask` that have not been trimmed.
    pub live: Mask,
    nonce: u64,
    tag: [u8; 16],
}

fn nonce(number: u64) -> Nonce {
    let mut nonce = [0; NONCE_LEN];
    nonce[..8].copy_from_slice(&number.to_le_bytes());
    Nonce::assume_unique_for_key(nonce)
}

pub(super) struct SpillFile {
    pub file: File,
    length: AtomicU64,
    space: Arc<SpillSpace>,
}

impl SpillFile {
    pub fn new(space: &Arc<SpillSpace>) -> io::Result<Arc<Self>> {
        let file = tempfile::tempfile_in(&space.dir)?;
        Ok(Arc::new(Self { file, length: AtomicU64::new(0), space: space.clone() }))
    }

    /// Appends as many of `chunks` as fit in `room` bytes. They are on the disk when this returns,
    /// since a failure that came to light later would lose them. One caller may append at a time.
    pub fn append(
        &self,
        chunks: impl ExactSizeIterator<Item = io::Result<Pages>>,
        room: u64,
    ) -> io::Result<Vec<(Chunk, Record)>> {
        let mut compressor = zstd::bulk::Compressor::new(LEVEL)?;
        let mut compressed = Vec::with_capacity(2 * CHUNK_BYTES);
        let mut batch = Vec::with_capacity(chunks.len() * CHUNK_BYTES);
        let mut records = Vec::new();
        let end = self.length.load(Relaxed);
        for pages in chunks {
            let pages = pages?;
            compressor.compress_to_buffer(pages.bytes(), &mut compressed)?;
            let bytes = std::cmp::min_by_key(pages.bytes(), &compressed, |it| it.len());
            if bytes.is_empty() || (batch.len() + bytes.len()) as u64 > room {
                continue;
            }
            let start = batch.len();
            batch.extend_from_slice(bytes);
            let number = self.space.next_nonce.fetch_add(1, Relaxed);
            let key = &self.space.key;
            let tag =
                key.seal_in_place_separate_tag(nonce(number), Aad::empty(), &mut batch[start..]);
            let record = Record {
                offset: end + start as u64,
                length: bytes.len() as u32,
                mask: pages.mask(),
                live: pages.mask(),
                nonce: number,
                tag: tag
                    .map_err(io::Error::other)?
                    .as_ref()
                    .try_into()
                    .map_err(io::Error::other)?,
            };
            records.push((pages.chunk(), record));
        }
        // A later batch must not share a block with this one, which its failure could spoil.
        batch.resize(batch.len().next_multiple_of(PAGE_BYTES), 0);
        let written = self.file.write_all_at(&batch, end).and_then(|()| self.file.sync_data());
        written.inspect_err(|_| _ = self.file.set_len(end))?;
        drop_page_cache(&self.file);
        self.length.fetch_add(batch.len() as u64, Relaxed);
        self.space.used_bytes.fetch_add(batch.len() as u64, Relaxed);
        Ok(records)
    }

    pub fn read(&self, chunk: Chunk, record: &Record) -> io::Result<Pages> {
        let mut bytes = Vec::with_capacity(CHUNK_BYTES + record.tag.len());
        bytes.resize(record.length as usize, 0);
        self.file.read_exact_at(&mut bytes, record.offset)?;
        bytes.extend(record.tag);
        let damaged = || io::Error::new(io::ErrorKind::InvalidData, "a spilled chunk is damaged");
        let opened = self.space.key.open_in_place(nonce(record.nonce), Aad::empty(), &mut bytes);
        let length = opened.map_err(|_| damaged())?.len();
        bytes.truncate(length);
        if length < record.mask.count() * PAGE_BYTES {
            bytes = zstd::bulk::decompress(&bytes, CHUNK_BYTES)?;
        }
        Pages::from_bytes(chunk, record.mask, bytes).ok_or_else(damaged)
    }
}

impl Drop for SpillFile {
    fn drop(&mut self) {
        self.space.used_bytes.fetch_sub(*self.length.get_mut(), Relaxed);
    }
}

/// The chunks of one layer that are in its spill file. A chunk stays there when it is read back, so
/// that it can leave memory again for free.
#[derive(Clone, Default)]
pub(super) struct Spilled {
    pub file: Option<Arc<SpillFile>>,
    pub records: HashMap<Chunk, Record>,
}

impl Spilled {
    /// The pages of `chunk` that the file has.
    pub fn mask(&self, chunk: Chunk) -> Mask {
        self.records.get(&chunk).map_or(Mask::NONE, |record| record.live)
    }

    pub fn read(&self, chunk: Chunk) -> io::Result<Pages> {
        match self.file.as_ref().zip(self.records.get(&chunk)) {
            Some((file, record)) => file.read(chunk, record),
            None => Ok(Pages::zeros(chunk)),
        }
    }

    /// Forgets the pages of `chunk` that are not in `kept`.
    pub fn retain(&mut self, chunk: Chunk, kept: Mask) {
        if let Entry::Occupied(mut record) = self.records.entry(chunk) {
            record.get_mut().live = record.get().live & kept;
            if record.get().live.is_empty() {
                record.remove();
            }
        }
    }

    /// About how large the file would be without its waste.
    pub fn live_bytes(&self) -> u64 {
        let live =
            |it: &Record| u64::from(it.length) * it.live.count() as u64 / it.mask.count() as u64;
        self.records.values().map(live).sum()
    }

    pub fn is_mostly_waste(&self) -> bool {
        let length = self.file.as_ref().map_or(0, |file| file.length.load(Relaxed));
        length > 2 * self.live_bytes() + if self.records.is_empty() { 0 } else { MIN_WASTE_BYTES }
    }
}
