//! One region's objects, under its own prefix.
//!
//! Names are never reused, and nothing relies on a conditional write. A manifest is written after
//! its layers, and counts only once the catalog has committed it.

use std::collections::HashSet;
use std::sync::Arc;

use bytes::Bytes;
use forkyard_model::{ClusterId, LayerId, SnapshotId};
use forkyard_snapshot_format::{FormatError, MAX_MANIFEST_BYTES, Manifest};
use futures::stream;
use object_store::ObjectStore;
use object_store::multipart::MultipartStore;
use object_store::path::Path as Key;
use parking_lot::Mutex;

use crate::ancestors::AncestorCache;
use crate::hedge::Hedge;
use crate::read::Part;
use crate::{Error, Keyring, Location, Name, retry};

#[derive(Clone)]
pub struct Store {
    pub(crate) location: Location,
    /// This client sends each request once. [`retry::with_retries`] repeats it.
    pub(crate) once: Arc<dyn ObjectStore>,
    /// This client repeats requests by itself.
    pub(crate) retrying: Arc<dyn ObjectStore>,
    /// The client `once`, for uploads in parts. A folder has none.
    pub(crate) multipart: Option<Arc<dyn MultipartStore>>,
    pub(crate) keyring: Arc<Keyring>,
    /// Layers whose upload began unencrypted, and has not succeeded.
    pub(crate) plaintext_uploads: Arc<Mutex<HashSet<LayerId>>>,
    pub(crate) region: Key,
    pub(crate) hedge: Arc<Hedge>,
    pub(crate) ancestor_cache: Arc<AncestorCache>,
}

impl Store {
    /// Opens a region's objects. The store has no keys until it is given them.
    pub fn open(location: &Location, region: &str) -> Result<Self, Error> {
        let once = location.open(retry::never())?;
        Ok(Self {
            location: location.clone(),
            once: once.objects,
            retrying: location.open(retry::by_client())?.objects,
            multipart: once.multipart,
            keyring: Arc::default(),
            plaintext_uploads: Arc::default(),
            region: region.into(),
            hedge: Arc::default(),
            ancestor_cache: Arc::default(),
        })
    }

    pub fn with_keyring(self, keyring: Arc<Keyring>) -> Self {
        Self { keyring, ..self }
    }

    pub fn keyring(&self) -> &Keyring {
        &self.keyring
    }

    /// Another region's objects in the same store.
    pub fn of(&self, region: ClusterId) -> Self {
        Self { region: region.to_string().into(), ancestor_cache: Arc::default(), ..self.clone() }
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
        let mut copy =
            copy.ok_or_else(|| Error::Source("the snapshot has too many layers".into()))?;
        for (&old, new) in original.layers.values().zip(copy.layers.values_mut()) {
            *new = self.copy_layer(from, old, new.id).await?;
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
