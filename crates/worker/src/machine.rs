//! One VMM with its network slot and its place in the pager.
//!
//! A machine is made empty, is given one guest, and is then dismantled. Nothing of it is reused.
//! Dropping one ends nothing: a worker that stops leaves its machines for the next to adopt.

mod agent;
pub mod record;
pub mod spares;

use std::collections::{BTreeSet, HashSet};
use std::num::NonZeroU32;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use forkyard_agent_protocol::handshake::{Feature, Identity};
use forkyard_model::{Contents, Shape, SnapshotId, VirtualHardware};
use forkyard_net::{Dialer, Outlet, Slot, Slots};
use forkyard_rpc::chain;
use forkyard_rpc::pager::{
    self, Attach, Bind, Changed, DeviceState, Open, Opened, Prepare, Source, TakeCapture, VmId,
};
use forkyard_sys::IoContext;
use forkyard_vmm::{Adopted, LaunchSpec, Launched, Launcher, Vmm};
use tokio::net::TcpListener;
use tokio::time::timeout;

use crate::error::Error;
use crate::host::Host;
use crate::host::image::Images;
use crate::machine::agent::AgentClient;
use crate::machine::record::{MachineRecord, RunRecord};
use crate::pager::Pager;
use crate::run::Story;

/// It covers a boot under emulation, and a restore from a slow store on a busy host.
const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(180);

/// A guest that is stuck or hostile delays a capture of its memory by this much, and is then captured
/// as it is. The same again is allowed for the thaw.
const FREEZE_DEADLINE: Duration = Duration::from_secs(10);
/// As above, but an honest guest may have gigabytes to write.
const FLUSH_DEADLINE: Duration = Duration::from_secs(120);
/// Half of what an agent waits before it thaws its processes by itself. A guest whose vCPU waits for
/// the store can take longer to stop, and is then frozen again.
const STAYS_FROZEN_FOR: Duration = Duration::from_secs(5);
const FREEZE_ATTEMPTS: u32 = 3;

const FOLDER_PREFIX: &str = "vm-";

/// What a VMM is launched as, before it has a guest. A spare serves only a run with the same.
#[derive(Clone, PartialEq, Eq)]
pub struct MachineSpec {
    pub shape: Shape,
    /// As in a run's order.
    pub hardware: Option<Arc<VirtualHardware>>,
}

/// Makes machines.
#[derive(Clone)]
pub struct MachineFactory {
    launcher: Arc<Launcher>,
    /// What every guest that boots is booted with. No disk has a kernel or drivers of its own.
    pub images: Images,
    disk_mib_per_second: NonZeroU32,
    pub slots: Slots,
    pub pager: Pager,
    dir: PathBuf,
}

impl MachineFactory {
    pub fn new(host: &Host, slots: Slots, pager: Pager, dir: &Path) -> Self {
        Self {
            launcher: host.launcher.clone(),
            images: host.images.clone(),
            disk_mib_per_second: host.disk_mib_per_second,
            slots,
            pager,
            dir: dir.to_owned(),
        }
    }

    fn pager_vm(&self, vm: VmId) -> PagerVm {
        PagerVm {
            pager: self.pager.clone(),
            vm,
            dir: self.dir.join(format!("{FOLDER_PREFIX}{vm}")),
        }
    }

    /// An earlier worker's machine, and whether its guest is running. A failure leaves nothing of it.
    pub async fn adopt(&self, parts: MachineRecord) -> Result<(Machine, bool), Error> {
        let (MachineRecord { shape, vmm, .. }, pager_vm) = (parts, self.pager_vm(parts.vm));
        let adopted = tokio::select! {
            biased;
            adopted = Vmm::adopt(parts.kind, vmm, &pager_vm.dir) => adopted.map_err(Error::from),
            // Its VMM may be stuck on a page that will never come.
            Ok(fault) = async { self.pager.clone().watch(parts.vm).await } => {
                Err(Error::Pager(fault.into_inner()))
            }
        };
        match adopted {
            Ok(Adopted { vmm, agent, namespace, is_running }) => {
                let slot = Slot::adopt(namespace.into());
                let agent = AgentClient::over(agent, slot.dialer());
                Ok((
                    Machine { shape, pager_vm, slot, vmm, agent, failed_flushes: BTreeSet::new() },
                    is_running,
                ))
            }
            Err(error) => {
                tokio::spawn(pager_vm.close());
                Err(error)
            }
        }
    }

