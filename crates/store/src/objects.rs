//! One region's objects, under its own prefix.
//!
//! Names are never reused, and nothing relies on a conditional write. A manifest is written after
//! its layers, and counts only once the catalog has committed it.

use std::sync::Arc;

use bytes::Bytes;
use forkyard_image::{FormatError, MAX_MANIFEST_BYTES, Manifest};
use forkyard_model::{ClusterId, SnapshotId};
use futures::{StreamExt, stream};
use object_store::ObjectStore;
use object_store::path::Path as Key;

use crate::ancestors::Homes;
use crate::hedge::Hedge;
use crate::read::Part;
use crate::write::PART_BYTES;
use crate::{Error, Location, Name, retry};

#[derive(Clone)]
pub struct Store {
    pub(crate) location: Location,
    /// Sends each request once. [`retry::insist`] repeats it.
    pub(crate) once: Arc<dyn ObjectStore>,
    /// Repeats requests by itself.
    pub(crate) retrying: Arc<dyn ObjectStore>,
    pub(crate) region: Key,
    pub(crate) hedge: Arc<Hedge>,
    pub(crate) homes: Arc<Homes>,
}

impl Store {
    pub fn open(location: &Location, region: &str) -> Result<Self, Error> {
        Ok(Self {
            location: location.clone(),
            once: location.open(retry::never())?,
            retrying: location.open(retry::by_client())?,
            region: region.into(),
            hedge: Arc::default(),
            homes: Arc::default(),
        })
    }

    /// Another region's objects in the same store.
    pub fn of(&self, region: ClusterId) -> Self {
        Self { region: region.to_string().into(), homes: Arc::default(), ..self.clone() }
    }

    pub async fn put_manifest(&self, manifest: &Manifest) -> Result<(), Error> {
        let object = manifest.encode().map_err(|error| Error::Source(error.into()))?;
        self.put(Name::Manifest(manifest.snapshot), stream::iter([Ok(object.into())])).await
    }

    pub async fn manifest(&self, id: SnapshotId) -> Result<Manifest, Error> {
        let decode = move |object: &Bytes| match Manifest::decode(object)? {
            manifest if manifest.snapshot == id => Ok(manifest),
            _ => Err(FormatError::malformed("it is another snapshot's")),
        };
        self.read(Name::Manifest(id), Part::Whole { max_bytes: MAX_MANIFEST_BYTES }, decode).await
    }

    /// Copies the snapshot `id` from another store as `new_id`, with its layers named after that,
    /// and returns the copy's manifest.
    pub async fn import(
        &self,
        from: &Store,
        id: SnapshotId,
        new_id: SnapshotId,
    ) -> Result<Manifest, Error> {
        let original = from.manifest(id).await?;
        let copy = original.renamed(new_id);
        let copy = copy.ok_or_else(|| Error::Source("the snapshot has too many layers".into()))?;
        for (&old, (&new, reference)) in original.layers.keys().zip(&copy.layers) {
            let size = reference.usage().stored_bytes;
            let parts =
                (0..size).step_by(PART_BYTES).map(|at| at..size.min(at + PART_BYTES as u64));
            let parts = stream::iter(parts).then(|part| {
                from.read(Name::Layer(old), Part::Range(part), |bytes: &Bytes| Ok(bytes.clone()))
            });
            self.put(Name::Layer(new), parts).await?;
        }
        self.put_manifest(&copy).await?;
        Ok(copy)
    }

    pub(crate) fn key(&self, name: Name) -> Key {
        format!("{}/{name}", self.region).into()
    }

    pub(crate) fn failed(&self, key: &Key, error: object_store::Error) -> Error {
        match error {
            object_store::Error::NotFound { .. } => Error::Missing { object: key.to_string() },
            error => self.unavailable(error),
        }
    }

    pub(crate) fn unavailable(&self, error: object_store::Error) -> Error {
        Error::unavailable(&self.location, error)
    }
}
