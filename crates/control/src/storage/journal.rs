//! The redb file: the log, the vote and the committed index.
//!
//! Any thread reads; only the [`Writer`](super::writer::Writer) writes. Each write is one synced
//! transaction, so a crash leaves all of it or none.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::path::Path;

use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition};
use serde::de::DeserializeOwned;

use super::REFILL;
use crate::format::{self, Owner, Position};
use crate::raft_types::Entry;

const LOG: TableDefinition<u64, &[u8]> = TableDefinition::new("log");
const SLOTS: TableDefinition<&str, &[u8]> = TableDefinition::new("slots");

const CACHE_BYTES: usize = 32 << 20;

#[derive(Clone, Copy)]
pub enum Slot {
    Owner,
    Vote,
    Committed,
    Purged,
    /// Whether the node began with no log, and has yet to catch up.
    Filling,
}

impl Slot {
    fn key(self) -> &'static str {
        match self {
            Self::Owner => "owner",
            Self::Vote => "vote",
            Self::Committed => "committed",
            Self::Purged => "purged",
            Self::Filling => "filling",
        }
    }
}

/// One change to the journal. Its values are encoded already.
pub enum Write {
    Set(Slot, Vec<u8>),
    Append(Vec<(u64, Vec<u8>)>),
    /// Removes the entries from this index on.
    Truncate(u64),
    /// Removes the entries up to and including this one.
    Purge(Position),
}

pub struct Journal {
    database: Database,
    /// Keeps the folder locked until the database has closed.
    _folder: File,
}

impl Journal {
    /// A new file gets its name only once it is whole and records `owner`.
    pub fn open(path: &Path, folder: File, owner: &Owner) -> io::Result<Self> {
        if !path.try_exists()? {
            let draft = path.with_extension("new");
            File::create(&draft)?;
            let database = Database::create(&draft).map_err(io_error)?;
            let owner = Write::Set(Slot::Owner, format::encode(owner)?);
            transact(&database, [owner]).map_err(io_error)?;
            drop(database);
            fs::rename(&draft, path)?;
            folder.sync_all()?;
            File::open(path.with_file_name(".."))?.sync_all()?;
        }
        let mut builder = Database::builder();
        let database = builder.set_cache_size(CACHE_BYTES).set_check_integrity_on_open(true);
        let database = database.open(path).map_err(|error| {
            io::Error::other(format!("cannot open raft.redb ({error}); {REFILL}"))
        })?;
        Ok(Self { database, _folder: folder })
    }

    pub fn write(&self, writes: impl IntoIterator<Item = Write>) -> io::Result<()> {
        transact(&self.database, writes).map_err(io_error)
    }

    pub fn get<T: DeserializeOwned>(&self, slot: Slot) -> io::Result<Option<T>> {
        let bytes = self.slot(slot).map_err(io_error)?;
        bytes
            .map(|bytes| format::decode(&format!("the record `{}`", slot.key()), &bytes))
            .transpose()
    }

    pub fn entries(&self, range: Range<u64>) -> io::Result<Vec<Entry>> {
        let mut entries = Vec::new();
        self.visit(range, |entry| entries.push(entry))?;
        Ok(entries)
    }

    pub fn visit(&self, range: Range<u64>, mut visit: impl FnMut(Entry)) -> io::Result<()> {
        let transaction = self.database.begin_read().map_err(io_error)?;
        let log = transaction.open_table(LOG).map_err(io_error)?;
        for pair in log.range(range).map_err(io_error)? {
            visit(format::decode_entry(pair.map_err(io_error)?.1.value())?);
        }
        Ok(())
    }

    /// Returns the index after the first entries of `range` that add up to `bytes`, or the end of
    /// `range` if it has fewer.
    pub fn end_of_prefix(&self, range: Range<u64>, mut bytes: usize) -> io::Result<u64> {
        let transaction = self.database.begin_read().map_err(io_error)?;
        let log = transaction.open_table(LOG).map_err(io_error)?;
        for pair in log.range(range.clone()).map_err(io_error)? {
            let (index, entry) = pair.map_err(io_error)?;
            bytes = bytes.saturating_sub(entry.value().len());
            if bytes == 0 {
                return Ok(index.value() + 1);
            }
        }
        Ok(range.end)
    }

    fn slot(&self, slot: Slot) -> Result<Option<Vec<u8>>, redb::Error> {
        let table = self.database.begin_read()?.open_table(SLOTS)?;
        Ok(table.get(slot.key())?.map(|bytes| bytes.value().to_vec()))
    }
}

fn transact(
    database: &Database,
    writes: impl IntoIterator<Item = Write>,
) -> Result<(), redb::Error> {
    let transaction = database.begin_write()?;
    let mut log = transaction.open_table(LOG)?;
    let mut slots = transaction.open_table(SLOTS)?;
    for write in writes {
        match write {
            Write::Set(slot, value) => drop(slots.insert(slot.key(), &*value)?),
            Write::Append(entries) => {
                for (index, entry) in entries {
                    log.insert(index, &*entry)?;
                }
            }
            Write::Truncate(from) => log.retain_in(from.., |_, _| false)?,
            Write::Purge(last) => {
                log.retain_in(..=last.index, |_, _| false)?;
                slots.insert(Slot::Purged.key(), &*format::encode(&last)?)?;
            }
        }
    }
    drop((log, slots));
    Ok(transaction.commit()?)
}

fn io_error(error: impl Into<redb::Error>) -> io::Error {
    io::Error::other(format!("raft.redb: {}", error.into()))
}
