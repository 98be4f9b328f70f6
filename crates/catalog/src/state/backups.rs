//! Backups, and the steps of making and restoring them. From format level 2, no row or entry of
//! theirs grows with the catalog. These types are stored, so a field keeps its name and meaning for
//! good.

use std::collections::BTreeSet;
use std::sync::Arc;

use forkyard_model::{BackupId, ClusterId, Object, Revision, UnixMillis};
use serde::{Deserialize, Serialize};

use crate::{Catalog, Row};

/// A backup keeps every object that the catalog's durable snapshots had at one entry.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Backup {
    pub id: BackupId,
    pub at: UnixMillis,
    /// The objects that the backup keeps. The list is empty if `stored` is present.
    pub objects: Vec<Object>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stored: Option<StoredBackup>,
}

/// Where a region that was restored from a backup came from.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RestoreOrigin {
    pub backup: BackupId,
    /// The regions under whose prefixes this region may have objects, starting with the one that
    /// made the backup.
    pub regions: Vec<ClusterId>,
    /// The members of `regions` that may run again, because no operator has retired them.
    pub unretired: Vec<ClusterId>,
}

/// What the catalog knows of a backup whose list of objects is in the store.
///
/// [`Catalog::needs`] does not count those objects, so whoever deletes must read the list too.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredBackup {
    /// Whether the region made the backup unasked, and so will delete it when it has newer ones.
    pub automatic: bool,
    /// The entry that began the backup.
    pub revision: Revision,
    /// The length of the list of objects, once all of the backup is in the store.
    pub objects: Option<u64>,
}

/// A piece of a backup that is being restored. It has no effect until all the pieces are there.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Staged {
    pub attempt: u64,
    /// The piece's place among those of its attempt, from 0.
    pub number: u32,
    pub rows: Vec<Row>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum RecoveryStep {
    /// Begins a backup of the rows as they are after this entry.
    BeginBackup { id: BackupId, automatic: bool },
    /// All of the backup that began at `revision` is in the store.
    FinishBackup { id: BackupId, revision: Revision, objects: u64 },
    /// Stages a piece. The first piece of an attempt drops the pieces of any other attempt.
    Stage(Arc<Staged>),
    /// Drops the pieces of an attempt that will not be finished.
    Unstage { attempt: u64 },
    /// Fills an empty region with the rows of that many staged pieces.
    Restore { backup: BackupId, attempt: u64, pieces: u32 },
}

impl Backup {
    pub fn is_automatic(&self) -> bool {
        self.stored.is_some_and(|stored| stored.automatic)
    }

    /// How many objects the backup keeps, or `None` while it is being written.
    pub fn object_count(&self) -> Option<u64> {
        self.stored.map_or(Some(self.objects.len() as u64), |stored| stored.objects)
    }
}

/// The objects that a backup of these rows keeps.
pub fn backed_up_objects(rows: impl IntoIterator<Item = Row>) -> BTreeSet<Object> {
    let mut objects = BTreeSet::new();
    for row in rows {
        match row {
            Row::Snapshot(it) if it.pending.is_none() => objects.extend(it.objects()),
            row => objects.extend(row.blobs().iter().map(|blob| Object::Blob(blob.id))),
        }
    }
    objects
}

impl Catalog {
    /// Whether the region has nothing that a restore would overwrite, or that a backup would save.
    pub fn is_unused(&self) -> bool {
        self.restore_origin().is_none()
            && self.sandboxes().len() == 0
            && self.backups().all(Backup::is_automatic)
            && self.teams.len() + self.keys.len() + self.secrets.len() == 0
            && self.team_templates.len() + self.volumes.len() == 0
            && self.snapshots().all(|snapshot| snapshot.kept.is_none())
    }

    /// The attempt at a restore whose pieces are staged.
    pub fn staged_attempt(&self) -> Option<u64> {
        self.staged.values().next().map(|piece| piece.attempt)
    }
}
