//! Raft's state machine: applies entries to the replica, and passes the changes on to sled.
//!
//! openraft's one state machine task owns this state. Clients are answered before sled is written,
//! since the log has made the entry durable already. At start, openraft brings a catalog that is
//! behind up to date from the snapshot and the log.

use std::io;
use std::path::Path;
use std::sync::Arc;

use forkyard_catalog::{Catalog, Row};
use forkyard_model::Revision;
use futures::{Stream, TryStreamExt};
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::type_config::alias::StoredMembershipOf;
use openraft::{EntryPayload, RaftSnapshotBuilder};

use super::backlog::Backlog;
use super::blocking;
use super::journal::Journal;
use super::mirror::Mirror;
use super::snapshot::SnapshotFile;
use crate::format::{self, Progress};
use crate::raft_types::{LogId, Pieces, Snapshot, SnapshotMeta, Types};
use crate::replica::Replica;

pub struct StateMachine {
    replica: Arc<Replica>,
    progress: Progress,
    backlog: Backlog,
    snapshot: Arc<SnapshotFile>,
}

impl StateMachine {
    pub(super) fn open(
        path: &Path,
        journal: &Journal,
        snapshot: Arc<SnapshotFile>,
        replica: Arc<Replica>,
    ) -> io::Result<Self> {
        let loaded = Mirror::load(path).and_then(|loaded| {
            match matches_log(&loaded.1, journal, &snapshot)? {
                true => Ok(loaded),
                false => Err(io::Error::other("the log does not hold its last entry")),
            }
        });
        let (mirror, progress, catalog) = match loaded {
            Ok(loaded) => loaded,
            Err(cause) => {
                tracing::warn!(path = %path.display(), %cause, "rebuilding the catalog from the log");
                (Mirror::recreate(path)?, Progress::default(), Catalog::default())
            }
        };
        format::check_level("catalog.sled", catalog.level())?;
        replica.replace(catalog);
        Ok(Self { replica, progress, backlog: Backlog::of(mirror), snapshot })
    }

    pub fn applied_index(&self) -> Option<u64> {
        self.progress.applied.map(|applied| applied.index)
    }

    pub fn rows(&self) -> Vec<Row> {
        self.replica.catalog().rows().collect()
    }
}

/// Whether the log can carry on from `progress`. It cannot if sled is behind the purged entries,
/// comes from another history, or got an entry that a crash kept out of this node's log.
pub(super) fn matches_log(
    progress: &Progress,
    journal: &Journal,
    snapshot: &SnapshotFile,
) -> io::Result<bool> {
    let Some(applied) = progress.applied else { return Ok(true) };
    let entry = journal.entries(applied.index..applied.index.saturating_add(1))?.pop();
    let is_logged = entry.is_some_and(|entry| entry.log_id == applied.into());
    Ok(is_logged || snapshot.progress().as_ref() == Some(progress))
}

impl RaftStateMachine<Types> for StateMachine {
    type SnapshotData = Pieces;
    type SnapshotBuilder = Builder;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembershipOf<Types>)> {
        let meta = SnapshotMeta::from(self.progress.clone());
        Ok((meta.last_log_id, meta.last_membership))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        while let Some((entry, responder)) = entries.try_next().await? {
            self.progress.applied = Some(entry.log_id.into());
            let result = match entry.payload {
                EntryPayload::Blank => Ok(()),
                EntryPayload::Membership(membership) => {
                    self.progress.members_at = self.progress.applied;
                    self.progress.members = (&membership).into();
                    Ok(())
                }
                EntryPayload::Normal(proposal) => {
                    let applied = self.replica.apply(Revision(entry.log_id.index), proposal);
                    self.backlog.extend(applied.changes);
                    applied.result
                }
            };
            if let Some(responder) = responder {
                responder.send(result);
            }
        }
        self.backlog.write_if_due(&self.progress).await
    }

    async fn get_snapshot_builder(&mut self) -> Builder {
        let rows = Arc::new(self.rows());
        Builder { rows, progress: self.progress.clone(), file: self.snapshot.clone() }
    }

    async fn install_snapshot(&mut self, meta: &SnapshotMeta, pieces: Pieces) -> io::Result<()> {
        let progress = Progress::from(meta);
        self.progress = progress.clone();
        let file = self.snapshot.clone();
        let replica = self.replica.clone();
        let reached = progress.clone();
        let rows = blocking(move || {
            let rows = format::gather(pieces)?;
            file.store(reached, &rows)?;
            replica.replace(rows.iter().cloned().collect());
            Ok(rows)
        });
        let rows = rows.await?;
        self.backlog.write(|mirror| mirror.replace(rows, progress)).await
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        let file = self.snapshot.clone();
        blocking(move || file.load()).await
    }
}

/// The catalog as it was at one entry.
#[derive(Clone)]
pub struct Builder {
    rows: Arc<Vec<Row>>,
    progress: Progress,
    file: Arc<SnapshotFile>,
}

impl RaftSnapshotBuilder<Types> for Builder {
    type SnapshotData = Pieces;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        let Self { rows, progress, file } = self.clone();
        blocking(move || {
            file.store(progress.clone(), &rows)?;
            let pieces = std::iter::once_with(move || Ok(Arc::unwrap_or_clone(rows)));
            Ok(Snapshot { meta: progress.into(), snapshot: Box::new(pieces) })
        })
        .await
    }
}
