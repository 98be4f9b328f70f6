//! The gateway's gRPC calls to workers, over one connection to each worker.

use std::error::Error;

use forkyard_catalog::Addresses;
use forkyard_model::{SandboxId, SnapshotId, WorkerName};
use forkyard_rpc::control::Located;
use forkyard_rpc::worker::worker_client::WorkerClient;
use forkyard_rpc::worker::{
    AwaitCapture, AwaitRun, CaptureOutcome, CapturedBytes, Lines, MeasuredMemory, NetworkOutcome,
    RunOutcome,
};
use forkyard_rpc::{Leader, MAX_MESSAGE_BYTES, chain, is_refusal};
use tonic::transport::Channel;

#[derive(Clone)]
pub struct Workers(pub Leader);

pub struct NoAnswer {
    pub cause: String,
    /// The worker's host refused the connection, so the worker serves no other gateway either.
    pub refused: bool,
}

impl<E: Error + 'static> From<E> for NoAnswer {
    fn from(error: E) -> Self {
        Self { cause: chain(&error), refused: is_refusal(&error) }
    }
}

impl Workers {
    pub async fn await_run(&self, located: &Located) -> Result<RunOutcome, NoAnswer> {
        let mut worker = self.client(&located.sandbox.worker, &located.addresses)?;
        Ok(worker.await_run(run_of(located)).await?.into_inner())
    }

    pub async fn await_network(&self, located: &Located) -> Result<NetworkOutcome, NoAnswer> {
        let mut worker = self.client(&located.sandbox.worker, &located.addresses)?;
        Ok(worker.await_network(run_of(located)).await?.into_inner())
    }

    pub async fn run_memory(&self, located: &Located) -> Result<MeasuredMemory, NoAnswer> {
        let mut worker = self.client(&located.sandbox.worker, &located.addresses)?;
        Ok(worker.run_memory(run_of(located)).await?.into_inner())
    }

    pub async fn await_capture(
        &self,
        located: &Located,
        snapshot: SnapshotId,
    ) -> Result<CaptureOutcome, NoAnswer> {
        let request = AwaitCapture { snapshot, revision: located.revision };
        let mut worker = self.client(&located.sandbox.worker, &located.addresses)?;
        Ok(worker.await_capture(request).await?.into_inner())
    }

    pub async fn captured_bytes(
        &self,
        worker: &WorkerName,
        at: &Addresses,
        snapshots: Vec<SnapshotId>,
    ) -> Result<CapturedBytes, NoAnswer> {
        Ok(self.client(worker, at)?.captured_bytes(snapshots).await?.into_inner())
    }

    pub async fn unstored(
        &self,
        worker: &WorkerName,
        at: &Addresses,
        sandbox: SandboxId,
    ) -> Result<Lines, NoAnswer> {
        let mut worker = self.client(worker, at)?.max_decoding_message_size(MAX_MESSAGE_BYTES);
        Ok(worker.unstored(sandbox).await?.into_inner())
    }

    fn client(&self, name: &WorkerName, at: &Addresses) -> Result<WorkerClient<Channel>, NoAnswer> {
        Ok(WorkerClient::new(self.0.workers().channel(name, &at.rpc)?))
    }
}

fn run_of(Located { sandbox, revision, .. }: &Located) -> AwaitRun {
    AwaitRun { sandbox: sandbox.id.clone(), epoch: sandbox.epoch, revision: *revision }
}
