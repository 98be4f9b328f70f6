//! Spill files, which keep a layer's chunks on the host's disk while they are out of memory.
//!
//! A layer has one unnamed, sparse file, with each chunk at its own address. A chunk is compressed,
//! and then encrypted under a key that only this process ever has. So a guest's memory cannot be
//! read from the disk, and a damaged chunk is never taken for a good one.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use forkyard_snapshot_format::{CHUNK_BYTES, Chunk, Mask, PAGE_BYTES, Pages, offset_of};
use rustix::fs::{fallocate, statvfs};

use super::PUNCH;

/// The fastest level that still codes entropy: guests may be waiting for the memory.
const LEVEL: i32 = 1;

/// The part of the host's disk that all spill files share.
pub struct SpillSpace {
    dir: PathBuf,
    limit_bytes: u64,
    /// The free space that spill files leave on the disk, for guests' own writes.
    reserve_bytes: u64,
    used_bytes: AtomicU64,
    key: LessSafeKey,
    next_nonce: AtomicU64,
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
        }
    }

    pub fn room_bytes(&self) -> u64 {
        let free = statvfs(&self.dir).map_or(0, |disk| disk.f_bavail * disk.f_frsize);
        let under_limit = self.limit_bytes.saturating_sub(self.used_bytes.load(Relaxed));
        under_limit.min(free.saturating_sub(self.reserve_bytes))
    }
}

/// What is needed to read one chunk back.
#[derive(Clone, Copy)]
pub(super) struct Record {
    mask: Mask,
    /// A chunk that does not compress is stored as it is, and so has the length of its pages.
    length: u32,
    nonce: u64,
    tag: [u8; 16],
}

impl Record {
    fn disk_bytes(&self) -> u64 {
        u64::from(self.length).next_multiple_of(PAGE_BYTES as u64)
    }
}

fn nonce(number: u64) -> Nonce {
    let mut nonce = [0; NONCE_LEN];
    nonce[..8].copy_from_slice(&number.to_le_bytes());
    Nonce::assume_unique_for_key(nonce)
}

pub(super) struct SpillFile {
    pub file: File,
    space: Arc<SpillSpace>,
}

impl SpillFile {
    pub fn new(space: &Arc<SpillSpace>) -> io::Result<Self> {
        Ok(Self { file: tempfile::tempfile_in(&space.dir)?, space: space.clone() })
    }

    /// Writes chunks that have no record yet, as many as there is room for. They are on the disk
    /// when this returns, since a failure that came to light later would lose them.
    pub fn write(&self, chunks: &[Pages]) -> io::Result<Vec<(Chunk, Record)>> {
        let mut compressor = zstd::bulk::Compressor::new(LEVEL)?;
        let mut room = self.space.room_bytes();
        let mut records = Vec::new();
        let mut write_all = || {
            for pages in chunks {
                let (record, bytes) = self.encode(&mut compressor, pages.mask(), pages.bytes())?;
                let Some(left) = room.checked_sub(record.disk_bytes()) else { break };
                room = left;
                records.push((pages.chunk(), record));
                self.file.write_all_at(&bytes, offset_of(pages.chunk().pages().start))?;
            }
            self.file.sync_data()
        };
        let written = write_all();
        if written.is_err() {
            records.iter().for_each(|(chunk, _)| self.erase(*chunk));
        }
        written.map(|()| records)
    }

    fn encode(
        &self,
        compressor: &mut zstd::bulk::Compressor,
        mask: Mask,
        plain: &[u8],
    ) -> io::Result<(Record, Vec<u8>)> {
        let compressed = Some(compressor.compress(plain)?).filter(|it| it.len() < plain.len());
        let mut bytes = compressed.unwrap_or_else(|| plain.to_vec());
        let number = self.space.next_nonce.fetch_add(1, Relaxed);
        let tag =
            self.space.key.seal_in_place_separate_tag(nonce(number), Aad::empty(), &mut bytes);
        let tag = tag.map_err(io::Error::other)?.as_ref().try_into().map_err(io::Error::other)?;
        let record = Record { mask, length: bytes.len() as u32, nonce: number, tag };
        // A whole block spares the file system a read of what was there.
        bytes.resize(record.disk_bytes() as usize, 0);
        Ok((record, bytes))
    }

    fn read(&self, chunk: Chunk, record: &Record) -> io::Result<Pages> {
        let mut bytes = vec![0; record.length as usize];
        self.file.read_exact_at(&mut bytes, offset_of(chunk.pages().start))?;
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

    /// A failure only leaves the space taken until the layer goes.
    pub fn erase(&self, chunk: Chunk) {
        _ = fallocate(&self.file, PUNCH, offset_of(chunk.pages().start), CHUNK_BYTES as u64);
    }
}

/// The chunks of one layer that are in its spill file. A chunk stays there when it is read back, so
/// that it can leave memory again for free.
#[derive(Default)]
pub(super) struct Spilled {
    pub file: Option<Arc<SpillFile>>,
    records: HashMap<Chunk, Record>,
}

impl Spilled {
    /// The pages of `chunk` that the file has.
    pub fn mask(&self, chunk: Chunk) -> Mask {
        self.records.get(&chunk).map_or(Mask::NONE, |record| record.mask)
    }

    pub fn insert(&mut self, file: &Arc<SpillFile>, chunk: Chunk, record: Record) {
        file.space.used_bytes.fetch_add(record.disk_bytes(), Relaxed);
        self.file.get_or_insert_with(|| file.clone());
        self.records.insert(chunk, record);
    }

    pub fn read(&self, chunk: Chunk) -> io::Result<Pages> {
        match self.file.as_ref().zip(self.records.get(&chunk)) {
            Some((file, record)) => file.read(chunk, record),
            None => Ok(Pages::zeros(chunk)),
        }
    }

    pub fn remove(&mut self, chunk: Chunk) {
        if let Some((file, record)) = self.file.as_ref().zip(self.records.remove(&chunk)) {
            file.space.used_bytes.fetch_sub(record.disk_bytes(), Relaxed);
            file.erase(chunk);
        }
    }
}

impl Drop for Spilled {
    fn drop(&mut self) {
        if let Some(file) = &self.file {
            file.space
                .used_bytes
                .fetch_sub(self.records.values().map(Record::disk_bytes).sum(), Relaxed);
        }
    }
}
