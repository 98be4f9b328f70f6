//! A VMM that has been launched, of either kind.

use std::fs::File;
use std::io;
use std::path::Path;

use forkyard_sys::SystemError;
use tokio::net::UnixStream;
use tokio::net::unix::pipe::Receiver;

use crate::console::Console;
use crate::firecracker::Api;
use crate::jail::{Cgroup, Scheduling};
use crate::process::{Process, ProcessId};
use crate::qemu::{self, Monitor};
use crate::supervised::{GUEST_STEP_TIMEOUT, STEP_TIMEOUT, Started, Supervised};
use crate::{Error, Kind};

pub struct Launched {
    pub vmm: Vmm,
    /// The serial line to the guest's agent, if the VMM has a device for one.
    pub agent: Option<UnixStream>,
    pub user: u32,
}

/// A VMM that an earlier worker launched.
pub struct Adopted {
    pub vmm: Vmm,
    pub agent: Option<UnixStream>,
    /// The VMM's network namespace.
    pub namespace: File,
    pub is_running: bool,
}

/// The owner of a VMM must end it with [`Vmm::destroy`]. After a call has been cancelled, the VMM
/// may be in any state, and destroying it is all that can be done.
pub struct Vmm {
    supervised: Supervised,
    driver: Driver,
}

pub enum Driver {
    Qemu(Monitor),
    Firecracker(Api),
}

impl Launched {
    pub(crate) fn new<D>(started: Started<D>, kind: fn(D) -> Driver) -> Self {
        let Started { supervised, driver, agent, user } = started;
        Self { vmm: Vmm { supervised, driver: kind(driver) }, agent, user }
    }
}

impl Vmm {
    /// Takes over the VMM that was launched in `dir`, at whatever step its worker left it.
    pub async fn adopt(kind: Kind, id: ProcessId, dir: &Path) -> Result<Adopted, Error> {
        let open = || -> io::Result<_> {
            let process = Process::find(id)?;
            let cgroup = Cgroup::from_listing(&io::read_to_string(process.entry("cgroup")?)?)?;
            let console = Console::follow(Receiver::from_file(process.entry("fd/1")?)?);
            let namespace = process.entry("ns/net")?;
            let root = process.entry("root")?;
            Ok((
                Supervised { process, console, cgroup, halted: Default::default() },
                namespace,
                root,
            ))
        };
        let (mut supervised, namespace, root) =
            open().map_err(|error| match Process::find(id) {
                Ok(_) => SystemError::new("adopt a VMM", error).into(),
                Err(_) => Error::Gone,
            })?;
        let halted = supervised.halted.clone();
        let recover = async {
            Ok(match kind {
                Kind::Qemu => {
                    let (monitor, agent, is_running) = qemu::recover(dir, halted).await?;
                    (Driver::Qemu(monitor), Some(agent), is_running)
                }
                Kind::Firecracker => {
                    let api = Api::in_jail(root);
                    let is_running = api.is_running().await?;
                    (Driver::Firecracker(api), None, is_running)
                }
            })
        };
        let (driver, agent, is_running) =
            supervised.step(GUEST_STEP_TIMEOUT, "answer", recover).await?;
        Ok(Adopted { vmm: Self { supervised, driver }, agent, namespace, is_running })
    }

    pub fn id(&self) -> ProcessId {
        self.supervised.process.id
    }

    pub fn scheduling(&self) -> Scheduling {
        Scheduling { cgroup: self.supervised.cgroup.clone(), pid: self.id().pid }
    }

    /// See [`Launcher::maps_own_memory`](crate::Launcher::maps_own_memory).
    pub fn maps_own_memory(&self) -> bool {
        self.kind().maps_own_memory()
    }

    pub fn kind(&self) -> Kind {
        match self.driver {
            Driver::Qemu(_) => Kind::Qemu,
            Driver::Firecracker(_) => Kind::Firecracker,
        }
    }

    /// Loads a snapshot's devices into a VMM that was launched with no kernel. The guest stays
    /// stopped. A VMM that maps its own memory maps a file if `as_file` is set, and otherwise uses
    /// userfaultfd.
    pub async fn load_devices(&mut self, state: &[u8], as_file: bool) -> Result<(), Error> {
        let load = async {
            match &mut self.driver {
                Driver::Qemu(monitor) => monitor.load_devices(state).await,
                Driver::Firecracker(api) => api.load(state, as_file).await,
            }
        };
        self.supervised.step(STEP_TIMEOUT, "load its devices", load).await
    }

    pub async fn resume(&mut self) -> Result<(), Error> {
        let resume = async {
            match &mut self.driver {
                Driver::Qemu(monitor) => monitor.cont().await,
                Driver::Firecracker(api) => api.resume().await,
            }
        };
        self.supervised.step(GUEST_STEP_TIMEOUT, "resume", resume).await
    }

    /// Returns once no processor runs and no disk request is in flight.
    pub async fn pause(&mut self) -> Result<(), Error> {
        let pid = self.id().pid;
        let pause = async {
            match &mut self.driver {
                Driver::Qemu(monitor) => monitor.stop().await,
                Driver::Firecracker(api) => api.pause(pid).await,
            }
        };
        self.supervised.step(GUEST_STEP_TIMEOUT, "stop", pause).await
    }

    /// Saves the devices of a paused VMM. A VMM that maps its own memory also writes out the pages
    /// that have changed.
    pub async fn save_devices(&mut self) -> Result<Vec<u8>, Error> {
        let save = async {
            match &mut self.driver {
                Driver::Qemu(monitor) => monitor.save_devices().await,
                Driver::Firecracker(api) => api.save().await,
            }
        };
        self.supervised.step(GUEST_STEP_TIMEOUT, "save its devices", save).await
    }

    /// Waits for the process or its guest to end, and says how it did. Safe to cancel.
    pub async fn ended(&mut self) -> Error {
        self.supervised.ended().await
    }

    pub fn set_output_listener(&self, listener: impl Fn(&[u8]) + Send + Sync + 'static) {
        self.supervised.console.set_listener(listener);
    }

    pub fn last_output(&self) -> String {
        self.supervised.console.tail()
    }

    pub fn kill(&self) {
        self.supervised.process.kill();
    }

    /// Kills the process, and waits for it and its jail to go.
    pub async fn destroy(self) {
        self.supervised.destroy().await;
    }

    pub fn has_ended(&self) -> bool {
        self.supervised.process.has_ended()
    }
}
