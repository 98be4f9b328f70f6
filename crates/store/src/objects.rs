//! One region's objects: `layers/ID` and `manifests/ID` under its own prefix.
//!
//! Names are never reused, and nothing relies on a conditional write. A manifest is written after
//! its layers, and counts only once the catalog has committed it.

use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use forkyard_image::{FormatError, MAX_MANIFEST_BYTES, Manifest};
use forkyard_model::{LayerId, SnapshotId};
use futures::{Stream, StreamExt, TryStreamExt};
use metrics::counter;
use object_store::buffered::BufWriter;
use object_store::path::Path as Key;
use object_store::{ObjectStore, ObjectStoreExt};
use tokio::io::AsyncWriteExt;

use crate::bucket::Bucket;
use crate::hedge::Hedge;
use crate::{Error, Location};

pub(crate) const READ_BYTES: &str = "forkyard_store_read_bytes_total";
pub(crate) const WRITTEN_BYTES: &str = "forkyard_store_written_bytes_total";

/// An object up to this size is one request. S3 allows 10,000 parts, so the largest is 156 GiB.
const PART_BYTES: usize = 16 << 20;
const PARTS_AT_ONCE: usize = 4;

#[derive(Clone)]
pub struct Store {
    location: Location,
    objects: Arc<dyn ObjectStore>,
    region: Key,
    hedge: Arc<Hedge>,
}

impl Store {
    pub fn open(location: &Location, region: &str) -> Result<Self, Error> {
        let (objects, hedge) = (location.open()?, Arc::default());
        Ok(Self { location: location.clone(), objects, region: region.into(), hedge })
    }

    pub async fn put_manifest(&self, manifest: &Manifest) -> Result<(), Error> {
        let key = self.manifest_key(manifest.snapshot);
        let object = manifest.encode().map_err(|error| Error::Source(error.into()))?;
        self.put(&key, futures::stream::iter([Ok(object.into())])).await
    }

    pub async fn manifest(&self, id: SnapshotId) -> Result<Manifest, Error> {
        let key = self.manifest_key(id);
        let found = self.objects.get(&key).await.map_err(|error| self.failed(&key, error))?;
        if found.meta.size > MAX_MANIFEST_BYTES {
            return Err(damaged(&key, FormatError::Malformed("it is too large".into())));
        }
        let object = found.bytes().await.map_err(|error| self.failed(&key, error))?;
        counter!(READ_BYTES).increment(object.len() as u64);
        let manifest = Manifest::decode(&object).map_err(|error| damaged(&key, error))?;
        if manifest.snapshot != id {
            return Err(damaged(&key, FormatError::Malformed("it is another snapshot's".into())));
        }
        Ok(manifest)
    }

    /// Copies a snapshot and its layers from another store, and returns its manifest.
    pub async fn import(&self, from: &Store, id: SnapshotId) -> Result<Manifest, Error> {
        let manifest = from.manifest(id).await?;
        for (&layer, reference) in &manifest.layers {
            let size = reference.usage().stored_bytes;
            let parts =
                (0..size).step_by(PART_BYTES).map(|at| at..size.min(at + PART_BYTES as u64));
            let parts = futures::stream::iter(parts).then(|part| from.read(layer, part));
            self.put(&self.layer_key(layer), parts).await?;
        }
        self.put_manifest(&manifest).await?;
        Ok(manifest)
    }

    /// Aborts this region's multipart uploads that began before `cutoff`, and counts them. A
    /// worker that dies while uploading leaves one, which S3 bills for but never lists.
    pub async fn clear_uploads(&self, cutoff: SystemTime) -> Result<usize, Error> {
        let Some(bucket) = Bucket::at(&self.location).await? else { return Ok(0) };
        let prefix: Key = self.location.prefix().parts().chain(self.region.parts()).collect();
        bucket.clear_uploads(&format!("{prefix}/"), cutoff).await
    }

    /// Exactly the bytes asked for.
    pub(crate) async fn read(&self, layer: LayerId, range: Range<u64>) -> Result<Bytes, Error> {
        let key = self.layer_key(layer);
        let cut_short = || damaged(&key, FormatError::Malformed("it is cut short".into()));
        let attempt = || self.objects.get_range(&key, range.clone());
        match self.hedge.read(range.end - range.start, attempt).await {
            Ok(bytes) => {
                counter!(READ_BYTES).increment(bytes.len() as u64);
                if bytes.len() as u64 == range.end - range.start {
                    Ok(bytes)
                } else {
                    Err(cut_short())
                }
            }
            Err(error @ object_store::Error::NotFound { .. }) => Err(self.failed(&key, error)),
            // A range past the end is not an error of its own kind.
            Err(error) => match self.objects.head(&key).await {
                Ok(object) if object.size < range.end => Err(cut_short()),
                _ => Err(self.failed(&key, error)),
            },
        }
    }

    pub(crate) async fn put(
        &self,
        key: &Key,
        parts: impl Stream<Item = Result<Bytes, Error>>,
    ) -> Result<(), Error> {
        let writer = BufWriter::with_capacity(self.objects.clone(), key.clone(), PART_BYTES);
        let mut writer = writer.with_max_concurrency(PARTS_AT_ONCE);
        let mut parts = std::pin::pin!(parts);
        let mut written = 0;
        let streamed = async {
            while let Some(part) = parts.try_next().await? {
                written += part.len() as u64;
                writer
                    .put(part)
                    .await
                    .map_err(|error| Error::unavailable(&self.location, error))?;
            }
            Ok(())
        };
        if let Err(error) = streamed.await {
            // If this fails too, `clear_uploads` finds the parts later.
            _ = writer.abort().await;
            return Err(error);
        }
        writer.shutdown().await.map_err(|error| Error::unavailable(&self.location, error))?;
        counter!(WRITTEN_BYTES).increment(written);
        Ok(())
    }

    pub(crate) fn layer_key(&self, id: LayerId) -> Key {
        self.region.clone().join("layers").join(id.to_string())
    }

    fn manifest_key(&self, id: SnapshotId) -> Key {
        self.region.clone().join("manifests").join(id.to_string())
    }

    fn failed(&self, key: &Key, error: object_store::Error) -> Error {
        match error {
            object_store::Error::NotFound { .. } => Error::Missing { object: key.to_string() },
            error => Error::unavailable(&self.location, error),
        }
    }
}

pub(crate) fn damaged(key: &Key, source: FormatError) -> Error {
    Error::Damaged { object: key.to_string(), source }
}
