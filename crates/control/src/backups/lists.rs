//! The lists, in the store, of the objects that each backup keeps from collection.
//!
//! A backup keeps only what the catalog needed at the backup's first log entry. So an object is
//! dead for good if the catalog does not need it and none of the catalog's backups lists it.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use forkyard_catalog::Catalog;
use forkyard_model::{BackupId, Object, Revision};
use forkyard_rpc::chain;

use super::contents::read_list;
use crate::node::Node;
use crate::store::Failure;

/// The union of some backups' lists. A list never changes, so the leader keeps what it has read.
#[derive(Clone, Default)]
pub struct BackupLists {
    backups: BTreeSet<(BackupId, Revision)>,
    pub objects: HashSet<Object>,
}

impl BackupLists {
    /// Whether these lists include that of every backup in the catalog. They do not while a backup
    /// is being written.
    pub fn cover(&self, catalog: &Catalog) -> bool {
        let mut stored = catalog.backups().filter_map(|it| Some((it.id, it.stored?.revision)));
        stored.all(|backup| self.backups.contains(&backup))
    }
}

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
