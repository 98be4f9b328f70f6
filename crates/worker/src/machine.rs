//! One VMM with its network slot and its place in the pager.
//!
//! A machine is made empty, is given one guest, and is then dismantled. Nothing of it is reused.

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use forkyard_guest::handshake::Identity;
use forkyard_model::{Shape, SnapshotId};
use forkyard_net::{Dialer, Slot, Slots};
use forkyard_rpc::pager::{Bind, DeviceState, Opened, Seal, Source, VmId};
use forkyard_vmm::{Boot, Hardware, Launcher, Vmm};
use tokio::fs::File;
use tokio::time::timeout;

use crate::error::{Doing, Error};
use crate::identity::AgentLine;
use crate::pager::Pager;

/// It covers a boot under emulation, and a restore from a slow store on a busy host.
const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(180);

/// Makes machines.
#[derive(Clone)]
pub struct Workshop {
    launcher: Arc<Launcher>,
    slots: Slots,
    pub pager: Pager,
    dir: PathBuf,
}

impl Workshop {
    pub fn new(launcher: Arc<Launcher>, pager: Pager, dir: &Path) -> Result<Self, Error> {
        Ok(Self { launcher, slots: Slots::new()?, pager, dir: dir.to_owned() })
    }

    /// With `boot` it is ready to boot that kernel; otherwise, to restore a snapshot. Cancelling
    /// this leaks a VM in the pager.
    pub async fn make(mut self, shape: Shape, boot: Option<Boot>) -> Result<Machine, Error> {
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
                boot: boot.as_ref(),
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
        let what = tokio::select! {
            answer = timeout(HANDSHAKE_DEADLINE, self.agent.introduce(identity)) => match answer {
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

    /// Makes a snapshot that children can start from at once, and returns how long the guest was
    /// paused. The guest runs again whatever the outcome; if it cannot, its VMM ends.
    pub async fn capture(&mut self, snapshot: SnapshotId) -> Result<Duration, Error> {
        let Seat { pager, vm, .. } = &mut self.seat;
        pager.prepare(*vm).await?;
        let paused = Instant::now();
        let sealed = async {
            self.vmm.pause().await?;
            let devices = DeviceState(self.vmm.save_devices().await?);
            pager.seal(Seal { vm: *vm, snapshot, devices }).await?;
            Ok::<_, Error>(())
        };
        let sealed = sealed.await;
        let resumed = self.vmm.resume().await.inspect_err(|_| self.vmm.kill());
        sealed.and(resumed.map_err(Error::from)).map(|()| paused.elapsed())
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
    pub async fn dismantle(mut self) {
        self.seat.leave().await;
        self.vmm.kill();
        self.vmm.ended().await;
    }
}
