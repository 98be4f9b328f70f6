//! Brings a layer's chunks from the store or, until it is there, from its lender.

use std::collections::BTreeMap;
use std::pin::pin;

use backon::Retryable;
use forkyard_snapshot_format::{Chunk, Mask, Pages};
use forkyard_sys::IoContext;
use futures::{Stream, TryStreamExt};
use tokio::time::Instant;

use super::Layer;
use super::chunks::Known;
use crate::error::Error;
use crate::outage;

impl Layer {
    /// Returns once each page in `chunks` has been on this host. Runs that want the same chunk at
    /// the same time share one fetch.
    pub async fn fetch(&self, chunks: &BTreeMap<Chunk, Mask>) -> Result<(), Error> {
        let mut chunks = chunks.clone();
        loop {
            let mut fetched = pin!(self.fetched.notified());
            fetched.as_mut().enable();
            let (guard, others_are_fetching) = self.start_fetch(&mut chunks);
            if !guard.chunks.is_empty() {
                self.stream(&guard.chunks, |pages| self.accept(pages)).await?;
                // Under pressure they may be gone again, and only a guest's fault is worth another try.
                guard.chunks.iter().for_each(|chunk| _ = chunks.remove(chunk));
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
        let chunks = &mut self.state.lock().chunks;
        let chunk = pages.chunk();
        let wanted = Mask::ALL.without(chunks.spilled.mask(chunk));
        chunks.write(&self.file, pages, wanted).context("hold a fetched page")?;
        // A merge may have written pages of zeros, which the store leaves out.
        let known = chunks.get(chunk);
        chunks.set(
            chunk,
            known.map(|it| Known { data: it.data & (pages.mask() | it.resident), ..it }),
        );
        Ok(())
    }

    /// Takes out of `chunks` those that this host has, and marks those that nobody is fetching as
    /// this caller's. Also returns whether others are fetching some of the rest.
    fn start_fetch(&self, chunks: &mut BTreeMap<Chunk, Mask>) -> (FetchGuard<'_>, bool) {
        let state = &mut *self.state.lock();
        chunks.retain(|chunk, wanted| {
            !state.chunks.has(*chunk, *wanted) && !state.pending.overlaps(&chunk.pages())
        });
        let absent = chunks.keys().copied();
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
