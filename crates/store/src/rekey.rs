//! Tells which key each object is under, and moves objects to the region's key.
//!
//! An object is replaced in one step by another of the same name and contents, whose pieces lie
//! where the old ones did. So guests go on reading it, and a run that is cut short can be repeated.
//! An object that the collector deletes meanwhile may come back, and is then collected again.

use std::collections::BTreeMap;

use bytes::Bytes;
use forkyard_model::{BlobId, ClusterId, KeyClass, SealingKeyId};
use forkyard_snapshot_format::{ENCRYPTED_LAYER_HEADER, FormatError};
use futures::{StreamExt, TryStreamExt, stream};

use crate::read::Part;
use crate::write::PART_BYTES;
use crate::{Error, Listed, Name, Store, blobs, frames, whole};

const HEADERS_AT_ONCE: usize = 16;
const REWRITES_AT_ONCE: usize = 4;

/// Enough for a layer's header, the length of its first piece, and that piece's key.
const HEADER_BYTES: u64 = 12;

/// How many objects are under each key, and under none.
pub type KeyCounts = BTreeMap<Option<SealingKeyId>, u64>;

struct ObjectHeader {
    name: Name,
    bytes: u64,
    key: Option<(KeyClass, SealingKeyId)>,
}

impl Store {
    /// Counts all the objects under those regions' prefixes, needed or not. Stories are not among
    /// them.
    pub async fn key_counts(&self, regions: &[ClusterId]) -> Result<KeyCounts, Error> {
        let mut counts = KeyCounts::new();
        for &region in regions {
            let store = self.of(region);
            let mut headers = store.headers();
            while let Some(header) = headers.try_next().await? {
                *counts.entry(header.key.map(|(_, id)| id)).or_default() += 1;
            }
        }
        Ok(counts)
    }

    /// Rewrites the objects that are not under the region's key, and returns how many.
    pub async fn rekey(&self, regions: &[ClusterId]) -> Result<u64, Error> {
        let wanted = self.keyring.encryption().ok_or(Error::NotEncrypting)?.key;
        let mut count = 0;
        for &region in regions {
            let store = &self.of(region);
            // All objects are listed first, since a folder's listing may miss a file that is being
            // replaced.
            let mut headers: Vec<_> = store.headers().try_collect().await?;
            headers.retain(|header| header.key.is_none_or(|(_, id)| id != wanted));
            let rewrites = stream::iter(headers).map(|header| async move {
                match store.rewrite(header).await {
                    Err(Error::Missing { .. }) => Ok(false),
                    outcome => outcome,
                }
            });
            let mut rewrites = rewrites.buffer_unordered(REWRITES_AT_ONCE).boxed();
            while let Some(rewritten) = rewrites.try_next().await? {
                count += u64::from(rewritten);
            }
        }
        Ok(count)
    }

