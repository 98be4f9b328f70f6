//! The calls that back the catalog up and restore it.

use forkyard_catalog::{Backup, Command, Rejection};
use forkyard_rpc::control::*;

use crate::node::Node;

const NO_STORE: &str = "the control nodes have no `store` in their config; give them the workers'";

impl Node {
    pub(super) async fn backup(&self, _: BackupId) -> Answer<BackupInfo> {
        Err(Rejection::Invalid(NO_STORE.into()).into())
    }

    pub(super) async fn delete_backup(&self, id: BackupId) -> Answer<()> {
        self.write(Command::DeleteBackup { id }).await
    }

    pub(super) async fn restore(&self, _: Restore) -> Answer<Restored> {
        Err(Rejection::Invalid(NO_STORE.into()).into())
    }

    pub(super) async fn retire(&self, region: ClusterId) -> Answer<()> {
        self.write(Command::Retire { region }).await
    }
}

pub(super) fn described(cluster: ClusterId, backup: &Backup) -> BackupInfo {
    BackupInfo { cluster, id: backup.id, at: backup.at, objects: backup.objects.len() }
}
