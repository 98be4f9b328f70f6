//! `raft.snapshot`: the catalog at one entry, which stands for the log up to that entry.
//!
//! It is a file of its own so that no commit waits while it is written. A new one takes the name
//! only once it is whole and synced, so a crash leaves the old one or the new.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_bytes::{ByteBuf, Bytes};

use super::REFILL;
use crate::format::{self, Progress};
use crate::raft::Snapshot;

/// How much is written between two syncs. The log's syncs queue behind it on the same disk.
const PIECE_BYTES: usize = 1 << 20;

#[derive(Serialize, Deserialize)]
struct Contents<R> {
    progress: Progress,
    rows: R,
}

pub struct SnapshotFile {
    path: PathBuf,
    /// Holds the folder's lock for as long as a write may be under way.
    folder: File,
    /// How far the file goes. It is locked for the whole of a write.
    progress: Mutex<Option<Progress>>,
}

impl SnapshotFile {
    pub fn open(path: PathBuf, folder: File) -> io::Result<Self> {
        // A draft that was cut short may be what has filled the disk.
        _ = fs::remove_file(path.with_added_extension("new"));
        let progress = Mutex::new(read(&path)?.map(|contents| contents.progress));
        Ok(Self { path, folder, progress })
    }

    pub fn progress(&self) -> Option<Progress> {
        self.progress.lock().clone()
    }

    pub fn load(&self) -> io::Result<Option<Snapshot>> {
        Ok(read(&self.path)?.map(|Contents { progress, rows }| Snapshot {
            meta: progress.into(),
            snapshot: rows.into_vec(),
        }))
    }

    /// Has no effect unless it is newer: building can finish after an install has overtaken it.
    pub fn store(&self, progress: Progress, rows: &[u8]) -> io::Result<()> {
        let mut held = self.progress.lock();
        if held.as_ref().is_some_and(|held| held.applied >= progress.applied) {
            return Ok(());
        }
        let mut bytes =
            format::encode(&Contents { progress: progress.clone(), rows: Bytes::new(rows) })?;
        let checksum = blake3::hash(&bytes);
        bytes.extend(checksum.as_bytes());

        let draft = self.path.with_added_extension("new");
        let mut file = File::create(&draft)?;
        for piece in bytes.chunks(PIECE_BYTES) {
            file.write_all(piece)?;
            file.sync_data()?;
        }
        fs::rename(&draft, &self.path)?;
        self.folder.sync_all()?;
        *held = Some(progress);
        Ok(())
    }
}

fn read(path: &Path) -> io::Result<Option<Contents<ByteBuf>>> {
    if !path.try_exists()? {
        return Ok(None);
    }
    match fs::read(path)?.split_last_chunk() {
        Some((bytes, checksum)) if blake3::hash(bytes) == *checksum => {
            format::decode("raft.snapshot", bytes).map(Some)
        }
        _ => Err(io::Error::other(format!("raft.snapshot fails its checksum; {REFILL}"))),
    }
}
