//! Writes an object: in one request if it is small, and otherwise in parts.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use object_store::multipart::MultipartStore;
use object_store::path::Path as Key;
use object_store::{ObjectStoreExt, PutPayload, WriteMultipart};
use tokio::sync::Semaphore;
use tokio_util::task::AbortOnDropHandle;

use crate::read::run_blocking;
use crate::retry::{upload_with_retries, with_retries};
use crate::transport::SMALL_BYTES;
use crate::{Error, Name, Store, stats};

/// Whoever waits for an upload waits this long, and one that is older has been abandoned. It is
/// time for 600 GiB at 20 Mbit/s.
pub const LONGEST_UPLOAD: Duration = Duration::from_secs(3 * 24 * 3600);

/// An object up to this size is one request, and no part but the last is smaller.
pub(crate) const PART_BYTES: usize = 16 << 20;

/// What S3 and Google Cloud Storage allow an object.
const MAX_PARTS: u64 = 10_000;

/// How many parts of one object are sent at once.
const PARTS_AT_ONCE: usize = 4;

/// The large requests that a process has under way. They share its uplink, and take turns in order.
static UPLINK: Semaphore = Semaphore::const_new(16);

impl Store {
    /// Writes an object that is read whole, encrypted if the region encrypts.
    pub(crate) async fn put(
        &self,
        name: Name,
        pieces: impl Stream<Item = Result<Bytes, Error>>,
    ) -> Result<(), Error> {
        self.put_whole(&self.key(name), pieces.try_collect::<Vec<_>>().await?.into_iter().collect())
            .await
    }

    /// Writes as [`Self::put`] does, under any key.
    pub(crate) async fn put_whole(&self, key: &Key, payload: PutPayload) -> Result<(), Error> {
        let keyring = self.keyring.clone();
        let bound = key.clone();
        let object = run_blocking(move || keyring.wrap(&bound, payload.into())).await??;
        self.send(key, object.len() as u64, stream::iter([Ok(object)])).await
    }

    /// Writes `bytes` as they are. They add up to `max_bytes` at most.
    pub(crate) async fn send(
        &self,
        key: &Key,
        max_bytes: u64,
        bytes: impl Stream<Item = Result<Bytes, Error>>,
    ) -> Result<(), Error> {
        let part_bytes = part_bytes(max_bytes);
        let mut written = 0;
        {
            let bytes = pin!(bytes.inspect_ok(|piece| written += piece.len() as u64));
            let mut parts = pin!(in_parts(bytes.fuse(), part_bytes));
            let first = parts.try_next().await?.unwrap_or_default();
            if first.content_length() < part_bytes {
                self.send_with_retries(first.content_length(), || {
                    self.once.put(key, first.clone())
                })
                .await?;
            } else {
                let parts = stream::iter([Ok(first)]).chain(parts);
                match &self.multipart {
                    Some(bucket) => self.send_parts(bucket, key, parts).await?,
                    None => self.write_file(key, parts).await?,
                }
            }
        }
        metrics::counter!(stats::WRITTEN_BYTES).increment(written);
        Ok(())
    }

    /// Makes a request that carries `bytes`, and repeats it if it fails.
    async fn send_with_retries<T, F>(
        &self,
        bytes: usize,
        request: impl Fn() -> F,
    ) -> Result<T, Error>
    where
        F: Future<Output = object_store::Result<T>>,
    {
        let attempt = || async { request().await.map_err(|error| self.unavailable(error)) };
        if bytes <= SMALL_BYTES || self.location.is_folder() {
            return with_retries(&self.location, 0, attempt).await;
        }
        let _permit = UPLINK.acquire().await;
        upload_with_retries(attempt).await
    }

