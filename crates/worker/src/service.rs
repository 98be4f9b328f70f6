//! Tells gateways when a run is ready or a capture is made. Neither is in the log.

use forkyard_model::Revision;
use forkyard_rpc::worker::worker_server::{Worker, WorkerServer};
use forkyard_rpc::worker::{
    AwaitCapture, AwaitRun, CaptureOutcome, CapturedBytes, RunOutcome, SnapshotIds,
};
use tokio::net::TcpListener;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status};

use crate::error::{Doing, Error};
use crate::reconcile::{Runs, Table};

pub async fn serve(listener: TcpListener, runs: Runs) -> Result<(), Error> {
    let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
    let server = forkyard_rpc::server().add_service(WorkerServer::new(Service(runs)));
    server
        .serve_with_incoming(incoming)
        .await
        .map_err(std::io::Error::other)
        .doing("serve gateways")
}

struct Service(Runs);

impl Service {
    /// Looks at the table once it has caught up with `revision`.
    async fn at<T>(&self, revision: Revision, look: impl FnOnce(&Table) -> T) -> Result<T, Status> {
        let mut runs = self.0.clone();
        let table = runs.wait_for(|table| table.revision >= revision).await;
        table.map(|table| look(&table)).map_err(|_| Status::unavailable("the worker is stopping"))
    }
}

#[tonic::async_trait]
impl Worker for Service {
    async fn await_run(&self, request: Request<AwaitRun>) -> Result<Response<RunOutcome>, Status> {
        let AwaitRun { sandbox, epoch, revision } = request.into_inner();
        Ok(Response::new(match self.at(revision, |table| table.get(&sandbox, epoch)).await? {
            Some(run) => run.outcome().await,
            None => RunOutcome::Gone,
        }))
    }

    async fn await_capture(
        &self,
        request: Request<AwaitCapture>,
    ) -> Result<Response<CaptureOutcome>, Status> {
        let AwaitCapture { snapshot, revision } = request.into_inner();
        let ordered = self.at(revision, |table| table.captures.get(&snapshot).cloned()).await?;
        Ok(Response::new(match ordered {
            Some(snapshot) => Some(snapshot.available().await.map_err(|error| error.to_string())),
            None => None,
        }))
    }

    async fn captured_bytes(
        &self,
        request: Request<SnapshotIds>,
    ) -> Result<Response<CapturedBytes>, Status> {
        let table = self.0.borrow();
        let bytes = |id| {
            let changed = table.captures.get(&id)?.changed.get()?.since_last;
            Some((id, changed.memory_bytes + changed.disk_bytes))
        };
        Ok(Response::new(request.into_inner().into_iter().filter_map(bytes).collect()))
    }
}
