//! Puts a layer in the store, once.

use std::collections::HashSet;
use std::sync::Arc;

use forkyard_image::{Chunk, Frame, LayerRef};
use forkyard_model::LayerId;
use forkyard_store::{Cache, Store, StoredLayer};
use futures::{StreamExt, stream};

use super::Layer;
use crate::error::{Doing, Error};

const CHUNKS_A_BATCH: usize = 32;
const BATCHES_AT_ONCE: usize = 4;

impl Layer {
    /// Uploads the layer as `id`, unless it is stored already. The chunks in `first` go at the
    /// front, so that they can be prefetched in a few large reads.
    pub async fn upload(
        self: &Arc<Self>,
        id: LayerId,
        first: &HashSet<Chunk>,
        store: &Store,
        cache: &Arc<Cache>,
    ) -> Result<LayerRef, Error> {
        let upload = || {
            let mut chunks: Vec<_> = {
                let state = self.state.lock();
                state.held.keys().chain(state.pending.keys()).copied().collect()
            };
            chunks.sort_by_key(|chunk| (!first.contains(chunk), *chunk));
            let batches: Vec<_> = chunks.chunks(CHUNKS_A_BATCH).map(<[_]>::to_vec).collect();
            let layer = self.clone();
            let frames = stream::iter(batches).map(move |batch| layer.clone().encode(batch));
            let frames = frames
                .buffered(BATCHES_AT_ONCE)
                .map(|frames| frames.map_err(|error| forkyard_store::Error::Source(error.into())));
            StoredLayer::upload(id, frames.boxed(), store.clone(), cache.clone())
        };
        Ok(self.stored.get_or_try_init(upload).await?.reference())
    }

    /// A chunk that has been trimmed meanwhile is left out: no snapshot can come to use it.
    async fn encode(self: Arc<Self>, chunks: Vec<Chunk>) -> Result<Vec<Frame>, Error> {
        let encode = move || {
            let read = |chunk| self.with_chunk(chunk, |held| held.read(held.mask)).transpose();
            let pages: Vec<_> = chunks.into_iter().filter_map(read).collect::<Result<_, _>>()?;
            Frame::encode_all(pages).doing("compress a layer")
        };
        tokio::task::spawn_blocking(encode).await?
    }
}