    async fn send_parts(
        &self,
        bucket: &Arc<dyn MultipartStore>,
        key: &Key,
        parts: impl Stream<Item = Result<PutPayload, Error>>,
    ) -> Result<(), Error> {
        let id = self.send_with_retries(0, || bucket.create_multipart(key)).await?;
        let sent = parts.enumerate().map(|(number, part)| {
            let store = self.clone();
            let bucket = bucket.clone();
            let key = key.clone();
            let id = id.clone();
            // Each part is signed on a thread of its own.
            let task = AbortOnDropHandle::new(tokio::spawn(async move {
                let part = part?;
                let request = || bucket.put_part(&key, &id, number, part.clone());
                Ok((number, store.send_with_retries(part.content_length(), request).await?))
            }));
            async { task.await.map_err(|error| Error::Source(error.into()))? }
        });
        let finish = async {
            let mut sent: Vec<_> = sent.buffer_unordered(PARTS_AT_ONCE).try_collect().await?;
            sent.sort_by_key(|(number, _)| *number);
            let sent: Vec<_> = sent.into_iter().map(|(_, part)| part).collect();
            // Joining many parts can take the store longer than a small request is given.
            let complete = || async {
                let completed = bucket.complete_multipart(key, &id, sent.clone()).await;
                completed.map(drop).map_err(|error| self.unavailable(error))
            };
            upload_with_retries(complete).await
        };
        let outcome = finish.await;
        if outcome.is_err() {
            // If this fails too, `clear_uploads` finds the parts later.
            _ = bucket.abort_multipart(key, &id).await;
        }
        outcome
    }

    async fn write_file(
        &self,
        key: &Key,
        mut parts: impl Stream<Item = Result<PutPayload, Error>> + Unpin,
    ) -> Result<(), Error> {
        let failed = |error| self.unavailable(error);
        let upload = self.once.put_multipart(key).await.map_err(failed)?;
        let mut writer = WriteMultipart::new_with_chunk_size(upload, PART_BYTES);
        let streamed = async {
            while let Some(part) = parts.try_next().await? {
                writer.wait_for_capacity(PARTS_AT_ONCE).await.map_err(failed)?;
                part.into_iter().for_each(|bytes| writer.put(bytes));
            }
            Ok(())
        };
        if let Err(error) = streamed.await {
            _ = writer.abort().await;
            return Err(error);
        }
        writer.finish().await.map(drop).map_err(failed)
    }
}

/// The size of part at which an object of `max_bytes` has few enough parts.
fn part_bytes(max_bytes: u64) -> usize {
    PART_BYTES.max(max_bytes.div_ceil(MAX_PARTS).next_multiple_of(1 << 20) as usize)
}

/// Every part but the last has exactly `part_bytes`, as some stores require. None is empty.
fn in_parts(
    bytes: impl Stream<Item = Result<Bytes, Error>> + Unpin,
    part_bytes: usize,
) -> impl Stream<Item = Result<PutPayload, Error>> {
    stream::try_unfold((bytes, Bytes::new()), move |(mut bytes, mut rest)| async move {
        let mut part = Vec::new();
        let mut room = part_bytes;
        while room > 0 {
            if rest.is_empty() {
                let Some(next) = bytes.try_next().await? else { break };
                rest = next;
            }
            let taken = rest.split_to(room.min(rest.len()));
            room -= taken.len();
            part.push(taken);
        }
        Ok((room < part_bytes).then(|| (part.into_iter().collect(), (bytes, rest))))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_object_of_any_size_has_few_enough_parts() {
        assert_eq!(part_bytes(150 << 30), PART_BYTES);
        for bytes in [157_u64 << 30, 272 << 30, 4 << 40] {
            assert!(bytes.div_ceil(part_bytes(bytes) as u64) <= MAX_PARTS);
        }
        assert_eq!(part_bytes(256 << 30), 27 << 20);
    }

    #[tokio::test]
    async fn parts_are_of_one_size_whatever_the_pieces() {
        let pieces = ["ab", "", "cdefghi", "j"].map(|piece| Ok(Bytes::from(piece)));
        let parts = in_parts(stream::iter(pieces), 4).map_ok(Bytes::from);
        assert_eq!(parts.try_collect::<Vec<_>>().await.unwrap(), ["abcd", "efgh", "ij"]);
    }
}