    /// Ends `vms`, and the VMMs and folders of all machines but `kept`, in the background.
    pub fn discard(&self, vms: &[VmId], kept: &[MachineRecord]) -> std::io::Result<()> {
        let mut unwanted: HashSet<_> = vms.iter().copied().collect();
        for entry in std::fs::read_dir(&self.dir)? {
            let name = entry?.file_name();
            let vm = name.to_str().and_then(|name| name.strip_prefix(FOLDER_PREFIX)?.parse().ok());
            unwanted.extend(vm.map(VmId));
        }
        kept.iter().for_each(|parts| _ = unwanted.remove(&parts.vm));
        unwanted.into_iter().for_each(|vm| drop(tokio::spawn(self.pager_vm(vm).close())));
        self.launcher.jails.sweep(&kept.iter().map(|parts| parts.vmm.pid).collect())
    }

    /// A machine for a guest with these contents: one with only a disk boots. Cancelling this leaks
    /// a VM in the pager.
    pub async fn make(mut self, spec: &MachineSpec, contents: Contents) -> Result<Machine, Error> {
        let shape = spec.shape;
        let boot = match contents {
            Contents::DiskOnly => Some(self.images.boot(&self.launcher).await?),
            Contents::Everything => None,
        };
        let mut slot = self.slots.make().await?;
        let external = self.launcher.maps_own_memory();
        let open = Open { shape, external, disk_mib_per_second: self.disk_mib_per_second };
        let Opened { vm, mounts, files, memory_socket } = self.pager.open(open).await?.into_inner();
        let pager_vm = self.pager_vm(vm);
        let launched = async {
            std::fs::create_dir(&pager_vm.dir).context("make a VMM's folder")?;
            let hardware = LaunchSpec {
                shape,
                virtual_hardware: spec.hardware.as_deref(),
                dir: &pager_vm.dir,
                memory_socket: &memory_socket,
                mounts: &mounts,
                files: &files,
                tap: slot.take_tap(),
                namespace: slot.namespace().as_fd(),
                boot: boot.as_ref(),
            };
            let Launched { vmm, agent, user } = self.launcher.launch(hardware).await?;
            let attach = Attach { vm, pid: vmm.id().pid, user, external };
            if let Err(status) = self.pager.attach(attach).await {
                vmm.destroy().await;
                return Err(status.into());
            }
            Ok((vmm, agent))
        };
        match launched.await {
            Ok((vmm, agent)) => {
                let agent = AgentClient::over(agent, slot.dialer());
                Ok(Machine { shape, pager_vm, slot, vmm, agent, failed_flushes: BTreeSet::new() })
            }
            Err(error) => {
                pager_vm.close().await;
                Err(error)
            }
        }
    }
}

/// What a machine has in the pager and in the worker's folder.
struct PagerVm {
    pager: Pager,
    vm: VmId,
    dir: PathBuf,
}

impl PagerVm {
    async fn close(mut self) {
        // If this fails the pager is gone, and the VM with it.
        _ = self.pager.close(self.vm).await;
        _ = tokio::fs::remove_dir_all(&self.dir).await;
    }

    /// Waits until the pager can no longer serve the VM.
    async fn pager_failure(mut pager: Pager, vm: VmId) -> Error {
        pager.watch(vm).await.map_or_else(Error::from, |fault| Error::Pager(fault.into_inner()))
    }
}

/// How a capture is to be made.
pub struct CaptureOptions {
    pub contents: Contents,
    /// Set if the disk must be whole without the memory, as that of a capture of the disk always is.
    pub flush: Option<FlushFor>,
    /// As in [`Prepare`].
    pub compact_sparing: Option<Vec<SnapshotId>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum FlushFor {
    Pause,
    /// A kept snapshot, or an autosave.
    Snapshot,
}

pub struct Captured {
    /// When the guest's processes stopped running.
    pub stopped_at: Instant,
    pub changed: Changed,
}

/// A guest's memory is worth saving even if its agent does not play its part.
fn tolerate_agent(outcome: Result<(), Error>, consequence: &str) -> Result<(), Error> {
    match outcome {
        Err(error @ Error::Agent { .. }) => {
            tracing::warn!(error = chain(&error), "{consequence}");
            Ok(())
        }
        outcome => outcome,
    }
}

/// Its owner must end it with [`Machine::destroy`].
pub struct Machine {
    shape: Shape,
    pager_vm: PagerVm,
    slot: Slot,
    vmm: Vmm,
    agent: AgentClient,
    /// Since the last flush that worked.
    failed_flushes: BTreeSet<FlushFor>,
}

impl Machine {
    pub fn dialer(&self) -> Dialer {
        self.slot.dialer()
    }

