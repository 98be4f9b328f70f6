//! Lists and deletes a region's objects, and what killed uploads have left.

use std::path::Path;
use std::time::SystemTime;
use std::{fs, io};

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::path::Path as Key;

use crate::bucket::Bucket;
use crate::names::FOLDERS;
use crate::read::off_thread;
use crate::retry::insist;
use crate::{Error, Location, Object, Store};

/// What S3 deletes in one request.
const DELETES_AT_ONCE: usize = 1000;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Listed {
    /// With the region's prefix.
    pub key: String,
    /// `None` if this release would not have written it.
    pub object: Option<Object>,
    pub bytes: u64,
}

impl Store {
    /// Everything under the region's own prefix, in any order.
    pub fn list(&self) -> BoxStream<'_, Result<Listed, Error>> {
        let prefix = format!("{}/", self.region);
        let listed = self.retrying.list(Some(&self.region)).map_ok(move |found| {
            let key = found.location.to_string();
            let object = key.strip_prefix(&prefix).and_then(Object::named);
            Listed { key, object, bytes: found.size }
        });
        listed.map_err(|error| self.unavailable(error)).boxed()
    }

    /// From the region's own prefix. An object that is gone already is no error.
    pub async fn delete(&self, objects: &[Object]) -> Result<(), Error> {
        for batch in objects.chunks(DELETES_AT_ONCE) {
            let attempt = || async {
                let keys: Vec<_> = batch.iter().map(|&object| Ok(self.key(object))).collect();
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
            insist(&self.location, 0, attempt).await?;
        }
        Ok(())
    }

    /// Clears this region's unfinished uploads from before `cutoff`, and counts them. A node that
    /// dies while uploading leaves one, which takes up space but is never listed.
    pub async fn clear_uploads(&self, cutoff: SystemTime) -> Result<usize, Error> {
        if let Location::Folder(root) = &self.location {
            let path = root.join(self.region.as_ref());
            return off_thread(move || {
                let cleared = FOLDERS.iter().map(|folder| clear_folder(&path, folder, cutoff));
                cleared.sum::<io::Result<_>>().map_err(|source| Error::Folder { path, source })
            })
            .await?;
        }
        let Some(bucket) = Bucket::at(&self.location).await? else { return Ok(0) };
        let prefix: Key = self.location.prefix().parts().chain(self.region.parts()).collect();
        bucket.clear_uploads(&format!("{prefix}/"), cutoff).await
    }
}

/// `object_store` writes `NAME#NUMBER`, and renames it when it is whole.
fn clear_folder(region: &Path, folder: &str, cutoff: SystemTime) -> io::Result<usize> {
    let Some(entries) = unless_gone(fs::read_dir(region.join(folder)))? else { return Ok(0) };
    let mut cleared = 0;
    for entry in entries {
        let entry = entry?;
        let name = format!("{folder}/{}", entry.file_name().display());
        let staged = name.split_once('#').is_some_and(|(name, number)| {
            Object::named(name).is_some() && number.parse::<u64>().is_ok()
        });
        let modified = || unless_gone(entry.metadata().and_then(|file| file.modified()));
        if staged && modified()?.is_some_and(|at| at < cutoff) {
            cleared += usize::from(unless_gone(fs::remove_file(entry.path()))?.is_some());
        }
    }
    Ok(cleared)
}

fn unless_gone<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}
