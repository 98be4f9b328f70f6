//! Uploads a layer, and reads its chunks back through the host cache.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use forkyard_model::LayerId;
use forkyard_snapshot_format::{
    Chunk, ENCRYPTED_LAYER_HEADER, FormatError, Frame, FrameLocation, Index, IndexWriter,
    LAYER_HEADER, LayerRef, Pages, max_layer_bytes,
};
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{FutureExt, Stream, StreamExt, TryStreamExt, stream};
use tokio::sync::OnceCell;

use crate::read::{Part, run_blocking};
use crate::{Cache, Error, Keyring, Name, Store, frames, stats};

/// Neighbouring frames are fetched together up to this size. A fault that waits for one of them
/// waits for them all, so the size is kept small.
const MAX_REQUEST_BYTES: u64 = 1 << 20;
pub(crate) const REQUESTS_AT_ONCE: usize = 16;

/// Chunks that one request fetched, or that needed none.
pub type Batch = Vec<Pages>;

/// Frames that lie back to back in an object.
#[derive(Clone)]
struct Request {
    range: Range<u64>,
    locations: Vec<FrameLocation>,
}

impl Request {
    pub fn plan(mut locations: Vec<FrameLocation>) -> Vec<Self> {
        locations.sort_by_key(|location| location.range().start);
        let mut requests = Vec::<Self>::new();
        for location in locations {
            let frame = location.range();
            match requests.last_mut() {
                Some(Self { range, locations })
                    if range.end == frame.start && frame.end - range.start <= MAX_REQUEST_BYTES =>
                {
                    range.end = frame.end;
                    locations.push(location);
                }
                _ => requests.push(Self { range: frame, locations: vec![location] }),
            }
        }
        requests
    }
}

/// Turns one layer's stored bytes into its index and its frames.
#[derive(Clone)]
struct Decoder {
    reference: LayerRef,
    name: Arc<str>,
    keyring: Arc<Keyring>,
}

impl Decoder {
    pub fn new(reference: LayerRef, store: &Store) -> Self {
        let name = Name::Layer(reference.id).to_string().into();
        Self { reference, name, keyring: store.keyring.clone() }
    }

    pub fn index(&self, bytes: &[u8]) -> Result<Index, FormatError> {
        Index::decode(&self.reference, &self.plain(self.reference.index_range().start, bytes)?)
    }

    /// Hands `take` each frame of `request`. `bytes` are those of its range.
    pub fn frames<T>(
        &self,
        request: &Request,
        bytes: &[u8],
        take: impl Fn(&FrameLocation, &[u8]) -> Result<T, FormatError>,
    ) -> Result<Vec<T>, FormatError> {
        let at = |offset| (offset - request.range.start) as usize;
        let frame = |location: &FrameLocation| {
            let Range { start, end } = location.range();
            take(location, &self.plain(start, &bytes[at(start)..at(end)])?)
        };
        request.locations.iter().map(frame).collect()
    }

    /// A layer that is not encrypted needs no other proof than its manifest's checksum.
    fn plain<'a>(&self, offset: u64, stored: &'a [u8]) -> Result<Cow<'a, [u8]>, FormatError> {
        match self.reference.is_encrypted() {
            true => frames::decrypt(&self.keyring, &self.name, offset, stored).map(Cow::Owned),
            false => Ok(stored.into()),
        }
    }
}

impl Store {
    /// Streams `frames`, of which there are `max_frames` at most, into a new object.
    async fn put_layer(
        &self,
        id: LayerId,
        max_frames: usize,
        frames: impl Stream<Item = Result<Vec<Frame>, Error>>,
    ) -> Result<LayerRef, Error> {
        // An attempt that was given up may yet land, so a later one must lay its frames out alike.
        let writer =
            self.keyring.writer()?.filter(|_| !self.plaintext_uploads.lock().contains(&id));
        if writer.is_none() {
            self.plaintext_uploads.lock().insert(id);
        }
        let name = Name::Layer(id).to_string();
        let append = |offset, frame: &[u8], out: &mut Vec<u8>| match &writer {
            Some(writer) => frames::encrypt(writer, &name, offset, frame, out),
            None => out.extend_from_slice(frame),
        };
        let index = parking_lot::Mutex::new(IndexWriter::new(writer.is_some()));
        let body = frames.map_ok(|frames| {
            let mut index = index.lock();
            let mut out = Vec::new();
            for frame in frames {
                append(index.offset(), &index.push(frame), &mut out);
            }
            Bytes::from(out)
        });
        let header = if writer.is_some() { &ENCRYPTED_LAYER_HEADER } else { &LAYER_HEADER };
        let header = stream::iter([Ok(Bytes::from_static(header))]);
        let trailer = stream::once(async {
            let index = index.lock();
            let mut out = Vec::new();
            append(index.offset(), index.finish(id).1, &mut out);
            Ok(out.into())
        });
        let object = header.chain(body).chain(trailer);
        self.send(&self.key(Name::Layer(id)), max_layer_bytes(max_frames), object).await?;
        self.plaintext_uploads.lock().remove(&id);
        Ok(index.lock().finish(id).0)
    }

