//! The lists, in the store, of the objects that each backup keeps from collection.
//!
//! A backup keeps only what the catalog needed at the backup's first log entry. So an object is
//! dead for good if the catalog does not need it and none of the catalog's backups lists it.

use std::sync::Arc;

use forkyard_catalog::Catalog;
use forkyard_model::{BackupId, Revision};
use forkyard_rpc::chain;

use super::contents::read_list;
use crate::node::Node;
use crate::store::{BackupLists, Failure};

impl Node {
    /// Returns the lists of the backups that are complete now, and reads those that are not cached.
    pub async fn backup_lists(&self) -> Result<Arc<BackupLists>, Failure> {
        let mut lists = self.store.lists.lock().await;
        let whole = whole_backups(&self.replica.catalog());
        let is_wanted = |known: &_| whole.iter().any(|(backup, _)| backup == known);
        if !lists.backups.iter().all(is_wanted) {
            *lists = Arc::default();
        }
        for ((id, revision), length) in whole {
            if lists.backups.contains(&(id, revision)) {
                continue;
            }
            let (_, store) = self.open_store().await?;
            let list = match read_list(&store, id, revision, length).await {
                Ok(list) => list,
                Err(_) if self.replica.catalog().backup(id).is_none() => continue,
                Err(Failure::Store(error)) if error.is_transient() => return Err(error.into()),
                Err(error) => {
                    return Err(Failure::Invalid(format!(
                        "cannot tell what backup {id} keeps ({}); put its objects back, or delete \
                         it with `forkyard cluster delete-backup`",
                        chain(&error)
                    )));
                }
            };
            let lists = Arc::make_mut(&mut lists);
            lists.objects.extend(list);
            lists.backups.insert((id, revision));
        }
        Ok(lists.clone())
    }
}

/// The complete backups, each with the length of its list.
fn whole_backups(catalog: &Catalog) -> Vec<((BackupId, Revision), u64)> {
    let stored = catalog.backups().filter_map(|backup| Some((backup.id, backup.stored?)));
    stored.filter_map(|(id, it)| Some(((id, it.revision), it.objects?))).collect()
}