    pub fn outlet(&mut self) -> impl Future<Output = Outlet> + use<> {
        self.slot.outlet()
    }

    pub fn listen(&self, port: u16) -> Result<TcpListener, Error> {
        Ok(self.slot.listen(port).context("listen for the guest")?)
    }

    pub fn forward_console(&self, story: Story) {
        self.vmm.set_output_listener(move |bytes| story.console(bytes));
    }

    pub fn parts(&self) -> MachineRecord {
        MachineRecord {
            vm: self.pager_vm.vm,
            shape: self.shape,
            vmm: self.vmm.id(),
            kind: self.vmm.kind(),
        }
    }

    pub fn has_ended(&self) -> bool {
        self.vmm.has_ended()
    }

    pub async fn record(&mut self, record: &RunRecord) -> Result<(), Error> {
        self.pager_vm
            .pager
            .record(pager::Record { vm: self.pager_vm.vm, note: record.encode()? })
            .await?;
        Ok(())
    }

    /// Gives an empty machine its guest, and sets it running. `shared` says that other runs here are
    /// likely to start from the same snapshot, which matters to a VMM that maps its own memory.
    pub async fn start(&mut self, source: Source, shared: bool) -> Result<(), Error> {
        let as_file = shared && self.vmm.maps_own_memory();
        let PagerVm { pager, vm, .. } = &mut self.pager_vm;
        let restores = matches!(source, Source::Snapshot(_));
        let DeviceState(devices) =
            pager.bind(Bind { vm: *vm, source, as_file }).await?.into_inner();
        let run = async {
            if restores {
                self.vmm.load_devices(&devices, as_file).await?;
            }
            self.vmm.resume().await
        };
        // Loading devices reads guest memory, so it can meet a page that cannot be served.
        tokio::select! {
            started = run => Ok(started?),
            error = PagerVm::pager_failure(pager.clone(), *vm) => Err(error),
        }
    }

    /// Sets the guest's clock, reseeds its kernel, names it, and drops its parent's connections.
    pub async fn introduce(&mut self, identity: Identity) -> Result<(), Error> {
        self.ask_agent(HANDSHAKE_DEADLINE, async |agent| agent.greet(Some(identity)).await).await
    }

    pub fn agent_features(&self) -> &[Feature] {
        self.agent.features()
    }

    async fn ask_agent(
        &mut self,
        deadline: Duration,
        exchange: impl AsyncFnOnce(&mut AgentClient) -> Result<(), String>,
    ) -> Result<(), Error> {
        let what = tokio::select! {
            answer = timeout(deadline, exchange(&mut self.agent)) => match answer {
                Ok(Ok(())) => return Ok(()),
                Ok(Err(what)) => what,
                Err(_) => format!("did not answer in {deadline:?}"),
            },
            error = PagerVm::pager_failure(self.pager_vm.pager.clone(), self.pager_vm.vm) => return Err(error),
            error = self.vmm.ended() => return Err(error.into()),
        };
        Err(self.agent_error(what))
    }

    /// `what` completes "the guest's agent ...".
    pub fn agent_error(&self, what: String) -> Error {
        Error::Agent { what, console: self.vmm.last_output() }
    }

    /// Has the pager remember which pages the guest has needed so far, to prefetch them next time.
    pub async fn learn(&mut self) -> Result<(), Error> {
        self.pager_vm.pager.learn(self.pager_vm.vm).await?;
        Ok(())
    }

    /// Makes a snapshot that children can start from at once, and lets the VMM go on. Unless it
    /// fails, the guest's processes wait for [`Machine::thaw`].
    pub async fn capture(
        &mut self,
        id: SnapshotId,
        how: CaptureOptions,
    ) -> Result<Captured, Error> {
        let captured = self.capture_and_stay_stopped(id, how).await?;
        self.resume().await?;
        Ok(captured)
    }

