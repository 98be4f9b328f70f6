//! Makes and deletes backups, and clears up after those that were interrupted.

use std::future::ready;
use std::sync::Arc;

use forkyard_catalog::{Backup, Command, RecoveryStep, Rejection};
use forkyard_model::{BackupId, ClusterId};
use forkyard_rpc::chain;
use forkyard_rpc::control::{Answer, BackupInfo, Refusal};
use forkyard_store::{Listed, Name, Store};
use futures::TryStreamExt;

use super::backup_info;
use super::contents::Head;
use crate::context::RequestContext;
use crate::node::{Node, now};
use crate::store::Failure;

impl Node {
    pub async fn backup(
        self: &Arc<Self>,
        context: &RequestContext,
        id: BackupId,
    ) -> Answer<BackupInfo> {
        self.back_up(context, id, false).await
    }

    pub(super) async fn back_up(
        self: &Arc<Self>,
        context: &RequestContext,
        id: BackupId,
        automatic: bool,
    ) -> Answer<BackupInfo> {
        let node = self.clone();
        let context = context.clone();
        let work = async move { node.make_backup(&context, id, automatic).await };
        self.store.backups.join(id, work).await
    }

    async fn make_backup(
        &self,
        context: &RequestContext,
        id: BackupId,
        automatic: bool,
    ) -> Result<BackupInfo, Failure> {
        let (cluster, store) = self.open_store().await?;
        let begin = match self.replica.catalog().level() {
            1 => Command::Backup { id, now: now() },
            _ => {
                Command::Recovery { step: RecoveryStep::BeginBackup { id, automatic }, now: now() }
            }
        };
        let rows = self.replica.rows_at_backup(id);
        let committed = self.write(context, begin).await;
        let rows = rows.take();
        committed?;
        let backup = self.committed_backup(id).await?;
        match rows {
            Some((revision, rows)) => {
                let head = Head { cluster, id, revision, at: backup.at, rows, pieces: None };
                match self.write_backup(&store, &backup, head).await {
                    // The backup can be restored from now on, so its row stays even if this commit
                    // fails.
                    Ok(Some(finish)) => self.write(context, finish).await?,
                    Ok(None) => {}
                    Err(error) => {
                        // If a write reaches the store after all, the collector deletes it. A
                        // failure of this commit must not invite a retry, which could write the
                        // same name again.
                        _ = self.write(context, Command::DeleteBackup { id }).await;
                        return Err(error);
                    }
                }
            }
            // An earlier attempt committed the entry, and only that attempt had the rows.
            None => self.finish_or_drop(context, cluster, &store, &backup).await?,
        }
        // Another leader may have found the backup unwritten meanwhile, and dropped it.
        let info =
            backup_info(cluster, &self.committed_backup(id).await?).ok_or_else(interrupted)?;
        tracing::info!(backup = %format_args!("{cluster}/{id}"), automatic, "backed up");
        Ok(info)
    }

    async fn committed_backup(&self, id: BackupId) -> Result<Backup, Failure> {
        self.read(|catalog| Ok(catalog.backup(id).cloned())).await?.ok_or_else(interrupted)
    }

    /// Writes a backup to the store. Returns the command that finishes the backup, if its format
    /// level needs one.
    async fn write_backup(
        &self,
        store: &Store,
        backup: &Backup,
        head: Head,
    ) -> Result<Option<Command>, Failure> {
        let Some(stored) = backup.stored else {
            return head.write(store).await.map(|()| None).map_err(|error| match error {
                Failure::Store(error @ forkyard_store::Error::Source(_)) => {
                    Failure::Invalid(format!(
                        "{}; run `forkyard cluster upgrade`, after which a backup has any size",
                        chain(&error)
                    ))
                }
                error => error,
            });
        };
        let head = head.move_rows_out(store, stored.automatic).await?;
        // A leader that was deposed meanwhile must not write over the head of a repeat.
        if self.committed_backup(backup.id).await? != *backup {
            return Err(interrupted());
        }
        let finish = finish_command(&head).ok_or_else(interrupted)?;
        head.write(store).await?;
        Ok(Some(finish))
    }

    /// Finishes a backup that nobody is writing if its head is in the store, and drops it
    /// otherwise.
    async fn finish_or_drop(
        &self,
        context: &RequestContext,
        cluster: ClusterId,
        store: &Store,
        backup: &Backup,
    ) -> Result<(), Failure> {
        let is_its_own = |head: &Head| backup.stored.is_none_or(|it| it.revision == head.revision);
        match Head::read(store, cluster, backup.id)
            .await?
            .filter(is_its_own)
            .map(|it| finish_command(&it))
        {
            Some(Some(finish)) => Ok(self.write(context, finish).await?),
            Some(None) => Ok(()),
            None => {
                tracing::warn!(backup = %backup.id, "dropping a backup that is not in the store");
                self.forget_backup(context, store, backup).await
            }
        }
    }

