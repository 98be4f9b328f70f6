//! Tells gateways when a run is ready. Readiness is not in the log.

use forkyard_rpc::worker::worker_server::{Worker, WorkerServer};
use forkyard_rpc::worker::{AwaitRun, RunOutcome};
use tokio::net::TcpListener;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status};

use crate::error::{Doing, Error};
use crate::reconcile::Runs;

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

#[tonic::async_trait]
impl Worker for Service {
    async fn await_run(&self, request: Request<AwaitRun>) -> Result<Response<RunOutcome>, Status> {
        let AwaitRun { sandbox, epoch, revision } = request.into_inner();
        let mut runs = self.0.clone();
        let run =
            runs.wait_for(|table| table.revision >= revision).await.map(|t| t.get(&sandbox, epoch));
        Ok(Response::new(match run {
            Ok(Some(run)) => run.outcome().await,
            Ok(None) => RunOutcome::Gone,
            Err(_) => return Err(Status::unavailable("the worker is stopping")),
        }))
    }
}
