//! A borrowed snapshot: one that another worker, its lender, serves from its capture until it is in
//! the store.
//!
//! The lender keeps the snapshot for as long as it tries to upload it, and has no record of who
//! borrows. Whenever the lender cannot help, the store decides: a manifest there means that the
//! upload ended well, whatever became of the lender.

use std::time::Duration;

use backon::Retryable;
use forkyard_catalog::Lender;
use forkyard_model::{LayerId, SnapshotId};
use forkyard_rpc::lender::lender_client::LenderClient;
use forkyard_rpc::lender::{AwaitCapture, Draft, MAX_WANTED_CHUNKS, Wanted};
use forkyard_rpc::{MAX_MESSAGE_BYTES, WorkerChannels, chain};
use forkyard_snapshot_format::{Chunk, Manifest, PAGE_BYTES, Pages};
use forkyard_store::Store;
use forkyard_sys::IoContext;
use futures::{Stream, StreamExt, stream};
use tokio::sync::SetOnce;
use tokio::time::{Instant, sleep};
use tonic::Status;
use tonic::transport::Channel;

use crate::error::Error;
use crate::{outage, stats};

/// How long a lender may stay silent or stopped. Its borrowers end with it, so this is far more than
/// a lease or a restart.
const LENDER_TIMEOUT: Duration = Duration::from_secs(60);
const ASK_AGAIN_AFTER: Duration = Duration::from_millis(250);
const REQUESTS_AT_ONCE: usize = 8;

pub struct RemoteSnapshot {
    snapshot: SnapshotId,
    lender: Lender,
    client: LenderClient<Channel>,
    store: Store,
    /// Set once the snapshot's layers read from the store, or never will.
    outcome: SetOnce<Result<(), String>>,
}

/// The outcome of a call to the lender.
pub enum LenderReply<T> {
    Answer(T),
    /// The lender could not answer, but the snapshot is in the store.
    Stored(Box<Manifest>),
}

impl RemoteSnapshot {
    pub fn new(
        snapshot: SnapshotId,
        lender: Lender,
        lenders: &WorkerChannels,
        store: Store,
    ) -> Result<Self, Error> {
        let channel = lenders.channel(&lender.worker, &lender.address);
        let channel = channel.map_err(|e| Error::Lost(e.to_string()))?;
        let client = LenderClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
        Ok(Self { snapshot, lender, client, store, outcome: SetOnce::new() })
    }

    pub fn snapshot(&self) -> SnapshotId {
        self.snapshot
    }

    /// Waits for the lender's capture, and returns its manifest.
    pub async fn draft(&self) -> Result<Manifest, Error> {
        let request = AwaitCapture { snapshot: self.snapshot, revision: self.lender.revision };
        let draft = |mut client: LenderClient<_>| {
            let request = request.clone();
            async move { Ok(client.draft(request).await?.into_inner()) }
        };
        match self.ask(draft).await? {
            LenderReply::Answer(Draft(draft)) => Manifest::decode(&draft).map_err(|e| self.lost(e)),
            LenderReply::Stored(manifest) => Ok(*manifest),
        }
    }

    /// Waits a while for the upload. [`LenderReply::Answer`] means that it is still going on.
    pub async fn await_upload(&self) -> Result<LenderReply<()>, Error> {
        self.ask(|mut client| async move {
            let goes_on = client.await_upload(self.snapshot).await?.into_inner();
            Ok(goes_on.then_some(()).ok_or_else(|| "it is not uploading it any more".to_owned()))
        })
        .await
    }

    /// Repeats `question` until the lender answers, or the store decides. It gives an answer, or
    /// the lender's reason why there will be none.
    async fn ask<T, F>(
        &self,
        question: impl Fn(LenderClient<Channel>) -> F,
    ) -> Result<LenderReply<T>, Error>
    where
        F: Future<Output = Result<Result<T, String>, Status>>,
    {
        let mut failed_at = None;
        loop {
            let answer = question(self.client.clone()).await;
            let failing_for = failed_at.get_or_insert_with(Instant::now).elapsed();
            let refusal = match answer {
                Ok(Ok(answer)) => return Ok(LenderReply::Answer(answer)),
                Ok(Err(reason)) => Some(reason),
                Err(status) => (failing_for > LENDER_TIMEOUT).then(|| {
                    format!("it has not answered for {LENDER_TIMEOUT:?}: {}", chain(&status))
                }),
            };
            match (self.store.manifest(self.snapshot).await, refusal) {
                (Ok(manifest), _) => return Ok(LenderReply::Stored(manifest.into())),
                (Err(error), _) if error.is_transient() && failing_for < outage::LONGEST => {}
                (Err(forkyard_store::Error::Missing { .. }), None) => {}
                (Err(forkyard_store::Error::Missing { .. }), Some(why)) => {
                    return Err(self.lost(why));
                }
                (Err(error), _) => return Err(error.into()),
            }
            sleep(ASK_AGAIN_AFTER).await;
        }
    }

    fn lost(&self, cause: impl std::fmt::Display) -> Error {
        Error::Lost(format!(
            "its source, worker {}, lost snapshot {} before it was durable: {cause}",
            self.lender.worker, self.snapshot
        ))
    }

    pub fn finish(&self, outcome: Result<(), &Error>) {
        _ = self.outcome.set(outcome.map_err(|error| chain(error)));
    }

    pub async fn wait_until_stored(&self) -> Result<(), Error> {
        self.outcome.wait().await.clone().map_err(Error::Lost)
    }

    /// Reads every one of `chunks`, in batches. It waits for ever for a lender that has gone, so
    /// race it with [`Self::wait_until_stored`].
    pub fn read(
        &self,
        alias: LayerId,
        chunks: &[Chunk],
    ) -> impl Stream<Item = Result<Vec<Pages>, Error>> + use<'_> {
        let wanted = |chunks: &[Chunk]| Wanted { alias, chunks: chunks.to_vec() };
        let requests: Vec<_> = chunks.chunks(MAX_WANTED_CHUNKS).map(wanted).collect();
        let batches = stream::iter(requests).map(|wanted| self.batch(wanted));
        batches.buffer_unordered(REQUESTS_AT_ONCE).boxed()
    }

    async fn batch(&self, wanted: Wanted) -> Result<Vec<Pages>, Error> {
        let ask = || async { self.client.clone().frames(wanted.clone()).await };
        let frames = ask.retry(outage::backoff()).await.map_err(|e| self.lost(chain(&e)))?;
        let mut batch: Vec<_> = wanted.chunks.into_iter().map(Pages::zeros).collect();
        for frame in frames.into_inner() {
            let pages =
                frame.decode().map_err(std::io::Error::other).context("read a lent page")?;
            let bytes = pages.mask().count() * PAGE_BYTES;
            metrics::counter!(stats::BORROWED_BYTES).increment(bytes as u64);
            let place = batch.iter_mut().find(|place| place.chunk() == pages.chunk());
            *place.ok_or_else(|| self.lost("it sent a chunk that was not asked for"))? = pages;
        }
        Ok(batch)
    }
}
