//! One VMM with its network slot and its place in the pager.
//!
//! A machine is made empty, is given one guest, and is then dismantled. Nothing of it is reused.

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use forkyard_guest::handshake::Identity;
use forkyard_model::{Contents, Shape, SnapshotId};
use forkyard_net::{Dialer, Slot, Slots};
use forkyard_rpc::chain;
use forkyard_rpc::pager::{Bind, DeviceState, Opened, Prepare, Seal, Sealed, Source, VmId};
use forkyard_vmm::{Boot, Hardware, Launcher, Vmm};
use tokio::fs::File;
use tokio::time::timeout;

use crate::error::{Doing, Error};
use crate::host::Host;
use crate::identity::AgentLine;
use crate::pager::Pager;

/// It covers a boot under emulation, and a restore from a slow store on a busy host.
const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(180);

/// Makes machines.
#[derive(Clone)]
pub struct Workshop {
    launcher: Arc<Launcher>,
    /// What every guest that boots is booted with. No disk has a kernel or drivers of its own.
    boot: Arc<Boot>,
    slots: Slots,
    pub pager: Pager,
    dir: PathBuf,
}

impl Workshop {
    pub fn new(host: &Host, pager: Pager, dir: &Path) -> Result<Self, Error> {
        let boot = Boot { kernel: host.base.kernel.clone(), initrd: host.base.initrd.clone() };
        let (launcher, slots) = (host.launcher.clone(), Slots::new()?);
        Ok(Self { launcher, boot: Arc::new(boot), slots, pager, dir: dir.to_owned() })
    }

    /// A machine for a guest with these contents: one with only a disk boots. Cancelling this leaks
    /// a VM in the pager.
    pub async fn make(mut self, shape: Shape, contents: Contents) -> Result<Machine, Error> {
        let slot = self.slots.make().await?;
        let Opened { vm, disk, memory_socket } = self.pager.open(shape).await?.into_inner();
        let seat = Seat { pager: self.pager.clone(), vm, dir: self.dir.join(format!("vm-{vm}")) };
        let launched = async {
            std::fs::create_dir(&seat.dir).doing("make a VMM's folder")?;
            let disk = File::options().read(true).write(true).open(disk).await;
            let hardware = Hardware {
                shape,
                dir: &seat.dir,
                memory_socket: &memory_socket,
                disk: disk.doing("open a VM's disk")?.into_std().await,
                namespace: slot.namespace().as_fd(),
                tap: slot.tap(),
                boot: (contents == Contents::DiskOnly).then_some(&self.boot),
            };
            let launched = self.launcher.launch(hardware).await?;
            self.pager.attach(vm).await?;
            Ok(launched)
        };
        match launched.await {
            Ok((vmm, agent)) => {
                Ok(Machine { shape, seat, slot, vmm, agent: AgentLine::new(agent) })
            }
            Err(error) => {
                seat.leave().await;
                Err(error)
            }
        }
    }
}

/// What a machine has in the pager and in the worker's folder.
struct Seat {
    pager: Pager,
    vm: VmId,
    dir: PathBuf,
}

impl Seat {
    async fn leave(mut self) {
        // If this fails the pager is gone, and the VM with it.
        _ = self.pager.close(self.vm).await;
        _ = tokio::fs::remove_dir_all(&self.dir).await;
    }

    /// Waits until the pager can no longer serve the VM.
    async fn alarm(mut pager: Pager, vm: VmId) -> Error {
        pager.watch(vm).await.map_or_else(Error::from, |fault| Error::Pager(fault.into_inner()))
    }
}

pub struct Captured {
    pub stopped_at: Instant,
    pub changed: Sealed,
}

/// Its owner must end it with [`Machine::dismantle`].
pub struct Machine {
    pub shape: Shape,
    seat: Seat,
    slot: Slot,
    vmm: Vmm,
    agent: AgentLine,
}

impl Machine {
    pub fn dialer(&self) -> Dialer {
        self.slot.dialer()
    }

    pub fn pid(&self) -> Option<u32> {
        self.vmm.pid()
    }

    pub fn has_ended(&mut self) -> bool {
        self.vmm.has_ended()
    }

