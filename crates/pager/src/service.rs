//! The pager's side of its worker's calls.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use forkyard_rpc::MAX_MESSAGE_BYTES;
use forkyard_rpc::pager::pager_server::{Pager, PagerServer};
use forkyard_rpc::pager::*;
use forkyard_sys::mapping::Listener;
use parking_lot::Mutex;
use tokio::net::UnixListener;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Request, Response, Status};

use crate::disk::Mount;
use crate::error::{Doing, Error};
use crate::library::Library;
use crate::stats;
use crate::vm::Vm;

type Reply<T> = Result<Response<T>, Status>;

pub struct Service {
    library: Arc<Library>,
    mount: Mount,
    dir: PathBuf,
    vms: Mutex<HashMap<VmId, Arc<Vm>>>,
    next_vm: AtomicU64,
    render_metrics: Box<dyn Fn() -> String + Send + Sync>,
}

impl Service {
    pub fn new(
        library: Arc<Library>,
        dir: &Path,
        render_metrics: Box<dyn Fn() -> String + Send + Sync>,
    ) -> Result<Self, Error> {
        let mount = Mount::at(&dir.join("disks"))?;
        let (vms, next_vm) = Default::default();
        Ok(Self { library, mount, dir: dir.to_owned(), vms, next_vm, render_metrics })
    }

    pub async fn serve(self, listener: UnixListener) -> Result<(), Error> {
        forkyard_rpc::server()
            .add_service(PagerServer::new(self).max_decoding_message_size(MAX_MESSAGE_BYTES))
            .serve_with_incoming(UnixListenerStream::new(listener))
            .await
            .map_err(std::io::Error::other)
            .doing("serve the worker")
    }

    fn vm(&self, id: VmId) -> Result<Arc<Vm>, Error> {
        self.vms.lock().get(&id).cloned().ok_or(Error::Misuse("there is no such VM"))
    }

    fn memory_socket(&self, id: VmId) -> PathBuf {
        self.dir.join(format!("memory-{id}.sock"))
    }
}

#[tonic::async_trait]
impl Pager for Service {
    async fn open(&self, shape: Request<Shape>) -> Reply<Opened> {
        let id = VmId(self.next_vm.fetch_add(1, Ordering::Relaxed));
        let memory_socket = self.memory_socket(id);
        let listener = Listener::bind(&memory_socket).doing("listen for a VMM")?;
        let vm = Vm::new(self.library.clone(), shape.into_inner(), listener)?;
        let disk = self.mount.add(id, vm.disk.clone());
        self.vms.lock().insert(id, Arc::new(vm));
        Ok(Response::new(Opened { vm: id, disk, memory_socket }))
    }

    async fn attach(&self, id: Request<VmId>) -> Reply<()> {
        Ok(Response::new(self.vm(id.into_inner())?.attach().await?))
    }

    async fn bind(&self, request: Request<Bind>) -> Reply<DeviceState> {
        let Bind { vm, source } = request.into_inner();
        Ok(Response::new(DeviceState(self.vm(vm)?.bind(source).await?)))
    }

    async fn learn(&self, id: Request<VmId>) -> Reply<()> {
        Ok(Response::new(self.vm(id.into_inner())?.learn()?))
    }

    async fn prepare(&self, request: Request<Prepare>) -> Reply<()> {
        let Prepare { vm, contents } = request.into_inner();
        Ok(Response::new(self.vm(vm)?.prepare(contents).await?))
    }

    async fn seal(&self, request: Request<Seal>) -> Reply<Sealed> {
        let Seal { vm, snapshot, devices } = request.into_inner();
        let vm = self.vm(vm)?;
        let sealed = match devices {
            Some(DeviceState(devices)) => vm.seal(snapshot, devices).await?,
            None => vm.seal_disk(snapshot)?,
        };
        Ok(Response::new(sealed))
    }

    async fn watch(&self, id: Request<VmId>) -> Reply<Fault> {
        let alarm = self.vm(id.into_inner())?.alarm.clone();
        Ok(Response::new(alarm.raised().await))
    }

    async fn close(&self, id: Request<VmId>) -> Reply<()> {
        let id = id.into_inner();
        self.vm(id)?.close().await;
        self.mount.remove(id);
        _ = std::fs::remove_file(self.memory_socket(id));
        let closed = self.vms.lock().remove(&id);
        self.library.discard(closed);
        Ok(Response::new(()))
    }

    async fn publish(&self, request: Request<Upload>) -> Reply<Layers> {
        Ok(Response::new(match request.into_inner() {
            Upload { snapshot, insist: true } => self.library.insist(snapshot).await?,
            Upload { snapshot, insist: false } => self.library.publish(snapshot).await?,
        }))
    }

    async fn draft(&self, id: Request<SnapshotId>) -> Reply<Draft> {
        Ok(Response::new(Draft(self.library.draft(id.into_inner()).await?)))
    }

    async fn frames(&self, wanted: Request<Wanted>) -> Reply<Frames> {
        Ok(Response::new(self.library.frames(wanted.into_inner()).await?))
    }

    async fn borrow(&self, request: Request<Borrow>) -> Reply<()> {
        let Borrow { snapshot, lender } = request.into_inner();
        Ok(Response::new(self.library.borrow(snapshot, lender).await?))
    }

    async fn warm(&self, id: Request<SnapshotId>) -> Reply<()> {
        self.library.snapshot(id.into_inner()).await?.prefetch().await;
        Ok(Response::new(()))
    }

    async fn release(&self, id: Request<SnapshotId>) -> Reply<()> {
        self.library.release(id.into_inner());
        Ok(Response::new(()))
    }

    async fn cached(&self, _: Request<()>) -> Reply<LayerIds> {
        Ok(Response::new(self.library.cached()))
    }

    async fn metrics(&self, _: Request<()>) -> Reply<Exposition> {
        metrics::gauge!(stats::LAYER_MEMORY_BYTES).set(self.library.memory_bytes() as f64);
        Ok(Response::new((self.render_metrics)()))
    }
}
