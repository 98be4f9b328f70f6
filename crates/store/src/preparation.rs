//! Makes a store ready for a region, and asks how its bucket is set up.

use object_store::path::Path as Key;
use object_store::{ObjectStore, ObjectStoreExt};

use crate::bucket::Bucket;
use crate::gcs::Gcs;
use crate::{Error, Location, retry};

/// The prefix of the name of an object that is written only to check the store.
const PROBE: &str = "probe-";

fn is_a_probe(key: &Key) -> bool {
    let digits = key.as_ref().strip_prefix(PROBE);
    digits.is_some_and(|it| it.len() == 32 && it.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

impl Location {
    /// Creates the folder or S3 bucket if it is missing, and checks that it takes a write.
    pub async fn prepare(&self) -> Result<(), Error> {
        if let Some(bucket) = Bucket::at(self).await? {
            bucket.ensure().await?;
        }
        let objects = self.open(retry::by_client())?.objects;
        let probe = Key::from(format!("{PROBE}{:032x}", rand::random::<u128>()));
        let round_trip = async {
            objects.put(&probe, "probe".into()).await?;
            match objects.delete(&probe).await {
                // Another node has taken it for a stray.
                Err(object_store::Error::NotFound { .. }) => Ok(()),
                deleted => deleted,
            }
        };
        round_trip.await.map_err(|error| Error::unavailable(self, error))?;
        // A node that died in the middle of its own check has left its probe. The next start tries
        // again.
        let listed = objects.list_with_delimiter(None).await.map_or(Vec::new(), |it| it.objects);
        for stray in listed.iter().filter(|it| is_a_probe(&it.location)) {
            _ = objects.delete(&stray.location).await;
        }
        Ok(())
    }

    /// Whether the bucket keeps what is deleted from it, through versioning or soft delete. `None` if
    /// the credentials may not ask, or this kind of store cannot say.
    pub async fn keeps_deleted(&self) -> Result<Option<bool>, Error> {
        if let Some(bucket) = Bucket::at(self).await? {
            return Ok(bucket.keeps_deleted().await);
        }
        match Gcs::at(self).await? {
            Some(bucket) => bucket.keeps_deleted().await,
            None => Ok(None),
        }
    }
}
