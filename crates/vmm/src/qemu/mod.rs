//! QEMU's `microvm` machine, with the preload library inside it to hand its memory to the pager.

mod arguments;
mod host;
mod monitor;

use std::fs::File;
use std::io::Write;
use std::os::unix::net::{UnixListener, UnixStream as StdUnixStream};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use forkyard_model::{Accelerator, Compat};
use forkyard_sys::descriptor::inherit;
use forkyard_sys::mapping::{PLACEHOLDER, SOCKET_VARIABLE};
use host::Host;
use monitor::Monitor;
use qapi::qmp::RunState;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use tokio::net::UnixStream;
use tokio::net::unix::pipe::Receiver;
use tokio::sync::SetOnce;
use tokio::time::timeout;

use crate::console::Console;
use crate::process::{Process, ProcessId};
use crate::{Error, Hardware, doing};

/// For any one step. Each takes milliseconds on a host that is not overloaded.
const PATIENCE: Duration = Duration::from_secs(120);

/// For a step that waits for a running guest's faults and disk reads. It outlasts the pager's own
/// wait for a store that is down, since giving up loses the guest.
const PATIENCE_WITH_A_GUEST: Duration = Duration::from_secs(20 * 60);

/// How long a VMM that has failed a step gets to end, so that its own words can be the reason.
const LAST_WORDS: Duration = Duration::from_millis(500);

/// In the VMM's folder.
const MONITOR_SOCKET: &str = "monitor.sock";
const AGENT_SOCKET: &str = "agent.sock";

pub struct Launcher {
    host: Host,
    preload: File,
}

impl Launcher {
    /// Says early, and without a kernel to try, whether there is a VMM at all.
    pub async fn check_installed() -> Result<(), Error> {
        host::find_qemu().await.map(drop)
    }

    /// With no accelerator named, it boots `kernel` to choose one, and remembers that in `cache`.
    pub async fn new(
        accelerator: Option<Accelerator>,
        kernel: &Path,
        cache: &Path,
        preload_library: &[u8],
    ) -> Result<Self, Error> {
        let host = Host::survey(accelerator, kernel, cache).await?;
        let sealed = || -> std::io::Result<File> {
            let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
            let mut file = File::from(memfd_create("forkyard-preload", flags)?);
            file.write_all(preload_library)?;
            fcntl_add_seals(&file, SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK)?;
            Ok(file)
        };
        Ok(Self { host, preload: sealed().map_err(doing("unpack the preload library"))? })
    }

    pub fn compat(&self) -> Compat {
        self.host.compat()
    }

    /// Returns a stopped VMM whose memory has not been touched, and the line to its guest's agent.
    pub async fn launch(&self, hardware: Hardware<'_>) -> Result<(Vmm, UnixStream), Error> {
        let (dir, boots) = (hardware.dir, hardware.boot.is_some());
        let (mut command, ends) = self.command(hardware).map_err(doing("prepare to run QEMU"))?;
        // A fork with hooks is slow enough to stall a thread of the runtime.
        let child = tokio::task::spawn_blocking(move || command.spawn()).await;
        let child = child.map_err(doing("run QEMU"))?.map_err(doing("run QEMU"))?;
        let process = Process::of(child).map_err(doing("watch QEMU"))?;
        let halted = Arc::<SetOnce<()>>::default();
        let mut qemu = Qemu { process, console: ends.console, halted: halted.clone() };
        let start = async {
            let mut monitor = Monitor::open(ends.monitor, dir, halted).await?;
            monitor.configure().await?;
            if !boots {
                monitor.expect_devices().await?;
            }
            Ok(monitor)
        };
        match qemu.step("start", start).await {
            Ok(monitor) => Ok((Vmm { qemu, monitor }, ends.agent)),
            Err(error) => {
                qemu.dispose().await;
                Err(error)
            }
        }
    }

    fn command(&self, hardware: Hardware) -> std::io::Result<(Command, Ends)> {
        File::create(hardware.dir.join(PLACEHOLDER))?.set_len(hardware.shape.memory_bytes())?;
        // The path is relative to the worker's folder, which QEMU does not work in.
        std::fs::hard_link(hardware.memory_socket, hardware.dir.join("memory.sock"))?;

        let mut command = Command::new(&self.host.binary);
        let plain = &mut command;
        let mut line = |name| -> std::io::Result<_> {
            let theirs = UnixListener::bind(hardware.dir.join(name))?;
            let ours = StdUnixStream::connect(hardware.dir.join(name))?;
            ours.set_nonblocking(true)?;
            Ok((UnixStream::from_std(ours)?, inherit(plain, theirs)?))
        };
        let (monitor, monitor_fd) = line(MONITOR_SOCKET)?;
        let (agent, agent_fd) = line(AGENT_SOCKET)?;
        let descriptors = arguments::Descriptors {
            monitor: monitor_fd,
            agent: agent_fd,
            disk: inherit(plain, &hardware.disk)?,
            tap: inherit(plain, hardware.tap)?,
        };
        let preload = format!("/proc/self/fd/{}", inherit(plain, &self.preload)?);
        forkyard_sys::namespace::enter_on_spawn(plain, hardware.namespace)?;

        command.args(arguments::sandbox(&self.host, hardware.shape, &descriptors));
        match hardware.boot {
            None => command.args(["-incoming", "defer"]),
            Some(boot) => (command.arg("-kernel").arg(&boot.kernel))
                .arg("-initrd")
                .arg(&boot.initrd)
                .arg("-append")
                .arg(arguments::kernel(&self.host)),
        };
        // The worker's environment holds the store's credentials.
        command.env_clear().env("LD_PRELOAD", preload).env(SOCKET_VARIABLE, "memory.sock");
        let (printed, output) = std::io::pipe()?;
        command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output);
        command.current_dir(hardware.dir).process_group(0);
        let printed = Receiver::from_owned_fd(printed.into())?;
        Ok((command, Ends { monitor, agent, console: Console::follow(printed) }))
    }
}