    fn headers(&self) -> stream::BoxStream<'_, Result<ObjectHeader, Error>> {
        let headers = self.list().map_ok(move |listed| self.header(listed));
        let headers = headers.try_buffer_unordered(HEADERS_AT_ONCE);
        headers.try_filter_map(|header| std::future::ready(Ok(header))).boxed()
    }

    /// Returns `None` for an object that is foreign, or has gone since it was listed.
    async fn header(
        &self,
        Listed { name, bytes, .. }: Listed,
    ) -> Result<Option<ObjectHeader>, Error> {
        let Some(name) = name else { return Ok(None) };
        if bytes < HEADER_BYTES {
            return Ok(Some(ObjectHeader { name, bytes, key: None }));
        }
        let key_of = |header: &Bytes| {
            let piece = match header.split_first_chunk() {
                Some((&ENCRYPTED_LAYER_HEADER, rest)) => Some((KeyClass::Data, &rest[4..])),
                Some((blobs::ENCRYPTED_HEADER, rest)) => Some((KeyClass::Data, rest)),
                _ => whole::split(header),
            };
            Ok(piece.and_then(|(class, piece)| Some((class, SealingKeyId(*piece.first_chunk()?)))))
        };
        match self.read_key(&self.key(name), &Part::Range(0..HEADER_BYTES), key_of).await {
            Err(Error::Missing { .. }) => Ok(None),
            key => Ok(Some(ObjectHeader { name, bytes, key: key? })),
        }
    }

    async fn rewrite(
        &self,
        ObjectHeader { name, bytes, key }: ObjectHeader,
    ) -> Result<bool, Error> {
        match (name, key) {
            // A plaintext layer stays so. Its frames have no room for a nonce and a tag, and
            // manifests say where they lie.
            (Name::Layer(_), None) => return Ok(false),
            (Name::Layer(_), Some(_)) => self.rewrite_layer(name, bytes).await?,
            (Name::Blob(id), _) => self.rewrite_blob(id, bytes).await?,
            (_, Some((class, _))) => self.rewrite_whole(name, bytes, class).await?,
            (Name::Manifest(_), None) => self.rewrite_whole(name, bytes, KeyClass::Data).await?,
            (_, None) => self.rewrite_whole(name, bytes, KeyClass::Control).await?,
        }
        Ok(true)
    }

    async fn rewrite_whole(&self, name: Name, bytes: u64, class: KeyClass) -> Result<(), Error> {
        let key = self.key(name);
        let writer = self.keyring.writer_of(class)?;
        let whole = Part::Whole { max_bytes: bytes };
        let contents = self.read_key(&key, &whole, |contents: &Bytes| Ok(contents.clone())).await?;
        let object = writer.encrypt_whole(&key, &contents);
        self.send(&key, bytes, stream::iter([Ok(object)])).await
    }

    async fn rewrite_blob(&self, id: BlobId, bytes: u64) -> Result<(), Error> {
        let blob = blobs::of_object(id, bytes);
        let contents = self.read_blob(blob, 0..blob.bytes).map_err(std::io::Error::other);
        match self.put_blob(id, tokio_util::io::StreamReader::new(contents)).await {
            // What failed was the read of the old object, so that error is the one to tell.
            Err(Error::Source(cause)) => Err(match cause.downcast::<std::io::Error>() {
                Ok(error) => error.downcast().unwrap_or_else(|error| Error::Source(error.into())),
                Err(cause) => Error::Source(cause),
            }),
            outcome => outcome.map(drop),
        }
    }

    /// Rewrites a layer by following its pieces' lengths, since a layer that a run uses may be in
    /// no manifest.
    async fn rewrite_layer(&self, name: Name, bytes: u64) -> Result<(), Error> {
        let key = &self.key(name);
        let writer = &self.keyring.writer_of(KeyClass::Data)?;
        let first = (ENCRYPTED_LAYER_HEADER.len() as u64, 0);
        let batches = stream::try_unfold(first, |(start, least): (u64, u64)| async move {
            if start == bytes {
                return Ok(None);
            }
            let range = start..bytes.min(start + least.max(PART_BYTES as u64));
            let keyring = self.keyring.clone();
            let writer = writer.clone();
            let name = name.to_string();
            let recode = move |read: &Bytes| {
                let mut out = Vec::with_capacity(read.len());
                let mut rest = &read[..];
                let mut next = frames::stored_length(rest);
                while let Some((frame, after)) = rest.split_at_checked(next) {
                    let offset = start + out.len() as u64;
                    let contents = frames::decrypt(&keyring, &name, offset, frame)?;
                    frames::encrypt(&writer, &name, offset, &contents, &mut out);
                    rest = after;
                    next = frames::stored_length(rest);
                }
                let end = start + out.len() as u64;
                if end < bytes && end + next as u64 > bytes {
                    return Err(FormatError::malformed("it is cut short"));
                }
                Ok((Bytes::from(out), (end, next as u64)))
            };
            self.read_key(key, &Part::Range(range), recode).await.map(Some)
        });
        let header = stream::iter([Ok(Bytes::from_static(&ENCRYPTED_LAYER_HEADER))]);
        self.send(key, bytes, header.chain(batches).boxed()).await
    }
}
