//! What a VMM is kept in, so that a guest which takes it over has gained little.
//!
//! Each has a user of its own, a cgroup, its slot's network, a root that has only what it needs,
//! and is the only process in its PID namespace. Of these, only the cgroup outlasts the process.

mod cgroup;
mod root;
mod scheduling;
mod tree;

use std::fs::{File, Permissions};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command};

pub use cgroup::{Cgroup, Limits};
use forkyard_sys::IoContext;
pub use root::Root;
use rustix::fs::{Mode, OFlags};
pub use scheduling::{CpuWeight, Scheduling};
use tokio::net::unix::pipe::Receiver;
pub use tree::{Jails, clear_abandoned_jails};

use crate::console::Console;
use crate::process::Process;
use crate::supervised::Supervised;
use crate::{Error, LaunchSpec};

impl Jails {
    /// Starts the command that `populate` returns, in a new jail. Also returns the jail's user.
    ///
    /// `populate` is given that user, and must make the command drop root's privileges. It runs on
    /// a thread that is in the new namespaces, with the pager's mounts in view.
    pub(crate) async fn spawn(
        &self,
        spec: &LaunchSpec<'_>,
        limits: Limits,
        populate: impl FnOnce(u32, CommandSetup) -> io::Result<Command> + Send + 'static,
    ) -> Result<(Supervised, u32), Error> {
        let prepare = || -> io::Result<_> {
            let namespaces = (File::open(spec.mounts)?, spec.namespace.try_clone_to_owned()?);
            let (printed, output) = io::pipe()?;
            Ok((namespaces, Receiver::from_owned_fd(printed.into())?, output))
        };
        let ((mounts, network), printed, output) = prepare().context("prepare a jail")?;
        let weight = spec.weight;
        let start = move |user, cgroup: &Cgroup| -> io::Result<Child> {
            if weight != CpuWeight::FULL {
                cgroup.set_weight(weight)?;
            }
            let setup = CommandSetup {
                members: cgroup.members()?,
                null_device: File::open("/dev/null")?,
                output,
            };
            forkyard_sys::jail::isolate_thread(mounts.as_fd(), network.as_fd())?;
            rustix::process::umask(Mode::WGRP | Mode::WOTH);
            populate(user, setup)?.spawn()
        };
        let jails = self.clone();
        let (done, started) = tokio::sync::oneshot::channel();
        let work = move || {
            done.send(jails.add(limits).and_then(|(user, cgroup)| match start(user, &cgroup) {
                Ok(child) => Ok((child, user, cgroup)),
                Err(error) => {
                    cgroup.remove();
                    Err(error)
                }
            }))
        };
        let action = "start a VMM in its jail";
        std::thread::Builder::new().name("jailer".into()).spawn(work).context(action)?;
        let started = started.await.map_err(io::Error::other).flatten();
        let (child, user, cgroup) = started.context(action)?;
        let process = Process::of(child).context("watch a VMM")?;
        let console = Console::follow(printed);
        Ok((Supervised { process, console, cgroup, halted: Default::default() }, user))
    }
}

/// Lets any user open `path`. Use this only for a socket, or a folder of sockets, that only one
/// jail can see.
pub fn open_to_all(path: &Path) -> io::Result<()> {
    std::fs::set_permissions(path, Permissions::from_mode(0o777))
}

/// The files that are opened for a command before the host's files go out of view.
pub struct CommandSetup {
    members: Vec<File>,
    null_device: File,
    output: io::PipeWriter,
}

impl CommandSetup {
    /// Makes the command a reader of its own output, so that the pipe does not break while there is
    /// no worker. A write to a full pipe then fails, and does not block.
    pub fn without_sigpipe(self) -> io::Result<Self> {
        let path = format!("/proc/self/fd/{}", self.output.as_raw_fd());
        let flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC;
        Ok(Self { output: rustix::fs::open(path, flags, Mode::empty())?.into(), ..self })
    }

    pub fn command(self, program: impl AsRef<std::ffi::OsStr>) -> io::Result<Command> {
        let mut command = Command::new(program);
        // The worker's environment contains the store's credentials.
        command.env_clear().process_group(0);
        command.stdin(self.null_device).stdout(self.output.try_clone()?).stderr(self.output);
        forkyard_sys::jail::limit_on_spawn(&mut command, self.members);
        Ok(command)
    }
}

#[test]
fn a_command_can_outlive_the_reader_of_its_output() {
    let (printed, output) = io::pipe().unwrap();
    drop(printed);
    let null_device = File::open("/dev/null").unwrap();
    let setup = CommandSetup { members: Vec::new(), null_device, output };
    let mut command = setup.without_sigpipe().unwrap().command("/bin/echo").unwrap();
    assert!(command.status().unwrap().success());
}
