//! Keeps backups of the catalog. What is in one is the control node's business.

use bytes::Bytes;
use forkyard_model::BackupId;
use forkyard_snapshot_format::Envelope;
use futures::TryStreamExt;

use crate::read::{Part, run_blocking};
use crate::{Error, Name, Store};

impl Store {
    /// Writes one part of a backup: its head, or any other.
    pub async fn put_backup(&self, name: Name, body: Vec<u8>) -> Result<(), Error> {
        let object = run_blocking(move || Envelope::BACKUP.encode(&body)).await?;
        let object = object.map_err(|error| Error::Source(error.into()))?;
        self.put(name, futures::stream::iter([Ok(object.into())])).await
    }

    /// Reads one part of a backup, from the region's own prefix.
    pub async fn backup(&self, name: Name) -> Result<Vec<u8>, Error> {
        let whole = Part::Whole { max_bytes: Envelope::BACKUP.max_bytes };
        let decode = |object: &Bytes| Envelope::BACKUP.decode(object);
        self.read_key(&self.key(name), &whole, decode).await
    }

    pub async fn has_backup(&self, name: Name) -> Result<bool, Error> {
        match self.backup(name).await {
            Ok(_) | Err(Error::Damaged { .. }) => Ok(true),
            Err(Error::Missing { .. }) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Lists the backups that have a head, in any order.
    pub async fn backups(&self) -> Result<Vec<BackupId>, Error> {
        let head = |name| if let Name::Backup(id) = name { Some(id) } else { None };
        Ok(self.backup_names().await?.into_iter().filter_map(head).collect())
    }

    /// Every part of every backup, in any order.
    pub async fn backup_names(&self) -> Result<Vec<Name>, Error> {
        let listed = self.list_under(&self.region.clone().join("backups"));
        listed.try_filter_map(async |found| Ok(found.name)).try_collect().await
    }
}
