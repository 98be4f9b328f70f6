//! The leader's cache of the objects that backups keep. `backups/lists.rs` fills it.

use std::collections::{BTreeSet, HashSet};

use forkyard_catalog::Catalog;
use forkyard_model::{BackupId, Object, Revision};

/// The union of some backups' lists. A list never changes, so the leader keeps what it has read.
#[derive(Clone, Default)]
pub struct BackupLists {
    pub backups: BTreeSet<(BackupId, Revision)>,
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