    /// Finishes or drops the backups that a leader left half made when it died. Collection waits
    /// until this is done.
    pub(super) async fn resolve_interrupted_backups(&self) -> Result<(), Failure> {
        for backup in self.idle_backups(|backup| backup.object_count().is_none()) {
            let (cluster, store) = self.open_store().await?;
            self.finish_or_drop(RequestContext::INTERNAL, cluster, &store, &backup).await?;
        }
        Ok(())
    }

    /// Drops the backups whose heads were never written, or were deleted without their rows.
    pub async fn drop_headless_backups(&self, store: &Store) -> Result<(), Failure> {
        let backups = self.idle_backups(|backup| backup.object_count().is_some());
        // A prefix with no snapshot is more likely a wrong `store`, or a disk that is not mounted.
        let is_object = |found: &Listed| ready(found.name.and_then(Name::object).is_some());
        if backups.is_empty() || store.list().try_filter(is_object).try_next().await?.is_none() {
            return Ok(());
        }
        let written = store.backups().await?;
        for backup in backups.iter().filter(|backup| !written.contains(&backup.id)) {
            if !store.has_backup(Name::Backup(backup.id)).await?
                && !store.has_backup(Name::BackupRestored(backup.id)).await?
            {
                tracing::warn!(backup = %backup.id, "dropping a backup that is not in the store");
                self.forget_backup(RequestContext::INTERNAL, store, backup).await?;
            }
        }
        Ok(())
    }

    /// The backups that match `is_wanted` and that this node is not making now.
    pub(super) fn idle_backups(&self, is_wanted: impl Fn(&Backup) -> bool) -> Vec<Backup> {
        let catalog = self.replica.catalog();
        catalog
            .backups()
            .filter(|it| is_wanted(it) && !self.store.backups.has(it.id))
            .cloned()
            .collect()
    }

    pub async fn delete_backup(&self, context: &RequestContext, id: BackupId) -> Answer<()> {
        if self.store.location.is_none() {
            return self.write(context, Command::DeleteBackup { id }).await;
        }
        let (_, store) = self.open_store().await?;
        store.delete(&[Name::Backup(id)]).await.map_err(Failure::from)?;
        match self.read(|catalog| Ok(catalog.backup(id).cloned())).await? {
            Some(backup) => Ok(self.forget_backup(context, &store, &backup).await?),
            None => Ok(()),
        }
    }

    /// Deletes the row of a backup that has no head, and then its pieces.
    pub(super) async fn forget_backup(
        &self,
        context: &RequestContext,
        store: &Store,
        backup: &Backup,
    ) -> Result<(), Failure> {
        self.write(context, Command::DeleteBackup { id: backup.id }).await?;
        // The collector would delete the pieces too, but it deletes nothing until the region that
        // this one was restored from has been retired.
        let deleted = async {
            let mut names = store.backup_names().await?;
            names.retain(|name| *name != Name::Backup(backup.id) && belongs_to(*name, backup));
            store.delete(&names).await
        };
        if let Err(error) = deleted.await {
            tracing::warn!(backup = %backup.id, error = chain(&error), "its pieces are left to the collector");
        }
        Ok(())
    }
}

/// Whether an object is part of a backup. The revision matters, because the retry of an interrupted
/// request has the same id but pieces of its own.
pub fn belongs_to(name: Name, backup: &Backup) -> bool {
    match name {
        Name::Backup(id) | Name::BackupRestored(id) => id == backup.id,
        Name::BackupRows(id, revision, _) | Name::BackupList(id, revision, _) => {
            id == backup.id && backup.stored.is_some_and(|stored| stored.revision == revision)
        }
        _ => false,
    }
}

/// The command that marks a backup as written. A backup of level 1 has no such second commit.
fn finish_command(&Head { id, revision, pieces, .. }: &Head) -> Option<Command> {
    let step = RecoveryStep::FinishBackup { id, revision, objects: pieces?.objects };
    Some(Command::Recovery { step, now: now() })
}

fn interrupted() -> Failure {
    let cause = "the backup was interrupted, and has been dropped; make another";
    Refusal::from(Rejection::Conflict(cause.into())).into()
}
