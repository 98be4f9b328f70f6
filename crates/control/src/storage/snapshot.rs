//! `raft.snapshot`: the catalog at one entry, which stands for the log up to that entry.
//!
//! The snapshot is a file of its own so that no commit waits while it is written. A new file takes
//! the name only once it is whole and synced, so a crash leaves the old one or the new.
//!
//! From format level 2 the file contains compressed pieces, which are written and read one at a
//! time. Before that it contains the rows as one value, which the first release can read.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, Take, Write};
use std::path::{Path, PathBuf};

use forkyard_catalog::Row;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::{ByteBuf, Bytes};

use super::REFILL;
use crate::format::{self, Progress};
use crate::raft_types::{Pieces, Snapshot};

/// How much is written between two syncs. The log's syncs queue behind it on the same disk.
const SYNC_BYTES: usize = 1 << 20;

/// The first byte of a file of pieces.
const IN_PIECES: u8 = 2;

/// The contents of a file of version 1.
#[derive(Serialize, Deserialize)]
struct Whole<R> {
    progress: Progress,
    rows: R,
}

/// A reader of the file that stops before its checksum.
type Body = BufReader<Take<File>>;

pub struct SnapshotFile {
    path: PathBuf,
    /// Keeps the folder locked for as long as a write may be under way.
    folder: File,
    /// How far into the log the file goes. This is locked for the whole of a write.
    progress: Mutex<Option<Progress>>,
}

impl SnapshotFile {
    pub fn open(path: PathBuf, folder: File) -> io::Result<Self> {
        // A draft that was cut short may be what has filled the disk.
        _ = fs::remove_file(path.with_added_extension("new"));
        if path.try_exists()? {
            verify(&mut File::open(&path)?)?;
        }
        let progress = Mutex::new(read(&path)?.map(|(progress, _)| progress));
        Ok(Self { path, folder, progress })
    }

    pub fn progress(&self) -> Option<Progress> {
        self.progress.lock().clone()
    }

    /// Opens the current file, whose pieces are then read as they are asked for.
    pub fn load(&self) -> io::Result<Option<Snapshot>> {
        Ok(read(&self.path)?
            .map(|(progress, snapshot)| Snapshot { meta: progress.into(), snapshot }))
    }

    /// Replaces the file, unless the file is as new already: building a snapshot can finish after
    /// an install has overtaken it.
    pub fn store(&self, progress: Progress, rows: &[Row]) -> io::Result<()> {
        let mut stored_progress = self.progress.lock();
        if stored_progress
            .as_ref()
            .is_some_and(|stored_progress| stored_progress.applied >= progress.applied)
        {
            return Ok(());
        }
        let path = self.path.with_added_extension("new");
        let mut draft = Draft { file: File::create(&path)?, checksum: blake3::Hasher::new() };
        if format::level_of(rows) < 2 {
            let rows = format::encode(&rows)?;
            let whole = Whole { progress: progress.clone(), rows: Bytes::new(&rows) };
            draft.append(&format::encode(&whole)?)?;
        } else {
            draft.append(&[IN_PIECES])?;
            draft.append_value(&progress)?;
            for piece in format::pieces(rows.iter().cloned()) {
                draft.append_value(&Bytes::new(&format::compress(&piece)?))?;
            }
        }
        let checksum = draft.checksum.finalize();
        draft.append(checksum.as_bytes())?;
        fs::rename(&path, &self.path)?;
        self.folder.sync_all()?;
        *stored_progress = Some(progress);
        Ok(())
    }
}

struct Draft {
    file: File,
    checksum: blake3::Hasher,
}

impl Draft {
    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.checksum.update(bytes);
        for part in bytes.chunks(SYNC_BYTES) {
            self.file.write_all(part)?;
            self.file.sync_data()?;
        }
        Ok(())
    }

    fn append_value(&mut self, value: &impl Serialize) -> io::Result<()> {
        self.append(&rmp_serde::to_vec_named(value).map_err(io::Error::other)?)
    }
}

fn body_bytes(file: &File) -> io::Result<u64> {
    Ok(file.metadata()?.len().saturating_sub(blake3::OUT_LEN as u64))
}

/// Checks the file against its checksum, and rewinds it.
fn verify(file: &mut File) -> io::Result<()> {
    let body = Read::take(&*file, body_bytes(file)?);
    let found = blake3::Hasher::new().update_reader(body)?.finalize();
    let mut stored = Vec::new();
    file.read_to_end(&mut stored)?;
    if found != *stored {
        return Err(io::Error::other(format!("raft.snapshot fails its checksum; {REFILL}")));
    }
    file.rewind()
}

fn read(path: &Path) -> io::Result<Option<(Progress, Pieces)>> {
    if !path.try_exists()? {
        return Ok(None);
    }
    let file = File::open(path)?;
    let bytes = body_bytes(&file)?;
    let mut body = BufReader::new(file.take(bytes));
    if body.fill_buf()?.first() != Some(&IN_PIECES) {
        return read_whole(body.into_inner().into_inner()).map(Some);
    }
    body.consume(1);
    let progress = next_value(&mut body)?;
    let pieces = std::iter::from_fn(move || next_piece(&mut body).transpose());
    Ok(Some((progress, Box::new(pieces))))
}

fn read_whole(mut file: File) -> io::Result<(Progress, Pieces)> {
    file.rewind()?;
    verify(&mut file)?;
    let mut bytes = Vec::new();
    Read::take(&file, body_bytes(&file)?).read_to_end(&mut bytes)?;
    let Whole::<ByteBuf> { progress, rows } = format::decode("raft.snapshot", &bytes)?;
    let rows = std::iter::once_with(move || format::decode("Raft's snapshot", &rows));
    Ok((progress, Box::new(rows)))
}

fn next_piece(body: &mut Body) -> io::Result<Option<Vec<Row>>> {
    if body.fill_buf()?.is_empty() {
        return Ok(None);
    }
    format::decompress(&next_value::<ByteBuf>(body)?).map(Some)
}

fn next_value<T: DeserializeOwned>(body: &mut Body) -> io::Result<T> {
    rmp_serde::from_read(body)
        .map_err(|error| io::Error::other(format!("cannot read raft.snapshot ({error}); {REFILL}")))
}
