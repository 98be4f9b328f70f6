//! The pager's gRPC server. [`calls`] has what each call does.
//!
//! One worker process drives the pager at a time. When the next takes over, calls that the last one
//! sent just before it died may still be queued, so each call that changes anything checks who sent
//! it.

mod calls;
mod restart_state;
mod vmms;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use forkyard_model::Incarnation;
use forkyard_rpc::MAX_MESSAGE_BYTES;
use forkyard_rpc::pager::Config;
use forkyard_rpc::pager::pager_server::PagerServer;
use forkyard_sys::IoContext;
use parking_lot::Mutex;
use restart_state::RestartState;
use rustix::process::{Pid, getppid, test_kill_process};
use tokio::net::UnixListener;
use tokio::sync::RwLock;
use tokio_stream::wrappers::UnixListenerStream;
use vmms::Vmms;

use crate::budget::Budget;
use crate::error::Error;
use crate::fuse::FuseMount;
use crate::snapshots::LocalSnapshots;

/// How often the pager checks whether it has been left with no worker and nothing to keep.
const UNUSED_CHECK_EVERY: Duration = Duration::from_secs(5);

pub struct Service {
    incarnation: Incarnation,
    store: String,
    worker: Arc<RwLock<Option<Pid>>>,
    restart_state: Arc<Mutex<RestartState>>,
    snapshots: Arc<LocalSnapshots>,
    budget: Arc<Budget>,
    mount: FuseMount,
    dir: PathBuf,
    vmms: Vmms,
    next_vm: AtomicU64,
    render_metrics: Box<dyn Fn() -> String + Send + Sync>,
}

impl Service {
    pub fn new(
        Config { incarnation, store, dir, .. }: &Config,
        snapshots: Arc<LocalSnapshots>,
        budget: Arc<Budget>,
        render_metrics: Box<dyn Fn() -> String + Send + Sync>,
    ) -> Result<Self, Error> {
        let mount = FuseMount::at(&dir.join("files"))?;
        let dir = dir.to_owned();
        let worker = RwLock::new(getppid()).into();
        budget.count_worker(getppid());
        Ok(Self {
            incarnation: *incarnation,
            store: store.clone(),
            worker,
            restart_state: Arc::default(),
            snapshots,
            budget,
            mount,
            dir,
            vmms: Vmms::default(),
            next_vm: AtomicU64::default(),
            render_metrics,
        })
    }

    /// Returns once there is no worker and nothing for another to adopt, or when `lifeline_closed`
    /// completes.
    pub async fn serve(
        self,
        listener: UnixListener,
        lifeline_closed: impl Future,
    ) -> Result<(), Error> {
        let service = Arc::new(self);
        let server = PagerServer::from_arc(service.clone());
        let served = forkyard_rpc::server()
            .add_service(server.max_decoding_message_size(MAX_MESSAGE_BYTES))
            .serve_with_incoming(UnixListenerStream::new(listener));
        let outcome = tokio::select! {
            served = served => served.map_err(std::io::Error::other),
            () = service.wait_until_unused() => Ok(()),
            _ = lifeline_closed => Ok(()),
        };
        service.mount.vms().into_iter().for_each(|vm| service.vmms.kill(vm));
        Ok(outcome.context("serve the worker")?)
    }

    async fn wait_until_unused(&self) {
        loop {
            tokio::time::sleep(UNUSED_CHECK_EVERY).await;
            let worker = self.worker.read().await;
            let is_gone = worker.is_some_and(|worker| test_kill_process(worker).is_err());
            if is_gone && self.restart_state.lock().is_empty() {
                return tracing::info!("ending, with no worker and no sandbox");
            }
        }
    }
}