    /// Gives an empty machine its guest, and sets it running.
    pub async fn start(&mut self, source: Source) -> Result<(), Error> {
        let Seat { pager, vm, .. } = &mut self.seat;
        let restores = matches!(source, Source::Snapshot(_));
        let DeviceState(devices) = pager.bind(Bind { vm: *vm, source }).await?.into_inner();
        let run = async {
            if restores {
                self.vmm.load_devices(&devices).await?;
            }
            self.vmm.resume().await
        };
        // Loading devices reads guest memory, so it can meet a page that cannot be served.
        tokio::select! {
            started = run => Ok(started?),
            error = Seat::alarm(pager.clone(), *vm) => Err(error),
        }
    }

    /// Sets the guest's clock, reseeds its kernel, names it, and drops its parent's connections.
    pub async fn introduce(&mut self, identity: Identity) -> Result<(), Error> {
        self.talk(async |agent| agent.greet(Some(identity)).await).await
    }

    async fn talk(
        &mut self,
        exchange: impl AsyncFnOnce(&mut AgentLine) -> Result<(), String>,
    ) -> Result<(), Error> {
        let what = tokio::select! {
            answer = timeout(HANDSHAKE_DEADLINE, exchange(&mut self.agent)) => match answer {
                Ok(Ok(())) => return Ok(()),
                Ok(Err(what)) => what,
                Err(_) => format!("did not answer in {HANDSHAKE_DEADLINE:?}"),
            },
            error = Seat::alarm(self.seat.pager.clone(), self.seat.vm) => return Err(error),
            error = self.vmm.ended() => return Err(error.into()),
        };
        Err(self.blame_agent(what))
    }

    /// `what` completes "the guest's agent ...".
    pub fn blame_agent(&self, what: String) -> Error {
        Error::Agent { what, console: self.vmm.last_output() }
    }

    /// Has the pager remember which pages the guest has needed so far, to prefetch them next time.
    pub async fn learn(&mut self) -> Result<(), Error> {
        self.seat.pager.learn(self.seat.vm).await?;
        Ok(())
    }

    /// Makes a snapshot that children can start from at once, and lets the guest go on.
    pub async fn capture(&mut self, id: SnapshotId, contents: Contents) -> Result<Captured, Error> {
        let captured = self.capture_and_hold(id, contents).await?;
        self.resume().await?;
        Ok(captured)
    }

    /// As [`Machine::capture`], but the guest stays stopped unless the capture fails.
    pub async fn capture_and_hold(
        &mut self,
        snapshot: SnapshotId,
        contents: Contents,
    ) -> Result<Captured, Error> {
        self.seat.pager.prepare(Prepare { vm: self.seat.vm, contents }).await?;
        if contents == Contents::DiskOnly {
            self.talk(async |agent| agent.flush().await).await?;
        }
        let Seat { pager, vm, .. } = &mut self.seat;
        let (alarm, stopped_at) = (Seat::alarm(pager.clone(), *vm), Instant::now());
        let sealed = async {
            self.vmm.pause().await?;
            let devices = match contents {
                Contents::Everything => Some(DeviceState(self.vmm.save_devices().await?)),
                Contents::DiskOnly => None,
            };
            let changed = pager.seal(Seal { vm: *vm, snapshot, devices }).await?.into_inner();
            Ok(Captured { stopped_at, changed })
        };
        let sealed = tokio::select! {
            biased;
            sealed = sealed => sealed,
            // A guest that waits for a page which will never come cannot be stopped.
            error = alarm => return Err(error),
        };
        if sealed.is_err() {
            _ = self.resume().await;
        }
        sealed
    }

    /// Lets a guest that has been held go on, with its clock put right.
    pub async fn release(&mut self) -> Result<(), Error> {
        self.resume().await?;
        // A guest that is too busy to answer keeps a slow clock, which is no reason to end it.
        if let Err(error) = self.talk(async |agent| agent.greet(None).await).await {
            tracing::warn!(error = chain(&error), "cannot correct the guest's clock");
        }
        Ok(())
    }

    /// A guest that cannot run again must not pass for running, so its VMM is ended.
    async fn resume(&mut self) -> Result<(), Error> {
        Ok(self.vmm.resume().await.inspect_err(|_| self.vmm.kill())?)
    }

    /// Waits until the guest cannot go on, and says why. Safe to cancel.
    pub async fn failure(&mut self) -> Error {
        tokio::select! {
            error = Seat::alarm(self.seat.pager.clone(), self.seat.vm) => error,
            error = self.vmm.ended() => error.into(),
        }
    }

    /// The VMM is killed only once the pager has finished copying from it, so that its children
    /// outlive it.
    pub async fn dismantle(self) {
        self.seat.leave().await;
        self.vmm.dispose().await;
    }
}
