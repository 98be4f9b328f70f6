//! Reads an object, and tells a bad answer from a bad object.
//!
//! Damage ends a run, so it must be confirmed, by the object's size, or the same bytes twice.

use std::ops::Range;

use bytes::Bytes;
use forkyard_snapshot_format::FormatError;
use futures::TryStreamExt;
use object_store::path::Path as Key;
use object_store::{GetOptions, ObjectStoreExt};

use crate::retry::with_retries;
use crate::{Error, Store, stats, whole};

pub(crate) enum Part {
    /// A range of the object, as it is stored.
    Range(Range<u64>),
    /// The whole object, decrypted if it is encrypted.
    Whole { max_bytes: u64 },
}

pub(crate) trait Decode<T>:
    Fn(&Bytes) -> Result<T, FormatError> + Clone + Send + 'static
{
}
impl<T, F: Fn(&Bytes) -> Result<T, FormatError> + Clone + Send + 'static> Decode<T> for F {}

impl Store {
    pub(crate) async fn read_key<T: Send + 'static>(
        &self,
        key: &Key,
        part: &Part,
        decode: impl Decode<T>,
    ) -> Result<T, Error> {
        let bytes = match part {
            Part::Range(range) => range.end - range.start,
            Part::Whole { .. } => 0,
        };
        let keyring = self.keyring.clone();
        let whole = matches!(part, Part::Whole { .. });
        let bound = whole.then(|| key.clone());
        let decode = move |stored: &Bytes| match &bound {
            Some(key) => decode(&keyring.unwrap(key, stored)?),
            None => decode(stored),
        };
        let attempt = || async {
            let answer = self.get(key, part).await?;
            let decode = decode.clone();
            let bytes = answer.clone();
            let error = match run_blocking(move || decode(&bytes)).await? {
                Ok(decoded) => return Ok(decoded),
                Err(error) => error,
            };
            let cut = whole && self.size(key).await? > answer.len() as u64;
            if cut || self.get(key, part).await? != answer {
                return Err(self.garbled(key));
            }
            Err(damaged(key, error))
        };
        match with_retries(&self.location, bytes, attempt).await {
            Err(error) if error.is_forbidden() && self.is_unlisted(key).await => {
                Err(Error::Missing { object: key.to_string() })
            }
            outcome => outcome,
        }
    }

    /// S3 answers 403 for a missing object unless the caller may list the bucket. Under a policy that
    /// is scoped to a prefix, a listing of that prefix tells the two apart.
    pub(crate) async fn is_unlisted(&self, key: &Key) -> bool {
        let name = key.as_ref();
        let mut before = key.to_string();
        before.pop();
        let folder = Key::from(name.rsplit_once('/').map_or("", |(folder, _)| folder));
        let listed = self.retrying.list_with_offset(Some(&folder), &before.into());
        let mut from_it = listed.try_filter(|found| std::future::ready(found.location >= *key));
        from_it.try_next().await.is_ok_and(|next| next.is_none_or(|it| it.location != *key))
    }

    async fn get(&self, key: &Key, part: &Part) -> Result<Bytes, Error> {
        let bytes = match part {
            Part::Range(range) => self.get_range(key, range).await?,
            Part::Whole { max_bytes } => {
                let found = self.once.get_opts(key, GetOptions::default()).await;
                let found = found.map_err(|error| self.failed(key, error))?;
                if found.meta.size > *max_bytes + whole::OVERHEAD {
                    return Err(damaged(key, FormatError::malformed("it is too large")));
                }
                found.bytes().await.map_err(|error| self.failed(key, error))?
            }
        };
        metrics::counter!(stats::READ_BYTES).increment(bytes.len() as u64);
        Ok(bytes)
    }

    /// Returns exactly the bytes asked for.
    async fn get_range(&self, key: &Key, range: &Range<u64>) -> Result<Bytes, Error> {
        let length = range.end - range.start;
        let error = match self.hedge.read(length, || self.once.get_range(key, range.clone())).await
        {
            Ok(bytes) if bytes.len() as u64 == length => return Ok(bytes),
            Ok(_) => self.garbled(key),
            Err(error) => self.failed(key, error),
        };
        // A range past the end is not an error of its own kind.
        if error.is_retryable() && self.size(key).await.is_ok_and(|size| size < range.end) {
            return Err(damaged(key, FormatError::malformed("it is cut short")));
        }
        Err(error)
    }

    async fn size(&self, key: &Key) -> Result<u64, Error> {
        Ok(self.once.head(key).await.map_err(|error| self.failed(key, error))?.size)
    }

    fn garbled(&self, key: &Key) -> Error {
        Error::unavailable(&self.location, format!("its answer for {key} was short or garbled"))
    }
}

fn damaged(key: &Key, source: FormatError) -> Error {
    stats::errors("damaged").increment(1);
    Error::Damaged { object: key.to_string(), source }
}

pub(crate) async fn run_blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Error::Source(error.into()))
}