/// The worker's ends of what QEMU inherits.
struct Ends {
    monitor: UnixStream,
    agent: UnixStream,
    console: Console,
}

/// A VMM that an earlier worker launched.
pub struct Adopted {
    pub vmm: Vmm,
    pub agent: UnixStream,
    /// Its network namespace.
    pub namespace: File,
    pub is_running: bool,
}

/// End it with [`Vmm::dispose`]. After a call is cancelled, that is all that is left.
pub struct Vmm {
    qemu: Qemu,
    monitor: Monitor,
}

impl Vmm {
    /// Takes over the VMM that was launched in `dir`, at whatever step its worker left it.
    pub async fn adopt(id: ProcessId, dir: &Path) -> Result<Adopted, Error> {
        let open = || -> std::io::Result<_> {
            let process = Process::find(id)?;
            Ok((Receiver::from_file(process.entry("fd/1")?)?, process.entry("ns/net")?, process))
        };
        let (printed, namespace, process) = open().map_err(|error| match Process::find(id) {
            Ok(_) => doing("adopt a VMM")(error),
            Err(_) => Error::Gone,
        })?;
        let halted = Arc::<SetOnce<()>>::default();
        let mut qemu = Qemu { process, console: Console::follow(printed), halted: halted.clone() };
        let connect =
            async |name| UnixStream::connect(dir.join(name)).await.map_err(doing("reach a VMM"));
        let attempt = || async {
            let mut monitor =
                Monitor::open(connect(MONITOR_SOCKET).await?, dir, halted.clone()).await?;
            let state = monitor.recover().await?;
            Ok((monitor, state, connect(AGENT_SOCKET).await?))
        };
        // The answer to the earlier worker's last command can arrive on a new connection, and spoil it.
        let attempts = attempt.retry(ConstantBuilder::new().with_delay(Duration::from_millis(100)));
        let (monitor, state, agent) =
            qemu.step_within(PATIENCE_WITH_A_GUEST, "answer", attempts).await?;
        if state == RunState::shutdown {
            _ = halted.set(());
        }
        let is_running = matches!(state, RunState::running | RunState::shutdown);
        Ok(Adopted { vmm: Self { qemu, monitor }, agent, namespace, is_running })
    }

    pub fn id(&self) -> ProcessId {
        self.qemu.process.id
    }

    /// For a VMM that was launched with no kernel. It stays stopped.
    pub async fn load_devices(&mut self, state: &[u8]) -> Result<(), Error> {
        self.qemu.step("load its devices", self.monitor.load_devices(state)).await
    }

    pub async fn resume(&mut self) -> Result<(), Error> {
        self.qemu.step_within(PATIENCE_WITH_A_GUEST, "resume", self.monitor.cont()).await
    }

    /// Returns once no processor runs and no disk request is in flight.
    pub async fn pause(&mut self) -> Result<(), Error> {
        self.qemu.step_within(PATIENCE_WITH_A_GUEST, "stop", self.monitor.stop()).await
    }

    /// For a VMM that is paused.
    pub async fn save_devices(&mut self) -> Result<Vec<u8>, Error> {
        self.qemu
            .step_within(PATIENCE_WITH_A_GUEST, "save its devices", self.monitor.save_devices())
            .await
    }

    /// Waits for the process or its guest to end, and says how it did. Safe to cancel.
    pub async fn ended(&mut self) -> Error {
        self.qemu.ended().await
    }

    pub fn last_output(&self) -> String {
        self.qemu.console.tail()
    }

    pub fn kill(&self) {
        self.qemu.process.kill();
    }

    /// Kills the process, and waits for it to go.
    pub async fn dispose(self) {
        self.qemu.dispose().await;
    }

    pub fn has_ended(&self) -> bool {
        self.qemu.process.has_ended()
    }
}

struct Qemu {
    process: Process,
    console: Console,
    halted: Arc<SetOnce<()>>,
}

impl Qemu {
    async fn dispose(mut self) {
        self.process.kill();
        self.process.ended().await;
    }

    async fn step<T>(
        &mut self,
        action: &'static str,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        self.step_within(PATIENCE, action, work).await
    }

    async fn step_within<T>(
        &mut self,
        patience: Duration,
        action: &'static str,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        tokio::select! {
            done = timeout(patience, work) => match done {
                Ok(Ok(value)) => Ok(value),
                Ok(Err(error)) => Err(timeout(LAST_WORDS, self.ended()).await.unwrap_or(error)),
                Err(_) => {
                    // Its monitor is in an unknown state now.
                    self.process.kill();
                    Err(Error::Refused { action, cause: format!("no answer in {patience:?}") })
                }
            },
            ended = self.ended() => Err(ended),
        }
    }

    async fn ended(&mut self) -> Error {
        let status = tokio::select! {
            status = self.process.ended() => status,
            _ = self.halted.wait() => "its guest shut down or reset".to_owned(),
        };
        _ = timeout(LAST_WORDS, self.console.drained()).await;
        Error::Ended { status, output: self.console.tail() }
    }
}
