//! The pager's side of each of its worker's calls.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use forkyard_rpc::pager::pager_server::Pager;
use forkyard_rpc::pager::*;
use forkyard_store::{AccessKey, replace_key};
use forkyard_sys::IoContext;
use rustix::process::Pid;
use tokio::sync::OwnedRwLockReadGuard;
use tokio::task::spawn_blocking;
use tonic::transport::server::UdsConnectInfo;
use tonic::{Request, Response, Status};

use super::Service;
use crate::disk::Throttle;
use crate::error::Error;
use crate::memory::{self, MemoryKind};
use crate::snapshots::LocalSnapshots;
use crate::stats;
use crate::vm::Vm;

type Reply<T> = Result<Response<T>, Status>;

impl Service {
    /// Refuses a request unless the current worker sent it. No other worker takes over while the
    /// returned guard lives.
    async fn check_sender<T>(&self, request: Request<T>) -> Result<(T, WorkerGuard), Error> {
        let worker = self.worker.clone().read_owned().await;
        if *worker != sender(&request) {
            return Err(Error::Misuse("another worker has taken over"));
        }
        Ok((request.into_inner(), worker))
    }

    fn vm(&self, id: VmId) -> Result<Arc<Vm>, Error> {
        Ok(self.mount.folder(id)?.vm.clone())
    }

    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&LocalSnapshots) -> T + Send + 'static,
    ) -> Reply<T> {
        let snapshots = self.snapshots.clone();
        Ok(Response::new(spawn_blocking(move || work(&snapshots)).await.map_err(Error::from)?))
    }

    fn memory_socket(&self, id: VmId) -> PathBuf {
        self.dir.join(format!("memory-{id}.sock"))
    }
}

type WorkerGuard = OwnedRwLockReadGuard<Option<Pid>>;

fn sender<T>(request: &Request<T>) -> Option<Pid> {
    Pid::from_raw(request.extensions().get::<UdsConnectInfo>()?.peer_cred?.pid()?)
}

#[tonic::async_trait]
impl Pager for Service {
    async fn open(&self, request: Request<Open>) -> Reply<Opened> {
        let (Open { shape, external, disk_mib_per_second }, _guard) =
            self.check_sender(request).await?;
        let id = VmId(self.next_vm.fetch_add(1, Ordering::Relaxed));
        let memory_socket = self.memory_socket(id);
        let listener = memory::listen(&memory_socket, external)
            .context("listen for a VMM")
            .map_err(Error::from)?;
        let vm = Vm::new(self.snapshots.clone(), shape, listener);
        let vm = vm.inspect_err(|_| drop(std::fs::remove_file(&memory_socket)))?;
        let vm = Arc::new(vm);
        self.budget.add(id, vm.clone());
        let files = self.mount.add(id, vm, Throttle::new(disk_mib_per_second));
        let mounts = format!("/proc/{}/ns/mnt", std::process::id()).into();
        Ok(Response::new(Opened { vm: id, mounts, files, memory_socket }))
    }

    async fn attach(&self, request: Request<Attach>) -> Reply<()> {
        let attach @ Attach { vm: id, pid, user, external, .. } = request.into_inner();
        let folder = self.mount.folder(id)?;
        let jail = self.vmms.add(attach).context("find the VMM").map_err(Error::from)?;
        folder.vm.brake.attach(pid as i32).context("find the VMM").map_err(Error::from)?;
        _ = folder.user.set(user);
        Ok(Response::new(folder.vm.attach(MemoryKind::new(external, jail)).await?))
    }

    async fn bind(&self, request: Request<Bind>) -> Reply<DeviceState> {
        let Bind { vm, source, as_file } = request.into_inner();
        let empty = self.vm(vm)?;
        if let Source::Snapshot(snapshot) | Source::DiskOf(snapshot) = source {
            self.restart_state.lock().bound(vm, snapshot);
        }
        if let (Source::Snapshot(snapshot), true) = (&source, as_file) {
            self.mount.show_memory(vm, *snapshot)?;
        }
        Ok(Response::new(DeviceState(empty.bind(source, as_file).await?)))
    }

    async fn learn(&self, id: Request<VmId>) -> Reply<()> {
        Ok(Response::new(self.vm(id.into_inner())?.record_working_set()?))
    }

    async fn prepare(&self, request: Request<Prepare>) -> Reply<()> {
        let (Prepare { vm, contents, compact_exempt }, _) = self.check_sender(request).await?;
        let vm = self.vm(vm)?;
        vm.plan_compaction(compact_exempt);
        Ok(Response::new(vm.prepare_capture(contents).await?))
    }

    async fn take_capture(&self, request: Request<TakeCapture>) -> Reply<Changed> {
        let (TakeCapture { vm: id, snapshot, devices }, guard) = self.check_sender(request).await?;
        let vm = self.vm(id)?;
        let restart_state = self.restart_state.clone();
        // The task keeps the guard. If the worker dies now, the next one must not resume the VM in
        // the middle of the capture, nor find the capture unrecorded.
        let capture = tokio::spawn(async move {
            let _guard = guard;
            let changed = match devices {
                Some(DeviceState(devices)) => vm.clone().take_capture(snapshot, devices).await?,
                None => vm.take_disk_capture(snapshot)?,
            };
            vm.start_compaction(snapshot);
            Ok::<_, Error>(restart_state.lock().captured(id, snapshot, changed))
        });
        Ok(Response::new(capture.await.map_err(Error::from)??))
    }

