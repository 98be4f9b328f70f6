//! Lists and deletes a region's objects, and what killed uploads have left.

use std::path::{Path, PathBuf};
use std::sync::Once;
use std::time::SystemTime;
use std::{fs, io};

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::path::Path as Key;

use crate::bucket::Bucket;
use crate::gcs::Gcs;
use crate::names::FOLDERS;
use crate::read::run_blocking;
use crate::retry::with_retries;
use crate::{Error, Location, Name, Store};

/// What S3 deletes in one request.
const DELETES_AT_ONCE: usize = 1000;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Listed {
    /// The object's key, with the region's prefix.
    pub key: String,
    /// The name is `None` if this release would not have written the object.
    pub name: Option<Name>,
    pub bytes: u64,
}

/// The file of an upload to a folder store that is under way, or was killed.
#[derive(Debug)]
pub struct UnfinishedUpload {
    pub name: Name,
    pub bytes: u64,
    path: PathBuf,
    modified: SystemTime,
}

impl UnfinishedUpload {
    /// Deletes the file. If its upload is under way after all, that upload fails.
    pub async fn discard(self) -> Result<(), Error> {
        let removed = ignore_not_found(tokio::fs::remove_file(&self.path).await);
        removed.map(drop).map_err(|source| Error::Folder { path: self.path, source })
    }
}

impl Store {
    /// Everything under the region's own prefix, in any order.
    pub fn list(&self) -> BoxStream<'_, Result<Listed, Error>> {
        self.list_under(&self.region)
    }

    pub(crate) fn list_under(&self, folder: &Key) -> BoxStream<'_, Result<Listed, Error>> {
        let prefix = format!("{}/", self.region);
        let listed = self.retrying.list(Some(folder)).map_ok(move |found| {
            let key = found.location.to_string();
            Listed { name: key.strip_prefix(&prefix).and_then(Name::parse), key, bytes: found.size }
        });
        listed.map_err(|error| self.unavailable(error)).boxed()
    }

    /// Deletes objects from the region's own prefix. An object that is gone already is no error.
    pub async fn delete(&self, names: &[Name]) -> Result<(), Error> {
        for batch in names.chunks(DELETES_AT_ONCE) {
            let attempt = || async {
                let keys: Vec<_> = batch.iter().map(|&name| Ok(self.key(name))).collect();
                let mut outcomes = self.once.delete_stream(stream::iter(keys).boxed());
                // One object that cannot be deleted must not keep the others.
                let mut worst = Ok(());
                while let Some(outcome) = outcomes.next().await {
                    match outcome {
                        Ok(_) | Err(object_store::Error::NotFound { .. }) => {}
                        Err(error) => worst = Err(self.unavailable(error)),
                    }
                }
                worst
            };
            with_retries(&self.location, 0, attempt).await?;
        }
        Ok(())
    }

    /// Lists the files of unfinished uploads. There are none unless the store is a folder.
    pub async fn unfinished(&self) -> Result<Vec<UnfinishedUpload>, Error> {
        let Location::Folder(root) = &self.location else { return Ok(Vec::new()) };
        let path = root.join(self.region.as_ref());
        run_blocking(move || unfinished(&path).map_err(|source| Error::Folder { path, source }))
            .await?
    }

    /// Clears this region's unfinished uploads from before `cutoff`, and counts them. A node that
    /// dies while uploading leaves one, which takes up space but is never listed.
    pub async fn clear_uploads(&self, cutoff: SystemTime) -> Result<usize, Error> {
        let prefix: Key = self.location.prefix().parts().chain(self.region.parts()).collect();
        let prefix = format!("{prefix}/");
        if let Some(bucket) = Bucket::at(&self.location).await? {
            return Ok(bucket.clear_uploads(&prefix, cutoff).await?.unwrap_or_else(forbidden));
        }
        if let Some(bucket) = Gcs::at(&self.location).await? {
            return Ok(bucket.clear_uploads(&prefix, cutoff).await?.unwrap_or_else(forbidden));
        }
        let mut cleared = 0;
        for file in self.unfinished().await? {
            if file.modified < cutoff {
                file.discard().await?;
                cleared += 1;
            }
        }
        Ok(cleared)
    }
}

/// Warns once that uploads may not be listed. That is no failure, since the bucket may have a
/// lifecycle rule that does the work.
fn forbidden() -> usize {
    static SAID: Once = Once::new();
    SAID.call_once(|| {
        tracing::warn!(
            "the store's credentials may not list unfinished uploads; allow that, or give the \
             bucket a lifecycle rule that aborts them"
        )
    });
    0
}

/// `object_store` writes `NAME#NUMBER`, and renames it when it is whole.
fn unfinished(region: &Path) -> io::Result<Vec<UnfinishedUpload>> {
    let mut found = Vec::new();
    for folder in FOLDERS {
        for entry in ignore_not_found(fs::read_dir(region.join(folder)))?.into_iter().flatten() {
            let entry = entry?;
            let text = format!("{folder}{}", entry.file_name().display());
            let staged = text.split_once('#').filter(|(_, number)| number.parse::<u64>().is_ok());
            if let Some(name) = staged.and_then(|(name, _)| Name::parse(name))
                && let Some(file) = ignore_not_found(entry.metadata())?
            {
                let bytes = file.len();
                let modified = file.modified()?;
                found.push(UnfinishedUpload { name, bytes, path: entry.path(), modified });
            }
        }
    }
    Ok(found)
}

fn ignore_not_found<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}
