//! Backs the catalog up into the store, and restores it into a new region.
//!
//! A backup's row is committed before anything is written, and deleted after its head. The head is
//! written last. So a backup whose head is in the store is whole, and has all that it names held.
//!
//! At format level 1 the head holds the rows, and the row lists the objects that the backup keeps.
//! From level 2 both are pieces in the store, and a second commit says that they are written.

mod contents;
mod create;
mod lists;
mod restore;
mod schedule;

use forkyard_catalog::Backup;
use forkyard_model::ClusterId;
use forkyard_rpc::control::BackupInfo;

pub use create::belongs_to;
pub use lists::BackupLists;
pub use schedule::{Schedule, back_up_when_due, describe_metrics};

/// `None` while it is being written.
pub fn backup_info(cluster: ClusterId, backup: &Backup) -> Option<BackupInfo> {
    let (objects, automatic) = (backup.object_count()? as usize, backup.is_automatic());
    Some(BackupInfo { cluster, id: backup.id, at: backup.at, objects, automatic })
}