    /// Copies a layer of another store as `id`, with its frames in the same order.
    pub(crate) async fn copy_layer(
        &self,
        from: &Store,
        layer: LayerRef,
        id: LayerId,
    ) -> Result<LayerRef, Error> {
        let frames =
            from.each_request(layer, FrameLocation::frame).await?.buffered(REQUESTS_AT_ONCE);
        self.put_layer(id, layer.frames() as usize, frames.boxed()).await
    }

    /// Returns the reads of a whole layer, in order. They use no cache. Each hands its frames to
    /// `take`.
    pub(crate) async fn each_request<T: Send + 'static>(
        &self,
        layer: LayerRef,
        take: fn(&FrameLocation, &[u8]) -> Result<T, FormatError>,
    ) -> Result<BoxStream<'_, BoxFuture<'_, Result<Vec<T>, Error>>>, Error> {
        let name = Name::Layer(layer.id);
        let decoder = Decoder::new(layer, self);
        let of_index = decoder.clone();
        let decode = move |bytes: &Bytes| of_index.index(bytes);
        let index = self.read(name, Part::Range(layer.index_range()), decode).await?;
        let read = move |request: Request| {
            let range = Part::Range(request.range.clone());
            let decoder = decoder.clone();
            self.read(name, range, move |bytes: &Bytes| decoder.frames(&request, bytes, take))
                .boxed()
        };
        Ok(stream::iter(Request::plan(index.locations().collect())).map(read).boxed())
    }
}

pub struct StoredLayer {
    reference: LayerRef,
    store: Store,
    cache: Arc<Cache>,
    /// The index is fetched on first use, because a run never touches many of its layers.
    index: OnceCell<Index>,
}

impl StoredLayer {
    pub fn new(reference: LayerRef, store: Store, cache: Arc<Cache>) -> Self {
        Self { reference, store, cache, index: OnceCell::new() }
    }

    /// Streams `frames` into a new object, in their order. There are `max_frames` at most.
    pub async fn upload(
        id: LayerId,
        max_frames: usize,
        frames: impl Stream<Item = Result<Vec<Frame>, Error>>,
        store: Store,
        cache: Arc<Cache>,
    ) -> Result<Self, Error> {
        Ok(Self::new(store.put_layer(id, max_frames, frames).await?, store, cache))
    }

    pub fn reference(&self) -> LayerRef {
        self.reference
    }

    /// Reads and verifies every one of `chunks`, and yields them in batches as they arrive.
    pub async fn read(
        &self,
        chunks: &[Chunk],
    ) -> Result<impl Stream<Item = Result<Batch, Error>> + use<'_>, Error> {
        let index = self.index().await?;
        let mut zeros = Batch::new();
        let mut locations = Vec::new();
        for &chunk in chunks {
            match index.location(chunk) {
                Some(location) => locations.push(location),
                None => zeros.push(Pages::zeros(chunk)),
            }
        }
        let fetched = stream::iter(Request::plan(locations)).map(|request| {
            let range = request.range.clone();
            let decoder = Decoder::new(self.reference, &self.store);
            self.fetch(range, move |bytes| decoder.frames(&request, bytes, FrameLocation::decode))
        });
        Ok(stream::iter([Ok(zeros)]).chain(fetched.buffer_unordered(REQUESTS_AT_ONCE).boxed()))
    }

    pub async fn index(&self) -> Result<&Index, Error> {
        let fetch = || {
            let decoder = Decoder::new(self.reference, &self.store);
            self.fetch(self.reference.index_range(), move |bytes| decoder.index(bytes))
        };
        self.index.get_or_try_init(fetch).await
    }

    /// Decodes a range from the cache or, failing that, from the store. Only bytes that decode are
    /// cached, and as they are stored, so the cache is as encrypted as the store.
    async fn fetch<T: Send + 'static>(
        &self,
        range: Range<u64>,
        decode: impl Fn(&[u8]) -> Result<T, FormatError> + Clone + Send + 'static,
    ) -> Result<T, Error> {
        let id = self.reference.id;
        let cache = self.cache.clone();
        let wanted = range.clone();
        let verify = decode.clone();
        if let Some(cached) = run_blocking(move || verify(&cache.read(id, wanted)?).ok()).await? {
            metrics::counter!(stats::CACHE_HIT_BYTES).increment(range.end - range.start);
            return Ok(cached);
        }
        metrics::counter!(stats::CACHE_MISS_BYTES).increment(range.end - range.start);
        let cache = self.cache.clone();
        let start = range.start;
        let decode = move |bytes: &Bytes| decode(bytes).inspect(|_| cache.write(id, start, bytes));
        self.store.read(Name::Layer(id), Part::Range(range), decode).await
    }
}