    /// As [`Machine::capture`], but the guest stays stopped unless the capture fails.
    pub async fn capture_and_stay_stopped(
        &mut self,
        snapshot: SnapshotId,
        CaptureOptions { contents, flush, compact_sparing }: CaptureOptions,
    ) -> Result<Captured, Error> {
        self.pager_vm
            .pager
            .prepare(Prepare { vm: self.pager_vm.vm, contents, compact_sparing })
            .await?;
        if contents == Contents::DiskOnly {
            self.ask_agent(HANDSHAKE_DEADLINE, AgentClient::flush).await?;
        } else if let Some(purpose) = flush {
            self.flush_for(purpose).await?;
        }
        let stopped_at = Instant::now();
        let stopped = self.stop_for_capture(contents).await?;
        let PagerVm { pager, vm, .. } = &mut self.pager_vm;
        let pager_failure = PagerVm::pager_failure(pager.clone(), *vm);
        let sealed = async {
            stopped?;
            let devices = match contents {
                Contents::Everything => Some(DeviceState(self.vmm.save_devices().await?)),
                Contents::DiskOnly => None,
            };
            let changed =
                pager.take_capture(TakeCapture { vm: *vm, snapshot, devices }).await?.into_inner();
            Ok(Captured { stopped_at, changed })
        };
        let sealed = tokio::select! {
            biased;
            sealed = sealed => sealed,
            error = pager_failure => return Err(error),
        };
        if sealed.is_err() && self.resume().await.is_ok() {
            self.thaw().await;
        }
        sealed
    }

    /// The first failure for each purpose fails the capture, so that its owner learns of it. Later
    /// ones do not, or a stuck guest could never be paused, saved or drained.
    async fn flush_for(&mut self, purpose: FlushFor) -> Result<(), Error> {
        match self.ask_agent(FLUSH_DEADLINE, AgentClient::flush).await {
            Ok(()) => self.failed_flushes.clear(),
            Err(error @ Error::Agent { .. }) if self.failed_flushes.insert(purpose) => {
                return Err(Error::NotFlushed(error.into()));
            }
            failed => tolerate_agent(failed, "the snapshot's disk may lack what its memory has")?,
        }
        Ok(())
    }

    /// Freezes the processes, if their memory is to be kept, and stops the guest. After the inner
    /// error the guest may be able to run again, and after the outer it is not to be resumed.
    async fn stop_for_capture(&mut self, contents: Contents) -> Result<Result<(), Error>, Error> {
        let mut attempts = 1..FREEZE_ATTEMPTS;
        loop {
            let freezes = contents == Contents::Everything && self.agent.may_freeze();
            if freezes {
                let frozen = self.ask_agent(FREEZE_DEADLINE, AgentClient::freeze).await;
                tolerate_agent(
                    frozen,
                    "the snapshot's processes may run before they are reseeded",
                )?;
            }
            let frozen_at = Instant::now();
            let stopped = tokio::select! {
                biased;
                stopped = self.vmm.pause() => stopped.map_err(Error::from),
                // A guest that waits for a page which will never come cannot be stopped.
                error = PagerVm::pager_failure(self.pager_vm.pager.clone(), self.pager_vm.vm) => return Err(error),
            };
            let may_have_thawed = freezes && frozen_at.elapsed() > STAYS_FROZEN_FOR;
            if stopped.is_err() || !may_have_thawed || attempts.next().is_none() {
                return Ok(stopped);
            }
            self.resume().await?;
        }
    }

    /// Stops the guest until it is released.
    pub async fn freeze(&mut self) -> Result<(), Error> {
        tokio::select! {
            stopped = self.vmm.pause() => Ok(stopped?),
            error = PagerVm::pager_failure(self.pager_vm.pager.clone(), self.pager_vm.vm) => Err(error),
        }
    }

    /// Lets a guest that has been held go on, with its clock put right.
    pub async fn release(&mut self) -> Result<(), Error> {
        self.resume().await?;
        self.thaw_within(HANDSHAKE_DEADLINE).await;
        Ok(())
    }

    /// Gives a running guest's clock the time that a capture took from it, and lets its processes run.
    pub async fn thaw(&mut self) {
        self.thaw_within(FREEZE_DEADLINE).await;
    }

    async fn thaw_within(&mut self, deadline: Duration) {
        // A guest that is too busy to answer keeps a slow clock, which is no reason to end it.
        if let Err(error) = self.ask_agent(deadline, async |agent| agent.greet(None).await).await {
            tracing::warn!(error = chain(&error), "cannot correct the guest's clock");
        }
    }

    /// A guest that cannot run again must not pass for running, so its VMM is ended.
    async fn resume(&mut self) -> Result<(), Error> {
        Ok(self.vmm.resume().await.inspect_err(|_| self.vmm.kill())?)
    }

    /// Waits until the guest cannot go on, and says why. Safe to cancel.
    pub async fn failure(&mut self) -> Error {
        tokio::select! {
            error = PagerVm::pager_failure(self.pager_vm.pager.clone(), self.pager_vm.vm) => error,
            error = self.vmm.ended() => error.into(),
        }
    }

    /// The VMM is killed only once the pager has finished copying from it, so that its children
    /// outlive it.
    pub async fn destroy(self) {
        self.pager_vm.close().await;
        self.vmm.destroy().await;
    }
}
