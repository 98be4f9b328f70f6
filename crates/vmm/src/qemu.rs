//! QEMU's `microvm` machine, with the preload library inside it to hand its memory to the pager.
//!
//! QEMU can write to nothing in its jail but a placeholder for that memory. It inherits its disk,
//! its TAP and its listening sockets as descriptors.

mod arguments;
mod cpus;
mod filter;
mod host;
mod monitor;
mod probe;

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::fchown;
use std::os::unix::net::{UnixListener, UnixStream as StdUnixStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use forkyard_model::{Accelerator, Shape, VirtualHardware};
use forkyard_sys::IoContext;
use forkyard_sys::descriptor::inherit;
use forkyard_sys::mapping::{DISK_FILE, PLACEHOLDER, SOCKET_VARIABLE};
pub use host::{Host, Program};
pub use monitor::Monitor;
use qapi::qmp::RunState;
use tokio::net::UnixStream;

use crate::jail::{CommandSetup, Limits, Root, open_to_all};
use crate::supervised::{Halted, Started};
use crate::{Boot, Error, Jails, LaunchSpec};

/// These sockets are in the VMM's folder, where QEMU cannot see them.
const MONITOR_SOCKET: &str = "monitor.sock";
const AGENT_SOCKET: &str = "agent.sock";

/// The part of the VMM's folder that QEMU sees, under the same name, and cannot change.
const VISIBLE_FOLDER: &str = "run";
const MEMORY_SOCKET: &str = "run/memory.sock";

const PRELOAD: &str = "/preload.so";

/// The space in the jail's root besides the preload library. QEMU writes little or nothing to the
/// placeholder before the pager's mappings replace it.
const ROOM_BYTES: u64 = 4 << 20;

pub async fn launch(
    host: &Host,
    preload: &'static [u8],
    jails: &Jails,
    spec: LaunchSpec<'_>,
) -> Result<Started<Monitor>, Error> {
    let dir = spec.dir;
    let prepare = || -> io::Result<_> {
        fs::create_dir(dir.join(VISIBLE_FOLDER))
            .and_then(|()| open_to_all(&dir.join(VISIBLE_FOLDER)))?;
        fs::hard_link(spec.memory_socket, dir.join(MEMORY_SOCKET))?;
        open_to_all(spec.memory_socket)?;
        let line = |name| -> io::Result<_> {
            let theirs = UnixListener::bind(dir.join(name))?;
            let ours = StdUnixStream::connect(dir.join(name))?;
            ours.set_nonblocking(true)?;
            Ok((UnixStream::from_std(ours)?, theirs))
        };
        let (our_monitor, monitor) = line(MONITOR_SOCKET)?;
        let (our_agent, agent) = line(AGENT_SOCKET)?;
        let (our_state, state) = UnixStream::pair()?;
        let contents = JailContents {
            host: host.clone(),
            preload,
            shape: spec.shape,
            hardware: spec.virtual_hardware.cloned(),
            boot: spec.boot.cloned(),
            dir: std::path::absolute(dir)?,
            disk: spec.files.join(DISK_FILE),
            tap: spec.tap.try_clone()?,
            state: state.into_std()?.into(),
            monitor,
            agent,
        };
        Ok((contents, our_monitor, our_agent, our_state))
    };
    let (contents, monitor, agent, state) = prepare().context("prepare to run QEMU")?;
    let (number, inherited) = tokio::sync::oneshot::channel();
    let populate = move |user, setup| {
        let (command, state) = contents.populate(user, setup)?;
        _ = number.send(state);
        Ok(command)
    };
    let (supervised, user) = jails.spawn(&spec, Limits::of(spec.shape, 1), populate).await?;
    let halted = supervised.halted.clone();
    let ready = async {
        let mut monitor = Monitor::open(monitor, dir, halted).await?;
        monitor.configure().await?;
        if let (None, Ok(theirs)) = (spec.boot, inherited.await) {
            monitor.expect_devices(state, theirs).await?;
        }
        Ok(monitor)
    };
    let (supervised, driver) = supervised.await_start(ready).await?;
    // The last close of a TAP is slow, and QEMU may have gone already.
    tokio::task::spawn_blocking(move || drop(spec.tap));
    Ok(Started { supervised, driver, agent: Some(agent), user })
}

/// All that goes into one jail.
struct JailContents {
    host: Host,
    preload: &'static [u8],
    shape: Shape,
    hardware: Option<VirtualHardware>,
    boot: Option<Boot>,
    dir: PathBuf,
    disk: PathBuf,
    tap: OwnedFd,
    /// The socket through which QEMU receives a snapshot's devices.
    state: OwnedFd,
    monitor: UnixListener,
    agent: UnixListener,
}

impl JailContents {
    /// Fills the jail's root and enters it. Returns QEMU's command, and the descriptor number that
    /// `state` will have in QEMU.
    fn populate(self, user: u32, setup: CommandSetup) -> io::Result<(Command, i32)> {
        let Self { host, shape, dir, .. } = &self;
        let mut command = setup.command(&host.binary)?;
        let descriptors = arguments::Descriptors {
            monitor: inherit(&mut command, &self.monitor)?,
            agent: inherit(&mut command, &self.agent)?,
            disk: inherit(&mut command, File::options().read(true).write(true).open(&self.disk)?)?,
            tap: inherit(&mut command, &self.tap)?,
        };
        let state = inherit(&mut command, &self.state)?;
        command.args(arguments::sandbox(host, self.hardware.as_ref(), *shape, &descriptors));
        command.env("LD_PRELOAD", PRELOAD).env(SOCKET_VARIABLE, MEMORY_SOCKET);

        let place = dir.join("root");
        fs::create_dir(&place)?;
        let root = Root::make(&place, "".as_ref(), self.preload.len() as u64 + ROOM_BYTES)?;
        host.needs().iter().try_for_each(|path| root.bind_if_present(path))?;
        root.bind_read_only(&dir.join(VISIBLE_FOLDER), VISIBLE_FOLDER)?;
        fs::write(root.place(PRELOAD)?, self.preload)?;
        let placeholder = File::create(root.place(PLACEHOLDER)?)?;
        placeholder.set_len(shape.memory_bytes())?;
        fchown(placeholder, Some(user), Some(user))?;
        if host.accelerator == Accelerator::Kvm {
            root.add_device("/dev/kvm", user)?;
        }
        match &self.boot {
            None => command.args(["-incoming", "defer"]),
            Some(boot) => {
                root.bind_read_only(&boot.kernel, "kernel")
                    .and_then(|()| root.bind_read_only(&boot.initrd, "initrd"))?;
                command.args(["-kernel", "kernel", "-initrd", "initrd", "-append"]);
                command.arg(arguments::kernel(host))
            }
        };
        root.enter()?;
        forkyard_sys::jail::demote_on_spawn(&mut command, user, &filter::FILTER);
        Ok((command, state))
    }
}

/// Connects to a QEMU that an earlier worker launched in `dir`, and says whether its guest runs.
pub async fn recover(dir: &Path, halted: Halted) -> Result<(Monitor, UnixStream, bool), Error> {
    let connect = async |name| UnixStream::connect(dir.join(name)).await.context("reach a VMM");
    let attempt = || async {
        let mut monitor =
            Monitor::open(connect(MONITOR_SOCKET).await?, dir, halted.clone()).await?;
        let state = monitor.recover().await?;
        Ok::<_, Error>((monitor, state, connect(AGENT_SOCKET).await?))
    };
    // The answer to the earlier worker's last command can arrive on a new connection, and spoil it.
    let again = ConstantBuilder::new().with_delay(Duration::from_millis(100));
    let (monitor, state, agent) = attempt.retry(again).await?;
    if let Some(cause) = monitor::cause_of_halt(state) {
        _ = halted.set(cause);
    }
    // A guest that has halted is reported as running. It is then not resumed, and its run ends with
    // the cause.
    Ok((monitor, agent, state == RunState::running || halted.initialized()))
}
