//! Blobs: a header, and then frames of one size, each after its checksum, so that any part of one
//! can be read and checked alone. A checksum covers its blob's id and its frame's place.
//!
//! An encrypted frame is a piece, which is just as long as a frame with its checksum. So a reader
//! finds a range without knowing which kind it will get.

use std::borrow::Cow;
use std::io;
use std::ops::Range;
use std::pin::pin;

use bytes::{Bytes, BytesMut};
use forkyard_model::limits::MAX_BLOB_BYTES;
use forkyard_model::{Blob, BlobId, KeyClass};
use forkyard_snapshot_format::FormatError;
use futures::stream::BoxStream;
use futures::{StreamExt, stream};
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::keyring::PIECE_OVERHEAD;
use crate::read::Part;
use crate::{Error, Keyring, Name, Store};

const HEADER: &[u8; 4] = b"\x01FYD";
pub(crate) const ENCRYPTED_HEADER: &[u8; 4] = b"\x02FYD";
const FRAME_BYTES: u64 = 256 << 10;
const SUM_BYTES: u64 = blake3::OUT_LEN as u64;
const _: () = assert!(SUM_BYTES == PIECE_OVERHEAD as u64);
const FRAMES_A_REQUEST: u64 = 16;
const REQUESTS_AT_ONCE: usize = 2;

impl Store {
    /// Writes a blob. A failure of `source` is [`Error::Source`], and leaves no object.
    pub async fn put_blob(&self, id: BlobId, source: impl AsyncRead + Send) -> Result<Blob, Error> {
        let mut source = pin!(source);
        let mut bytes = 0;
        let writer = self.keyring.writer()?;
        let header = if writer.is_some() { ENCRYPTED_HEADER } else { HEADER };
        let framed = &|index: u64, frame: &[u8]| match &writer {
            Some(writer) => {
                let mut piece = Vec::new();
                writer.encrypt(&Name::Blob(id).to_string(), start_of(index), frame, &mut piece);
                Bytes::from(piece)
            }
            None => Bytes::from([&checksum(id, index, frame).as_bytes()[..], frame].concat()),
        };
        let frames =
            stream::try_unfold((&mut source, &mut bytes), move |(source, bytes)| async move {
                let mut frame = Vec::new();
                let read = (&mut *source).take(FRAME_BYTES).read_to_end(&mut frame).await;
                let index = *bytes / FRAME_BYTES;
                *bytes += read.map_err(|error| Error::Source(error.into()))? as u64;
                if *bytes > MAX_BLOB_BYTES {
                    let why = format!("it is over {} GiB", MAX_BLOB_BYTES >> 30);
                    return Err(Error::Source(
                        io::Error::new(io::ErrorKind::FileTooLarge, why).into(),
                    ));
                }
                Ok((!frame.is_empty()).then(|| (framed(index, &frame), (source, bytes))))
            });
        let object = stream::iter([Ok(Bytes::from_static(header))]).chain(frames).boxed();
        let max_bytes = start_of(MAX_BLOB_BYTES.div_ceil(FRAME_BYTES));
        self.send(&self.key(Name::Blob(id)), max_bytes, object).await?;
        Ok(Blob { id, bytes })
    }

    /// Reads as much of `range` as lies within the blob, in pieces.
    pub fn read_blob(
        &self,
        blob: Blob,
        range: Range<u64>,
    ) -> BoxStream<'static, Result<Bytes, Error>> {
        let store = self.clone();
        let Range { start, end } = range.start..range.end.min(blob.bytes);
        let frames =
            if start < end { start / FRAME_BYTES..end.div_ceil(FRAME_BYTES) } else { 0..0 };
        let requests =
            stream::iter(frames.clone().step_by(FRAMES_A_REQUEST as usize)).map(move |first| {
                let store = store.clone();
                let frames = first..frames.end.min(first + FRAMES_A_REQUEST);
                async move {
                    let whole = store.frames(blob, frames).await?;
                    let place = |at: u64| {
                        at.saturating_sub(first * FRAME_BYTES).min(whole.len() as u64) as usize
                    };
                    Ok(whole.slice(place(start)..place(end)))
                }
            });
        requests.buffered(REQUESTS_AT_ONCE).boxed()
    }

    async fn frames(&self, blob: Blob, Range { start, end }: Range<u64>) -> Result<Bytes, Error> {
        let offset = |frame: u64| {
            HEADER.len() as u64 + frame * SUM_BYTES + blob.bytes.min(frame * FRAME_BYTES)
        };
        let keyring = self.keyring.clone();
        let decode = move |object: &Bytes| {
            let framed = match object.split_first_chunk() {
                _ if start > 0 => &object[..],
                Some((HEADER | ENCRYPTED_HEADER, rest)) => rest,
                Some((&[version, b'F', b'Y', b'D'], _)) => {
                    return Err(FormatError::Version(version));
                }
                _ => return Err(FormatError::malformed("it is not a blob")),
            };
            let mut plain = BytesMut::with_capacity(framed.len());
            for (index, framed) in (start..).zip(framed.chunks((SUM_BYTES + FRAME_BYTES) as usize))
            {
                plain.extend_from_slice(&open(&keyring, blob.id, index, framed)?);
            }
            Ok(plain.freeze())
        };
        let from = if start == 0 { 0 } else { offset(start) };
        self.read(Name::Blob(blob.id), Part::Range(from..offset(end)), decode).await
    }
}

/// The blob whose object has `stored_bytes`.
pub(crate) fn of_object(id: BlobId, stored_bytes: u64) -> Blob {
    let framed = stored_bytes.saturating_sub(HEADER.len() as u64);
    let sums = framed.div_ceil(SUM_BYTES + FRAME_BYTES) * SUM_BYTES;
    Blob { id, bytes: framed.saturating_sub(sums) }
}

fn start_of(frame: u64) -> u64 {
    HEADER.len() as u64 + frame * (SUM_BYTES + FRAME_BYTES)
}

fn open<'a>(
    keyring: &Keyring,
    id: BlobId,
    index: u64,
    framed: &'a [u8],
) -> Result<Cow<'a, [u8]>, FormatError> {
    let name = Name::Blob(id).to_string();
    let error = match keyring.decrypt(KeyClass::Data, &name, start_of(index), framed) {
        Ok(frame) => return Ok(frame.into()),
        Err(error) => error,
    };
    match framed.split_first_chunk::<32>() {
        Some((sum, frame)) if checksum(id, index, frame) == *sum => {
            keyring.check_plaintext_allowed().map(|()| frame.into())
        }
        _ if keyring.encryption().is_none() => Err(FormatError::Checksum),
        _ => Err(error),
    }
}

fn checksum(BlobId(id): BlobId, index: u64, frame: &[u8]) -> blake3::Hash {
    blake3::Hasher::new().update(&id).update(&index.to_le_bytes()).update(frame).finalize()
}
