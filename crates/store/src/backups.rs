//! Keeps backups of the catalog. What is in one is the control node's business.

use bytes::Bytes;
use forkyard_image::Envelope;
use forkyard_model::BackupId;
use futures::TryStreamExt;

use crate::read::{Part, off_thread};
use crate::{Error, Name, Store};

impl Store {
    pub async fn put_backup(&self, id: BackupId, body: Vec<u8>) -> Result<(), Error> {
        let object = off_thread(move || Envelope::BACKUP.seal(&body)).await?;
        let object = object.map_err(|error| Error::Source(error.into()))?;
        self.put(Name::Backup(id), futures::stream::iter([Ok(object.into())])).await
    }

    /// From the region's own prefix.
    pub async fn backup(&self, id: BackupId) -> Result<Vec<u8>, Error> {
        let whole = Part::Whole { max_bytes: Envelope::BACKUP.max_bytes };
        let decode = |object: &Bytes| Envelope::BACKUP.open(object);
        self.read_key(&self.key(Name::Backup(id)), &whole, decode).await
    }

    /// In any order.
    pub async fn backups(&self) -> Result<Vec<BackupId>, Error> {
        let listed = self.list_under(&self.region.clone().join("backups"));
        let ids = listed.try_filter_map(async |found| match found.name {
            Some(Name::Backup(id)) => Ok(Some(id)),
            _ => Ok(None),
        });
        ids.try_collect().await
    }
}
