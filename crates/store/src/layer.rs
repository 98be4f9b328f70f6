//! Uploads a layer, and reads its chunks back through the host cache.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use forkyard_image::{
    Chunk, FormatError, Frame, Index, IndexWriter, LAYER_HEADER, LayerRef, Pages, Place,
};
use forkyard_model::LayerId;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use tokio::sync::OnceCell;

use crate::read::{Part, off_thread};
use crate::{Cache, Error, Name, Store};

pub(crate) const CACHE_HIT_BYTES: &str = "forkyard_cache_hit_bytes_total";
pub(crate) const CACHE_MISS_BYTES: &str = "forkyard_cache_miss_bytes_total";

/// Neighbouring frames are fetched together up to this size. A fault that waits for one of them
/// waits for them all, so it is no larger.
const MAX_REQUEST_BYTES: u64 = 1 << 20;
pub(crate) const REQUESTS_AT_ONCE: usize = 16;

/// Chunks that one request fetched, or that needed none.
pub type Batch = Vec<Pages>;

/// Frames that lie back to back in an object.
#[derive(Clone)]
pub(crate) struct Request {
    pub range: Range<u64>,
    places: Vec<Place>,
}

impl Request {
    pub fn plan(mut places: Vec<Place>) -> Vec<Self> {
        places.sort_by_key(|place| place.range().start);
        let mut requests = Vec::<Self>::new();
        for place in places {
            let frame = place.range();
            match requests.last_mut() {
                Some(Self { range, places })
                    if range.end == frame.start && frame.end - range.start <= MAX_REQUEST_BYTES =>
                {
                    range.end = frame.end;
                    places.push(place);
                }
                _ => requests.push(Self { range: frame, places: vec![place] }),
            }
        }
        requests
    }

    /// `bytes` are those of its range.
    pub fn decode(&self, bytes: &[u8]) -> impl Iterator<Item = Result<Pages, FormatError>> {
        let at = |offset| (offset - self.range.start) as usize;
        let frame = move |range: Range<u64>| &bytes[at(range.start)..at(range.end)];
        self.places.iter().map(move |place| place.decode(frame(place.range())))
    }
}

pub struct StoredLayer {
    reference: LayerRef,
    store: Store,
    cache: Arc<Cache>,
    /// Fetched on first use: a run never touches many of its layers.
    index: OnceCell<Index>,
}

impl StoredLayer {
    pub fn new(reference: LayerRef, store: Store, cache: Arc<Cache>) -> Self {
        Self { reference, store, cache, index: OnceCell::new() }
    }

    /// Streams `frames` into a new object, in their order.
    pub async fn upload(
        id: LayerId,
        frames: impl Stream<Item = Result<Vec<Frame>, Error>>,
        store: Store,
        cache: Arc<Cache>,
    ) -> Result<Self, Error> {
        let index = parking_lot::Mutex::new(IndexWriter::default());
        let body = frames.map_ok(|frames| {
            let frames: Vec<_> = frames.into_iter().map(|frame| index.lock().push(frame)).collect();
            Bytes::from(frames.concat())
        });
        let header = stream::iter([Ok(Bytes::from_static(&LAYER_HEADER))]);
        let trailer = stream::once(async { Ok(index.lock().finish(id).1.to_vec().into()) });
        store.put(Name::Layer(id), header.chain(body).chain(trailer)).await?;
        let (reference, _) = index.lock().finish(id);
        Ok(Self::new(reference, store, cache))
    }

    pub fn reference(&self) -> LayerRef {
        self.reference
    }

    /// Every one of `chunks`, verified, in batches as they arrive.
    pub async fn read(
        &self,
        chunks: &[Chunk],
    ) -> Result<impl Stream<Item = Result<Batch, Error>> + use<'_>, Error> {
        let index = self.index().await?;
        let (mut zeros, mut places) = (Batch::new(), Vec::new());
        for &chunk in chunks {
            match index.place(chunk) {
                Some(place) => places.push(place),
                None => zeros.push(Pages::zeros(chunk)),
            }
        }
        let fetched = stream::iter(Request::plan(places)).map(|request| {
            self.fetch(request.range.clone(), move |bytes| request.decode(bytes).collect())
        });
        Ok(stream::iter([Ok(zeros)]).chain(fetched.buffer_unordered(REQUESTS_AT_ONCE).boxed()))
    }

    async fn index(&self) -> Result<&Index, Error> {
        let reference = self.reference;
        let decode = move |bytes: &[u8]| Index::decode(&reference, bytes);
        self.index.get_or_try_init(|| self.fetch(reference.index_range(), decode)).await
    }

    /// Decodes a range from the cache or, failing that, from the store. Only bytes that decode are
    /// cached.
    async fn fetch<T: Send + 'static>(
        &self,
        range: Range<u64>,
        decode: impl Fn(&[u8]) -> Result<T, FormatError> + Clone + Send + 'static,
    ) -> Result<T, Error> {
        let id = self.reference.id;
        let (cache, wanted, verify) = (self.cache.clone(), range.clone(), decode.clone());
        if let Some(cached) = off_thread(move || verify(&cache.read(id, wanted)?).ok()).await? {
            metrics::counter!(CACHE_HIT_BYTES).increment(range.end - range.start);
            return Ok(cached);
        }
        metrics::counter!(CACHE_MISS_BYTES).increment(range.end - range.start);
        let (cache, start) = (self.cache.clone(), range.start);
        let decode = move |bytes: &Bytes| decode(bytes).inspect(|_| cache.write(id, start, bytes));
        self.store.read(Name::Layer(id), Part::Range(range), decode).await
    }
}
