//! A VMM's process, referred to by a pidfd. The process outlives this value, and the worker that
//! started it.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::process::Child;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde::{Deserialize, Serialize};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// Names one process until the host reboots, which a pid alone does not.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessId {
    pub pid: u32,
    /// When the process started, in clock ticks since the boot.
    started: u64,
}

impl ProcessId {
    fn of(pid: u32) -> io::Result<Self> {
        let stat = fs::read(format!("/proc/{pid}/stat"))?;
        let stat = String::from_utf8_lossy(&stat);
        let after_name = stat.rsplit_once(") ").map(|(_, fields)| fields);
        let started = after_name.and_then(|fields| fields.split(' ').nth(19)?.parse().ok());
        Ok(Self { pid, started: started.ok_or(io::ErrorKind::InvalidData)? })
    }
}

pub struct Process {
    pub id: ProcessId,
    pidfd: AsyncFd<OwnedFd>,
    /// Set if this worker is the process's parent. Only a parent learns how a process ended.
    child: Option<Child>,
}

impl Process {
    pub fn of(mut child: Child) -> io::Result<Self> {
        match Self::open(child.id()) {
            Ok(process) => Ok(Self { child: Some(child), ..process }),
            Err(error) => {
                _ = child.kill().and_then(|()| child.wait());
                Err(error)
            }
        }
    }

    pub fn find(id: ProcessId) -> io::Result<Self> {
        let found = Self::open(id.pid)?;
        if found.id == id && !found.has_ended() { Ok(found) } else { Err(Errno::SRCH.into()) }
    }

    /// The start time is read after the pidfd is opened, so that it cannot belong to an earlier
    /// process with the same pid.
    fn open(pid: u32) -> io::Result<Self> {
        let pidfd = pidfd_open(Pid::from_raw(pid as i32).ok_or(Errno::SRCH)?, PidfdFlags::empty())?;
        let pidfd = forkyard_sys::guest::register(pidfd, Interest::READABLE)?;
        Ok(Self { id: ProcessId::of(pid)?, pidfd, child: None })
    }

    /// Opens an entry of the process's folder in /proc, without blocking.
    pub fn entry(&self, name: &str) -> io::Result<File> {
        let path = format!("/proc/{}/{name}", self.id.pid);
        let file = File::options().read(true).custom_flags(OFlags::NONBLOCK.bits() as _).open(path);
        if self.has_ended() { Err(Errno::SRCH.into()) } else { file }
    }

    pub fn kill(&self) {
        _ = pidfd_send_signal(&self.pidfd, Signal::KILL);
    }

    pub fn has_ended(&self) -> bool {
        let mut ended = [PollFd::new(&self.pidfd, PollFlags::IN)];
        poll(&mut ended, Some(&Timespec::default())) == Ok(1)
    }

    /// Waits for the process to end, and says what is known of how. Safe to cancel and to repeat.
    pub async fn ended(&mut self) -> String {
        if self.pidfd.readable().await.is_err() {
            // The runtime is stopping, which does not mean that the process has ended.
            std::future::pending().await
        }
        let status = self.child.as_mut().and_then(|child| child.try_wait().ok()?);
        status.map_or_else(|| "it was killed, or crashed".to_owned(), |status| status.to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_process_is_found_by_its_id_and_not_by_its_pid_alone() {
        let child = std::process::Command::new("sleep").arg("600").spawn().unwrap();
        let mut own = Process::of(child).unwrap();
        assert!(Process::find(ProcessId { started: own.id.started - 1, ..own.id }).is_err());
        let mut found = Process::find(own.id).unwrap();
        found.kill();
        assert_eq!(found.ended().await, "it was killed, or crashed");
        assert!(Process::find(own.id).is_err());
        assert!(own.ended().await.contains("SIGKILL"));
    }
}
