//! Stock Firecracker, under its own jailer and its own seccomp filters.
//!
//! The jailer drops Firecracker's privileges and gives it a root of its own. That root is a tmpfs
//! which is made here, with room for one capture, and into which the VM's folder in the pager is
//! bound.
//!
//! Firecracker has nothing that ties it to its pager, so it is told to read a file of the pager's
//! as it starts. That read fails, and ends it, if the pager has gone. Otherwise the pager learns
//! which process to hang up on, even if the worker dies before it can say.

mod api;
mod cpu;
mod host;
mod machine;
mod vcpus;

use std::io;
use std::path::Path;

pub use api::Api;
use forkyard_sys::IoContext;
use forkyard_sys::mapping::LIFELINE_FILE;
pub use host::Host;
use machine::{FIRST_REVISION, Machine};

use crate::jail::{CommandSetup, Limits, Root, open_to_all};
use crate::supervised::Started;
use crate::{Error, Jails, LaunchSpec, MAX_STATE_BYTES};

/// The jailer needs an id, to name a folder. No other jail sees that folder, so one id serves for
/// all.
const ID: &str = "vm";

pub const NEEDS_VMLINUX: &str =
    "Firecracker cannot boot a bzImage, so give `kernel` under `[image]` a vmlinux";

pub async fn launch(
    host: &Host,
    jails: &Jails,
    spec: LaunchSpec<'_>,
) -> Result<Started<Api>, Error> {
    let LaunchSpec { shape, .. } = &spec;
    let host = host.clone();
    let prepare = || -> io::Result<_> {
        open_to_all(spec.memory_socket)?;
        let [dir, socket] = [spec.dir, spec.memory_socket].map(std::path::absolute);
        // The jailer copies Firecracker's binary into the root.
        let size = shape.memory_bytes() + MAX_STATE_BYTES + host.binary.metadata()?.len();
        Ok((dir?, socket?, size))
    };
    let (dir, socket, size) = prepare().context("prepare to run Firecracker")?;
    let files = spec.files.to_owned();
    let boot = spec.boot.cloned();
    let populate = move |user: u32, setup: CommandSetup| {
        let within = Path::new(host.binary.file_name().unwrap_or_default()).join(ID).join("root");
        let root = Root::make(&dir, &within, size)?;
        root.bind_writable(&files, api::FILES)
            .and_then(|()| root.bind_read_only(&socket, api::MEMORY_SOCKET))?;
        if let Some(boot) = boot {
            root.bind_read_only(&boot.kernel, api::KERNEL)
                .and_then(|()| root.bind_read_only(&boot.initrd, api::INITRD))?;
        }
        // Firecracker logs SIGPIPE to the pipe that raised it. It then deadlocks in its logger, and
        // no longer runs its guest nor ends on SIGHUP.
        let mut command = setup.without_sigpipe()?.command(&host.jailer)?;
        let user = user.to_string();
        command.args(["--id", ID, "--uid", &user, "--gid", &user]);
        command.arg("--exec-file").arg(&host.binary).arg("--chroot-base-dir").arg(&dir);
        command.args(["--", "--api-sock", api::SOCKET, "--level", "Warn"]);
        // A pager of the first release has no such file, and ties a VMM when it is attached.
        if files.join(LIFELINE_FILE).try_exists()? {
            command.arg("--metadata").arg(Path::new(api::FILES).join(LIFELINE_FILE));
        }
        Ok(command)
    };
    // The changes that Firecracker writes out are a second copy of the memory, until the pager has
    // taken them.
    let (supervised, user) = jails.spawn(&spec, Limits::of(*shape, 2), populate).await?;
    let id = supervised.process.id;
    let ready = async {
        let tap = forkyard_sys::tap::persist(spec.tap, user).context("hand over the TAP")?;
        let mut api = Api::once_listening(id).await;
        let revision = spec.virtual_hardware.map_or(FIRST_REVISION, |it| it.revision);
        api.to_boot = spec.boot.map(|_| Machine { shape: spec.shape, revision, tap });
        Ok(api)
    };
    let (supervised, driver) = supervised.await_start(ready).await?;
    Ok(Started { supervised, driver, agent: None, user })
}
