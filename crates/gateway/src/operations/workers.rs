//! Questions to workers, over one connection to each.

use std::error::Error;
use std::num::NonZeroUsize;

use forkyard_catalog::Addresses;
use forkyard_model::SnapshotId;
use forkyard_rpc::control::Located;
use forkyard_rpc::worker::worker_client::WorkerClient;
use forkyard_rpc::worker::{AwaitCapture, AwaitRun, CaptureOutcome, CapturedBytes, RunOutcome};
use forkyard_rpc::{chain, is_refusal, tcp_channel};
use lru::LruCache;
use parking_lot::Mutex;
use tonic::transport::Channel;

const MAX_CHANNELS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

/// By the worker's address.
pub struct Workers(Mutex<LruCache<String, Channel>>);

pub struct NoAnswer {
    pub cause: String,
    /// Its host says that nothing listens there, so it serves no other gateway either.
    pub refused: bool,
}

impl<E: Error + 'static> From<E> for NoAnswer {
    fn from(error: E) -> Self {
        Self { cause: chain(&error), refused: is_refusal(&error) }
    }
}

impl Default for Workers {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(MAX_CHANNELS)))
    }
}

impl Workers {
    pub async fn await_run(&self, located: &Located) -> Result<RunOutcome, NoAnswer> {
        let (sandbox, epoch) = (located.sandbox.id.clone(), located.sandbox.epoch);
        let request = AwaitRun { sandbox, epoch, revision: located.revision };
        Ok(self.client(&located.addresses)?.await_run(request).await?.into_inner())
    }

    pub async fn await_capture(
        &self,
        located: &Located,
        snapshot: SnapshotId,
    ) -> Result<CaptureOutcome, NoAnswer> {
        let request = AwaitCapture { snapshot, revision: located.revision };
        Ok(self.client(&located.addresses)?.await_capture(request).await?.into_inner())
    }

    pub async fn captured_bytes(
        &self,
        worker: &Addresses,
        snapshots: Vec<SnapshotId>,
    ) -> Result<CapturedBytes, NoAnswer> {
        Ok(self.client(worker)?.captured_bytes(snapshots).await?.into_inner())
    }

    fn client(&self, Addresses { rpc, .. }: &Addresses) -> Result<WorkerClient<Channel>, NoAnswer> {
        let mut channels = self.0.lock();
        Ok(WorkerClient::new(channels.try_get_or_insert_ref(rpc, || tcp_channel(rpc))?.clone()))
    }
}
