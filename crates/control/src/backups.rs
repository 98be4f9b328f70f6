//! Backs the catalog up into the store, and restores it into a new region.
//!
//! A backup's *head* is the one object in the store that describes it. The backup's row is
//! committed before anything is written, and is deleted after the head. The head is written last.
//! So a backup whose head is in the store is complete, and no object that it names has been
//! collected.
//!
//! At format level 1 the head contains the catalog's rows, and the backup's row lists the objects
//! that it keeps. From level 2 the rows and the list are stored as pieces, and a second commit
//! records that they are written.

mod contents;
mod create;
mod lists;
mod restore;
mod schedule;

use forkyard_catalog::Backup;
use forkyard_model::ClusterId;
use forkyard_rpc::control::BackupInfo;

pub use create::belongs_to;
pub use schedule::back_up_when_due;

/// Describes a backup for operators, or returns `None` while the backup is being written.
pub fn backup_info(cluster: ClusterId, backup: &Backup) -> Option<BackupInfo> {
    let objects = backup.object_count()? as usize;
    let automatic = backup.is_automatic();
    Some(BackupInfo { cluster, id: backup.id, at: backup.at, objects, automatic })
}
