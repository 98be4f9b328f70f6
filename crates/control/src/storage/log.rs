//! Raft's log and vote.
//!
//! `tail` caches the end of the log, including every entry that is not synced yet, so Raft never
//! waits for the disk to read or replicate one. Raft counts an entry only once it is synced, so a
//! crash loses none that was acknowledged.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::io;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;

use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::{LogIdOptionExt, LogState, RaftLogReader};
use parking_lot::Mutex;

use super::blocking;
use super::journal::{Journal, Slot, Write};
use super::writer::Writer;
use crate::format::{self, Position};
use crate::raft_types::{APPEND_BYTES, Entry, LogId, Types, Vote};

#[derive(Clone)]
pub struct Log {
    journal: Arc<Journal>,
    writer: Arc<Writer>,
    cache: Arc<Mutex<Cache>>,
    recent_entries: usize,
}

/// What the journal contains, or will contain once the writer has caught up.
struct Cache {
    tail: BTreeMap<u64, Entry>,
    vote: Option<Vote>,
    committed: Option<LogId>,
    purged: Option<LogId>,
    last: Option<LogId>,
}

impl Log {
    /// Reads every entry, so that one which this build does not know stops the node at once.
    pub(super) fn open(
        journal: Arc<Journal>,
        writer: Arc<Writer>,
        recent_entries: usize,
    ) -> io::Result<Self> {
        let mut cache = Cache {
            tail: BTreeMap::new(),
            vote: journal.get::<format::Vote>(Slot::Vote)?.map(Into::into),
            committed: journal.get::<Option<Position>>(Slot::Committed)?.flatten().map(Into::into),
            purged: journal.get::<Position>(Slot::Purged)?.map(Into::into),
            last: None,
        };
        journal.visit(0..u64::MAX, |entry| cache.last = Some(entry.log_id))?;
        Ok(Self { journal, writer, cache: Arc::new(Mutex::new(cache)), recent_entries })
    }

    /// Whether the log has never had an entry, or has not caught up since it was empty.
    pub fn is_filling(&self) -> io::Result<bool> {
        let cache = self.cache.lock();
        Ok(cache.last.or(cache.purged).is_none() || self.journal.get(Slot::Filling)? == Some(true))
    }

    /// Runs [`Journal::end_of_prefix`] on a thread that may block.
    pub async fn end_of_prefix(&self, range: Range<u64>, bytes: usize) -> io::Result<u64> {
        let journal = self.journal.clone();
        blocking(move || journal.end_of_prefix(range, bytes)).await
    }

    pub async fn set_filling(&self, is_filling: bool) -> io::Result<()> {
        self.writer.sync(Write::Set(Slot::Filling, format::encode(&is_filling)?)).await
    }
}

impl RaftLogReader<Types> for Log {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<Entry>> {
        let start = match range.start_bound() {
            Bound::Included(start) => *start,
            Bound::Excluded(before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(last) => last.saturating_add(1),
            Bound::Excluded(end) => *end,
            Bound::Unbounded => u64::MAX,
        };
        let recent: Vec<_> =
            self.cache.lock().tail.range(start..end.max(start)).map(|(_, e)| e.clone()).collect();
        let older = start..recent.first().map_or(end, |entry| entry.log_id.index);
        if older.is_empty() {
            return Ok(recent);
        }
        let journal = self.journal.clone();
        let mut entries = blocking(move || journal.entries(older)).await?;
        entries.extend(recent);
        Ok(entries)
    }

    /// Reads from disk only what one append can carry. The rest would be read again for the next.
    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        let is_cached = self.cache.lock().tail.contains_key(&start);
        let end =
            if is_cached { end } else { self.end_of_prefix(start..end, APPEND_BYTES).await? };
        self.try_get_log_entries(start..end).await
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.cache.lock().vote)
    }
}

impl RaftLogStorage<Types> for Log {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let cache = self.cache.lock();
        Ok(LogState { last_purged_log_id: cache.purged, last_log_id: cache.last.or(cache.purged) })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        let bytes = format::encode(&format::Vote::from(*vote))?;
        self.writer.sync(Write::Set(Slot::Vote, bytes)).await?;
        self.cache.lock().vote = Some(*vote);
        Ok(())
    }

    /// A sync here would double the cost of a commit. After a crash the next leader says how far
    /// the log is committed.
    async fn save_committed(&mut self, committed: Option<LogId>) -> io::Result<()> {
        self.cache.lock().committed = committed;
        let bytes = format::encode(&committed.map(Position::from))?;
        self.writer.defer(Write::Set(Slot::Committed, bytes));
        Ok(())
    }

    async fn read_committed(&mut self) -> io::Result<Option<LogId>> {
        Ok(self.cache.lock().committed)
    }

    async fn append<I>(&mut self, entries: I, flushed: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry> + Send,
        I::IntoIter: Send,
    {
        let mut encoded = Vec::new();
        for entry in entries {
            encoded.push((entry.log_id.index, format::encode_entry(&entry)?));
            let mut cache = self.cache.lock();
            if entry.log_id.index >= cache.last.index().unwrap_or(0) {
                cache.last = Some(entry.log_id);
            }
            cache.tail.insert(entry.log_id.index, entry);
        }
        let synced = encoded.last().map_or(0, |(index, _)| index + 1);
        let keep_from = synced.saturating_sub(self.recent_entries as u64);
        let cache = self.cache.clone();
        self.writer.submit(Write::Append(encoded), move |result| {
            if result.is_ok() {
                let tail = &mut cache.lock().tail;
                *tail = tail.split_off(&keep_from);
            }
            flushed.io_completed(result);
        })
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        let from = last.next_index();
        self.writer.sync(Write::Truncate(from)).await?;
        let mut cache = self.cache.lock();
        cache.tail.split_off(&from);
        if cache.last.next_index() > from {
            cache.last = last.filter(|_| from > cache.purged.next_index());
        }
        Ok(())
    }

    async fn purge(&mut self, last: LogId) -> io::Result<()> {
        self.writer.sync(Write::Purge(last.into())).await?;
        let mut cache = self.cache.lock();
        cache.tail = cache.tail.split_off(&(last.index + 1));
        cache.purged = Some(last);
        cache.last = cache.last.filter(|entry| entry.index > last.index);
        Ok(())
    }
}
