//! Begins, finishes and deletes backups, and stages the pieces of a restore.

use forkyard_model::limits::MAX_BACKUPS;
use forkyard_model::{BackupId, UnixMillis};

use super::Entry;
use crate::{Backup, Key, RecoveryStep, Rejection, Row, StoredBackup, backed_up_objects};

impl Entry<'_> {
    pub(super) fn backup(&mut self, id: BackupId, now: UnixMillis) -> Result<(), Rejection> {
        let objects = backed_up_objects(self.catalog.rows()).into_iter().collect();
        self.add_backup(Backup { id, at: now, objects, stored: None })
    }

    /// Automatic backups and operators' own have a limit each, so neither kind stops the other.
    fn add_backup(&mut self, backup: Backup) -> Result<(), Rejection> {
        if self.catalog.backup(backup.id).is_some() {
            return Ok(());
        }
        let alike = self.catalog.backups().filter(|it| it.is_automatic() == backup.is_automatic());
        if alike.count() >= MAX_BACKUPS {
            let cause = format!("the region has {MAX_BACKUPS} backups, its limit; delete some");
            return Err(Rejection::NoCapacity(cause));
        }
        self.put(Row::Backup(backup.into()));
        Ok(())
    }

    pub(super) fn recover(&mut self, step: RecoveryStep, now: UnixMillis) -> Result<(), Rejection> {
        match step {
            RecoveryStep::BeginBackup { id, automatic } => {
                let stored =
                    Some(StoredBackup { automatic, revision: self.revision, objects: None });
                self.add_backup(Backup { id, at: now, objects: Vec::new(), stored })?;
            }
            RecoveryStep::FinishBackup { id, revision, objects } => {
                if let Some(mut backup) = self.catalog.backup(id).cloned()
                    && let Some(stored) = &mut backup.stored
                    && (stored.revision, stored.objects) == (revision, None)
                {
                    stored.objects = Some(objects);
                    self.put(Row::Backup(backup.into()));
                }
            }
            RecoveryStep::Stage(piece) => {
                if self.catalog.staged_attempt() != Some(piece.attempt) {
                    if piece.number > 0 {
                        return Err(interrupted());
                    }
                    self.unstage();
                }
                if !self.catalog.staged.contains_key(&piece.number) {
                    self.put(Row::Staged(piece));
                }
            }
            RecoveryStep::Unstage { attempt } => {
                if self.catalog.staged_attempt() == Some(attempt) {
                    self.unstage();
                }
            }
            RecoveryStep::Restore { backup, attempt, pieces } => {
                let staged = &self.catalog.staged;
                let is_whole = self.catalog.staged_attempt() == Some(attempt)
                    && staged.keys().copied().eq(0..pieces);
                if !is_whole && self.catalog.restore_origin().is_none_or(|it| it.backup != backup) {
                    return Err(interrupted());
                }
                let rows = staged.values().flat_map(|piece| piece.rows.clone()).collect();
                self.restore(backup, rows, now)?;
                self.unstage();
            }
        }
        Ok(())
    }

    fn unstage(&mut self) {
        let numbers: Vec<_> = self.catalog.staged.keys().copied().collect();
        numbers.into_iter().for_each(|number| self.delete(Key::Staged(number)));
    }

    pub(super) fn delete_backup(&mut self, id: BackupId) {
        if self.catalog.backup(id).is_some() {
            self.delete(Key::Backup(id));
        }
    }
}

fn interrupted() -> Rejection {
    Rejection::Conflict("the restore was interrupted, and has changed nothing; run it again".into())
}