    async fn watch(&self, id: Request<VmId>) -> Reply<Fault> {
        let failure = self.vm(id.into_inner())?.failure.clone();
        Ok(Response::new(failure.raised().await))
    }

    async fn close(&self, id: Request<VmId>) -> Reply<()> {
        let (id, _) = self.check_sender(id).await?;
        self.vm(id)?.close().await;
        self.restart_state.lock().closed(id);
        self.vmms.kill(id);
        self.budget.remove(id);
        _ = std::fs::remove_file(self.memory_socket(id));
        self.snapshots.discard(self.mount.remove(id));
        Ok(Response::new(()))
    }

    async fn publish(&self, request: Request<Upload>) -> Reply<Layers> {
        Ok(Response::new(match request.into_inner() {
            Upload { snapshot, insist: true } => {
                self.restart_state.lock().awaited_uploads.insert(snapshot);
                let uploaded = self.snapshots.publish_with_retries(snapshot).await;
                self.restart_state.lock().awaited_uploads.remove(&snapshot);
                uploaded?
            }
            Upload { snapshot, insist: false } => self.snapshots.publish(snapshot).await?,
        }))
    }

    async fn draft(&self, id: Request<SnapshotId>) -> Reply<Draft> {
        Ok(Response::new(Draft(self.snapshots.draft(id.into_inner()).await?)))
    }

    async fn frames(&self, wanted: Request<Wanted>) -> Reply<Frames> {
        Ok(Response::new(self.snapshots.frames(wanted.into_inner()).await?))
    }

    async fn borrow(&self, request: Request<Borrow>) -> Reply<()> {
        let Borrow { snapshot, lender } = request.into_inner();
        Ok(Response::new(self.snapshots.borrow(snapshot, lender).await?))
    }

    async fn warm(&self, id: Request<SnapshotId>) -> Reply<()> {
        let template = self.snapshots.get_or_load(id.into_inner()).await?;
        template.mark_as_template();
        template.prefetch().await;
        Ok(Response::new(()))
    }

    async fn release(&self, id: Request<SnapshotId>) -> Reply<()> {
        let (id, _guard) = self.check_sender(id).await?;
        self.restart_state.lock().released(id);
        self.snapshots.release(id);
        Ok(Response::new(()))
    }

    async fn cached(&self, _: Request<()>) -> Reply<LayerIds> {
        Ok(Response::new(self.snapshots.cached()))
    }

    async fn metrics(&self, _: Request<()>) -> Reply<Exposition> {
        metrics::gauge!(stats::LAYER_MEMORY_BYTES).set(self.snapshots.memory_bytes() as f64);
        Ok(Response::new((self.render_metrics)()))
    }

    async fn ping(&self, _: Request<()>) -> Reply<()> {
        Ok(Response::new(()))
    }

    async fn take_over(&self, request: Request<()>) -> Reply<Inventory> {
        let mut worker = self.worker.write().await;
        *worker = sender(&request);
        self.budget.count_worker(*worker);
        let vms = self.mount.vms();
        let snapshot_ids = self.snapshots.ids();
        let restart_state = self.restart_state.lock();
        Ok(Response::new(Inventory {
            incarnation: self.incarnation,
            vms,
            records: restart_state.records(),
            snapshots: snapshot_ids.into_iter().map(|id| restart_state.describe(id)).collect(),
        }))
    }

    async fn rekey(&self, key: Request<StoreKey>) -> Reply<()> {
        let (StoreKey { store, id, secret, token }, _guard) = self.check_sender(key).await?;
        if store == self.store {
            tracing::info!(key = id, "using the worker's key to the store");
            replace_key(AccessKey { key_id: id, secret_key: secret, token });
        }
        Ok(Response::new(()))
    }

    async fn set_keys(&self, keys: Request<ObjectKeys>) -> Reply<()> {
        let (ObjectKeys { keys, encryption }, _guard) = self.check_sender(keys).await?;
        self.snapshots.store.keyring().add(keys);
        self.snapshots.store.keyring().follow(encryption);
        Ok(Response::new(()))
    }

    async fn record(&self, record: Request<Record>) -> Reply<()> {
        let (record, _guard) = self.check_sender(record).await?;
        self.vm(record.vm)?;
        self.restart_state.lock().record(record);
        Ok(Response::new(()))
    }

    async fn forget(&self, id: Request<VmId>) -> Reply<()> {
        let (id, _guard) = self.check_sender(id).await?;
        self.restart_state.lock().forget(id);
        Ok(Response::new(()))
    }

    async fn in_use(&self, _: Request<()>) -> Reply<InUse> {
        self.blocking(LocalSnapshots::in_use).await
    }

    async fn evict(&self, layers: Request<LayerIds>) -> Reply<()> {
        self.blocking(move |snapshots| snapshots.cache.evict(layers.get_ref())).await
    }

    async fn empty_cache(&self, _: Request<()>) -> Reply<()> {
        self.blocking(|snapshots| _ = snapshots.reclaimer.empty_cache()).await
    }

    async fn usage(&self, _: Request<()>) -> Reply<Usage> {
        let budget = self.budget.clone();
        self.blocking(move |_| budget.usage()).await
    }

    async fn uncopied(&self, _: Request<()>) -> Reply<Bytes> {
        self.blocking(LocalSnapshots::uncopied_bytes).await
    }
}
