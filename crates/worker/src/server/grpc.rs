//! Tells gateways what is not in the log, such as that a run is ready or how much memory it takes,
//! and lends captures to other workers.

use std::sync::Arc;

use forkyard_model::{Revision, SandboxId, SnapshotId};
use forkyard_rpc::control::POLL_WAIT;
use forkyard_rpc::lender::lender_server::{Lender, LenderServer};
use forkyard_rpc::lender::{Frames, Lent, Uploading, Wanted};
use forkyard_rpc::worker::worker_server::{Worker, WorkerServer};
use forkyard_rpc::worker::{
    AwaitCapture, AwaitRun, CaptureOutcome, CapturedBytes, Lines, MeasuredMemory, NetworkOutcome,
    RunOutcome, SnapshotIds,
};
use forkyard_tls::Listener;
use tonic::service::Routes;
use tonic::{Request, Response, Status};

use crate::error::Error;
use crate::measurement::Measurements;
use crate::pager::Pager;
use crate::reconcile::{RunTable, Runs};

pub async fn serve(
    listener: Listener,
    runs: Runs,
    pager: Pager,
    memory: Measurements,
) -> Result<(), Error> {
    let service = Arc::new(Service { runs, pager, memory });
    let routes = Routes::new(WorkerServer::from_arc(service.clone()))
        .add_service(LenderServer::from_arc(service));
    match forkyard_rpc::serve(listener, routes).await {}
}

struct Service {
    runs: Runs,
    pager: Pager,
    memory: Measurements,
}

impl Service {
    /// Looks at the table once it has caught up with `revision`.
    async fn at<T>(
        &self,
        revision: Revision,
        look: impl FnOnce(&RunTable) -> T,
    ) -> Result<T, Status> {
        let mut runs = self.runs.clone();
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

    async fn await_network(
        &self,
        request: Request<AwaitRun>,
    ) -> Result<Response<NetworkOutcome>, Status> {
        // Each run is given its order before the table's revision rises.
        let AwaitRun { sandbox, epoch, revision } = request.into_inner();
        let run = self.at(revision, |table| table.get(&sandbox, epoch)).await?;
        Ok(Response::new(run.map_or(Ok(()), |run| run.network.outcome())))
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

    async fn unstored(&self, sandbox: Request<SandboxId>) -> Result<Response<Lines>, Status> {
        let stories = self.runs.borrow().stories.clone();
        Ok(stories.map(|it| it.unstored(sandbox.get_ref())).unwrap_or_default().into())
    }

    async fn run_memory(&self, run: Request<AwaitRun>) -> Result<Response<MeasuredMemory>, Status> {
        let AwaitRun { sandbox, epoch, .. } = run.into_inner();
        let latest = self.memory.latest();
        Ok(latest.and_then(|it| it.runs.get(&(sandbox, epoch)).cloned()).into())
    }

    async fn captured_bytes(
        &self,
        request: Request<SnapshotIds>,
    ) -> Result<Response<CapturedBytes>, Status> {
        let table = self.runs.borrow();
        let bytes = |id| {
            let changed = table.captures.get(&id)?.changed.get()?.since_last;
            Some((id, changed.memory_bytes + changed.disk_bytes))
        };
        Ok(Response::new(request.into_inner().into_iter().filter_map(bytes).collect()))
    }
}

#[tonic::async_trait]
impl Lender for Service {
    async fn draft(&self, request: Request<AwaitCapture>) -> Result<Response<Lent>, Status> {
        let AwaitCapture { snapshot, revision } = request.into_inner();
        // The handle is kept until the call ends. Otherwise the pager could release the snapshot,
        // and then load it again for this call and keep it for ever.
        let ordered = self.at(revision, |table| table.captures.get(&snapshot).cloned()).await?;
        let Some(ordered) = ordered else {
            return Ok(Response::new(Err("the order to capture it is closed".into())));
        };
        Ok(Response::new(match ordered.available().await {
            Ok(()) => Ok(self.pager.clone().draft(snapshot).await?.into_inner()),
            Err(error) => Err(error.to_string()),
        }))
    }

    async fn frames(&self, wanted: Request<Wanted>) -> Result<Response<Frames>, Status> {
        Ok(self.pager.clone().frames(wanted.into_inner()).await?.into_inner().into())
    }

    async fn await_upload(&self, id: Request<SnapshotId>) -> Result<Response<Uploading>, Status> {
        let ended = self.runs.borrow().uploads.get(id.get_ref()).cloned();
        let Some(ended) = ended else { return Ok(false.into()) };
        Ok(tokio::time::timeout(POLL_WAIT, ended.cancelled()).await.is_err().into())
    }
}
