//! Sends a layer away: to the store, once, and meanwhile to the workers that borrow it.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use forkyard_model::LayerId;
use forkyard_snapshot_format::{Chunk, Frame, LayerRef, Mask, Pages};
use forkyard_store::{Cache, Store, StoredLayer};
use forkyard_sys::IoContext;
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::task::spawn_blocking;

use super::{Layer, State};
use crate::error::Error;

const CHUNKS_A_BATCH: usize = 32;
const BATCHES_AT_ONCE: usize = 4;

impl State {
    /// The chunks in `first` go at the front, so that they can be prefetched in a few large reads.
    fn to_upload(&self, first: &HashSet<Chunk>) -> Vec<Chunk> {
        self.fixed_layout.clone().unwrap_or_else(|| {
            let pending = self.pending.iter().cloned().flat_map(Chunk::covering);
            let mut chunks: Vec<_> = self
                .chunks
                .iter()
                .map(|(chunk, _)| chunk)
                .chain(pending.map(|(chunk, _)| chunk))
                .collect();
            chunks.sort_by_cached_key(|chunk| (!first.contains(chunk), *chunk));
            chunks.dedup();
            chunks
        })
    }
}

impl Layer {
    /// Fixes the layout of the layer's object, and returns the reference by which a draft manifest
    /// names the layer.
    ///
    /// From here until the layer is stored, nothing is trimmed from it and its order is fixed. So
    /// its object has every chunk that a borrower may use, and each attempt at the upload has the
    /// same layout.
    pub fn fix_layout(&self, first: &HashSet<Chunk>) -> LayerRef {
        let mut state = self.state.lock();
        self.stored().unwrap_or_else(|| {
            if self.remote.is_none() && state.fixed_layout.is_none() {
                state.fixed_layout = Some(state.to_upload(first));
            }
            LayerRef::placeholder(self.alias)
        })
    }

    /// The pages that the layer's object has, or would have if it were uploaded now. Nothing is
    /// known of a borrowed layer until its lender has stored it.
    pub async fn object_pages(&self) -> Result<BTreeMap<Chunk, Mask>, Error> {
        match self.stored.get() {
            Some(stored) => Ok(stored.index().await?.pages().collect()),
            None if self.remote.is_some() => Ok(BTreeMap::new()),
            None => {
                let state = self.state.lock();
                let mut pages: BTreeMap<_, _> =
                    state.chunks.iter().map(|(chunk, known)| (chunk, known.data)).collect();
                for (chunk, mask) in state.pending.iter().cloned().flat_map(Chunk::covering) {
                    *pages.entry(chunk).or_default() |= mask;
                }
                Ok(pages)
            }
        }
    }

    /// Uploads the layer as `id`, unless it is stored already. If the layer is borrowed, its lender
    /// must have stored it.
    pub async fn upload(
        self: &Arc<Self>,
        id: LayerId,
        first: &HashSet<Chunk>,
        store: &Store,
        cache: &Arc<Cache>,
    ) -> Result<LayerRef, Error> {
        let upload = || {
            let chunks = self.state.lock().to_upload(first);
            let batches: Vec<_> = chunks.chunks(CHUNKS_A_BATCH).map(<[_]>::to_vec).collect();
            let layer = self.clone();
            let frames = stream::iter(batches).map(move |batch| layer.clone().encode(batch));
            let frames = frames
                .buffered(BATCHES_AT_ONCE)
                .map(|frames| frames.map_err(|error| forkyard_store::Error::Source(error.into())));
            StoredLayer::upload(id, chunks.len(), frames.boxed(), store.clone(), cache.clone())
        };
        let reference = self.stored.get_or_try_init(upload).await?.reference();
        self.state.lock().fixed_layout = None;
        Ok(reference)
    }

    /// Compresses `chunks`. One that has been trimmed meanwhile is left out, since no snapshot can
    /// come to use it.
    async fn encode(self: Arc<Self>, chunks: Vec<Chunk>) -> Result<Vec<Frame>, Error> {
        spawn_blocking(move || compress(self.read_present(chunks)?.0)).await?
    }

    /// Compresses every one of `chunks` for a borrower, and fetches those that this host lacks.
    pub async fn lend(self: Arc<Self>, chunks: Vec<Chunk>) -> Result<Vec<Frame>, Error> {
        let layer = self.clone();
        let (present, absent) = spawn_blocking(move || layer.read_present(chunks)).await??;
        let pages = Mutex::new(present);
        if !absent.is_empty() {
            let keep = |fetched: &Pages| {
                pages.lock().push(fetched.clone());
                Ok(())
            };
            self.stream(&absent, keep).await?;
        }
        spawn_blocking(move || compress(pages.into_inner())).await?
    }

    /// Returns the contents of the chunks that this host has, and a list of the others.
    fn read_present(&self, chunks: Vec<Chunk>) -> Result<(Vec<Pages>, Vec<Chunk>), Error> {
        let mut pages = Vec::new();
        let mut absent = Vec::new();
        for chunk in chunks {
            match self.with_chunk(chunk, Mask::ALL, |mut locked| locked.read(Mask::ALL))? {
                Some(read) => pages.push(read),
                None => absent.push(chunk),
            }
        }
        Ok((pages, absent))
    }
}

fn compress(pages: Vec<Pages>) -> Result<Vec<Frame>, Error> {
    Ok(Frame::encode_all(pages).context("compress a layer")?)
}
