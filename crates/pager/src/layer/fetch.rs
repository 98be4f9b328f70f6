//! Brings a layer's chunks from the store or, until it is there, from its lender.

use std::pin::pin;

use backon::Retryable;
use forkyard_snapshot_format::{Chunk, Pages};
use forkyard_sys::IoContext;
use futures::{Stream, TryStreamExt};
use tokio::time::Instant;

use super::Layer;
use crate::error::Error;
use crate::outage;

impl Layer {
    /// Returns once each of `chunks` has been present in the file. Runs that want the same chunk at
    /// the same time share one fetch.
    pub async fn fetch(&self, chunks: &[Chunk]) -> Result<(), Error> {
        loop {
            let mut fetched = pin!(self.fetched.notified());
            fetched.as_mut().enable();
            let (guard, others_are_fetching) = self.start_fetch(chunks);
            if !guard.chunks.is_empty() {
                self.stream(&guard.chunks, |pages| self.accept(pages)).await?;
            } else if others_are_fetching {
                fetched.await;
            } else {
                return Ok(());
            }
        }
    }

    /// Hands each of `chunks` to `accept` at least once, without keeping it.
    pub async fn stream(
        &self,
        chunks: &[Chunk],
        accept: impl Fn(&Pages) -> Result<(), Error>,
    ) -> Result<(), Error> {
        if let Some(remote) = &self.remote {
            tokio::select! {
                biased;
                stored = remote.wait_until_stored() => stored?,
                poured = self.accept_batches(remote.read(self.alias, chunks), &accept) => return poured,
            }
        }
        let stored = self.stored.get().ok_or(Error::Misuse("a page in use is held nowhere"))?;
        let attempt =
            || async { self.accept_batches(stored.read(chunks).await?.err_into(), &accept).await };
        let began = Instant::now();
        attempt
            .retry(outage::backoff())
            .when(|error| error.is_transient() && began.elapsed() < outage::LONGEST)
            .notify(|error, _| tracing::warn!(error = forkyard_rpc::chain(error), "a guest waits"))
            .await
    }

    async fn accept_batches(
        &self,
        batches: impl Stream<Item = Result<Vec<Pages>, Error>>,
        accept: &impl Fn(&Pages) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut batches = pin!(batches);
        while let Some(batch) = batches.try_next().await? {
            batch.iter().try_for_each(accept)?;
            self.fetched.notify_waiters();
        }
        Ok(())
    }

    fn accept(&self, pages: &Pages) -> Result<(), Error> {
        let mut state = self.state.lock();
        if state.present.contains_key(&pages.chunk()) {
            return Ok(());
        }
        Ok(self.write_chunk(&mut state, pages).context("hold a fetched page")?)
    }

    /// Marks the absent chunks that nobody is fetching as this caller's. Also returns whether
    /// others are fetching some of the rest.
    fn start_fetch(&self, chunks: &[Chunk]) -> (FetchGuard<'_>, bool) {
        let state = &mut *self.state.lock();
        let absent = (chunks.iter().copied()).filter(|chunk| {
            !state.present.contains_key(chunk) && !state.pending.overlaps(&chunk.pages())
        });
        let (mine, theirs): (Vec<_>, Vec<_>) = absent.partition(|c| state.fetching.insert(*c));
        (FetchGuard { layer: self, chunks: mine }, !theirs.is_empty())
    }
}

/// The chunks that one caller has in flight. They are given up on drop, so that after a failure
/// each waiter tries again for its own chunks alone.
struct FetchGuard<'a> {
    layer: &'a Layer,
    chunks: Vec<Chunk>,
}

impl Drop for FetchGuard<'_> {
    fn drop(&mut self) {
        if self.chunks.is_empty() {
            return;
        }
        let mut state = self.layer.state.lock();
        for chunk in &self.chunks {
            state.fetching.remove(chunk);
        }
        self.layer.fetched.notify_waiters();
    }
}
