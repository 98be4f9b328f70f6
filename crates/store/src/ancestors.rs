//! Finds the objects that a restored region has inherited, under the prefixes of older regions.
//!
//! Names are never reused, so whichever prefix has an object has the right one. A pager may be older
//! than the restore, so the list is read again before any object is called missing.

use std::num::NonZeroUsize;

use bytes::Bytes;
use forkyard_model::ClusterId;
use forkyard_snapshot_format::{Envelope, FormatError};
use lru::LruCache;
use parking_lot::Mutex;

use crate::read::{Decode, Part};
use crate::{Error, Name, Store};

const MAX_CACHED: NonZeroUsize = NonZeroUsize::new(100_000).unwrap();

/// Which ancestor has each of the inherited objects that were read last.
pub(crate) struct AncestorCache(Mutex<LruCache<Name, ClusterId>>);

impl Default for AncestorCache {
    fn default() -> Self {
        Self(Mutex::new(LruCache::sparse(MAX_CACHED)))
    }
}

impl Store {
    /// Returns the regions whose objects this one has inherited. The list is empty unless the
    /// region was restored, or a restore was tried.
    pub async fn ancestors(&self) -> Result<Vec<ClusterId>, Error> {
        let decode = |object: &Bytes| {
            let body = Envelope::ANCESTORS.decode(object)?;
            let text = String::from_utf8(body).map_err(FormatError::malformed)?;
            text.lines().map(|line| line.parse().map_err(FormatError::malformed)).collect()
        };
        let whole = Part::Whole { max_bytes: Envelope::ANCESTORS.max_bytes };
        match self.read_key(&self.key(Name::Ancestors), &whole, decode).await {
            Err(Error::Missing { .. }) => Ok(Vec::new()),
            outcome => outcome,
        }
    }

    pub async fn put_ancestors(&self, regions: &[ClusterId]) -> Result<(), Error> {
        let lines: String = regions.iter().map(|region| format!("{region}\n")).collect();
        let object = Envelope::ANCESTORS.encode(lines.as_bytes());
        let object = object.map_err(|error| Error::Source(error.into()))?;
        self.put_whole(&self.key(Name::Ancestors), object.into()).await
    }

    /// Reads an object from the region's own prefix, or else from an ancestor's.
    pub(crate) async fn read<T: Send + 'static>(
        &self,
        name: Name,
        part: Part,
        decode: impl Decode<T>,
    ) -> Result<T, Error> {
        let known_ancestor = self.ancestor_cache.0.lock().get(&name).copied();
        let key = known_ancestor
            .map_or_else(|| self.key(name), |known_ancestor| self.of(known_ancestor).key(name));
        let missing = match self.read_key(&key, &part, decode.clone()).await {
            Err(error @ Error::Missing { .. }) if known_ancestor.is_none() => error,
            outcome => return outcome,
        };
        for region in self.ancestors().await? {
            match self.read_key(&self.of(region).key(name), &part, decode.clone()).await {
                Err(Error::Missing { .. }) => {}
                outcome => {
                    return outcome.inspect(|_| _ = self.ancestor_cache.0.lock().put(name, region));
                }
            }
        }
        Err(missing)
    }
}
