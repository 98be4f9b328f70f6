//! Writes an object: in one request if it is small, and otherwise in parts.

use std::pin::pin;

use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use object_store::path::Path as Key;
use object_store::{ObjectStoreExt, PutPayload, WriteMultipart};

use crate::retry::insist;
use crate::{Error, Name, Store};

pub(crate) const WRITTEN_BYTES: &str = "forkyard_store_written_bytes_total";

/// An object up to this size is one request. S3 allows 10,000 parts, so the largest is 156 GiB.
pub(crate) const PART_BYTES: usize = 16 << 20;
const PARTS_AT_ONCE: usize = 4;

impl Store {
    pub(crate) async fn put(
        &self,
        name: Name,
        pieces: impl Stream<Item = Result<Bytes, Error>>,
    ) -> Result<(), Error> {
        let (key, mut pieces) = (self.key(name), pin!(pieces));
        let (mut first, mut bytes) = (Vec::new(), 0);
        while let Some(piece) = pieces.try_next().await? {
            bytes += piece.len();
            first.push(piece);
            if bytes > PART_BYTES {
                return self.put_parts(&key, stream::iter(first).map(Ok).chain(pieces)).await;
            }
        }
        self.put_whole(&key, first.into_iter().collect()).await
    }

    pub(crate) async fn put_whole(&self, key: &Key, payload: PutPayload) -> Result<(), Error> {
        let bytes = payload.content_length() as u64;
        let attempt = || async {
            self.once.put(key, payload.clone()).await.map_err(|error| self.unavailable(error))
        };
        insist(&self.location, bytes, attempt).await?;
        metrics::counter!(WRITTEN_BYTES).increment(bytes);
        Ok(())
    }

    async fn put_parts(
        &self,
        key: &Key,
        mut pieces: impl Stream<Item = Result<Bytes, Error>> + Unpin,
    ) -> Result<(), Error> {
        let failed = |error| self.unavailable(error);
        let upload = self.retrying.put_multipart(key).await.map_err(failed)?;
        let mut writer = WriteMultipart::new_with_chunk_size(upload, PART_BYTES);
        let mut written = 0;
        let streamed = async {
            while let Some(piece) = pieces.try_next().await? {
                written += piece.len() as u64;
                writer.wait_for_capacity(PARTS_AT_ONCE).await.map_err(failed)?;
                writer.put(piece);
            }
            Ok(())
        };
        if let Err(error) = streamed.await {
            // If this fails too, `clear_uploads` finds the parts later.
            _ = writer.abort().await;
            return Err(error);
        }
        writer.finish().await.map_err(failed)?;
        metrics::counter!(WRITTEN_BYTES).increment(written);
        Ok(())
    }
}
