//! What a worker does for its pager's borrowers, with a switch that stalls it.

use std::collections::BTreeSet;
use std::sync::Arc;

use forkyard_model::{Revision, SnapshotId};
use forkyard_rpc::lender::lender_server::{self, LenderServer};
use forkyard_rpc::lender::{AwaitCapture, Draft, Frames, Lent, Uploading, Wanted};
use forkyard_tls::{Credentials, Expected, Listener, Role};
use tokio::net::TcpListener;
use tokio::sync::{RwLock, watch};
use tonic::service::Routes;
use tonic::{Request, Response, Status};

use super::block_on;
use crate::snapshots::LocalSnapshots;

pub struct Lender {
    snapshots: Arc<LocalSnapshots>,
    pub address: forkyard_catalog::Lender,
    /// No page is served while this is locked for writing.
    pub stall: RwLock<()>,
    uploads_ended: watch::Sender<BTreeSet<SnapshotId>>,
}

impl Lender {
    pub async fn start(snapshots: Arc<LocalSnapshots>, credentials: &Credentials) -> Arc<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = forkyard_catalog::Lender {
            worker: credentials.identity().name,
            address: listener.local_addr().unwrap().to_string(),
            revision: Revision::default(),
        };
        let lender = Arc::new(Self {
            snapshots,
            address,
            stall: RwLock::default(),
            uploads_ended: watch::Sender::default(),
        });
        let routes = Routes::new(LenderServer::from_arc(lender.clone()));
        let listener = Listener::for_nodes(listener, credentials, Expected::AnyOf(&[Role::Worker]));
        tokio::spawn(forkyard_rpc::serve(listener, routes));
        lender
    }

    pub fn upload(&self, id: SnapshotId) {
        block_on(self.snapshots.publish_with_retries(id)).unwrap();
        self.end_upload(id);
    }

    pub fn end_upload(&self, id: SnapshotId) {
        self.uploads_ended.send_modify(|ended| _ = ended.insert(id));
    }
}

#[tonic::async_trait]
impl lender_server::Lender for Lender {
    async fn draft(&self, request: Request<AwaitCapture>) -> Result<Response<Lent>, Status> {
        Ok(Ok(Draft(self.snapshots.draft(request.get_ref().snapshot).await?)).into())
    }

    async fn frames(&self, wanted: Request<Wanted>) -> Result<Response<Frames>, Status> {
        drop(self.stall.read().await);
        Ok(self.snapshots.frames(wanted.into_inner()).await?.into())
    }

    async fn await_upload(&self, id: Request<SnapshotId>) -> Result<Response<Uploading>, Status> {
        _ = self.uploads_ended.subscribe().wait_for(|ended| ended.contains(id.get_ref())).await;
        Ok(false.into())
    }
}
