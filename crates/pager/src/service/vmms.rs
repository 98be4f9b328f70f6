//! The VMMs' processes. The pager kills the VMM of each VM that it closes, since a VMM may not end
//! by itself.
//!
//! If the pager is killed, QEMU ends because its socket closes, and Firecracker because it gets
//! SIGHUP through its lifeline ([`crate::fuse`]). A VMM that a guest has taken over, and that stays,
//! is ended by its worker.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;

use forkyard_rpc::pager::{Attach, VmId};
use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

/// Each VMM's pidfd.
#[derive(Default)]
pub struct Vmms(Mutex<HashMap<VmId, OwnedFd>>);

impl Vmms {
    /// Adds a VMM, and returns the root of its jail. The pid is the VMM's own for as long as the
    /// worker waits for this call.
    pub fn add(&self, Attach { vm, pid, .. }: Attach) -> io::Result<OwnedFd> {
        let pidfd = pidfd_open(Pid::from_raw(pid as i32).ok_or(Errno::SRCH)?, PidfdFlags::empty())?;
        self.0.lock().insert(vm, pidfd);
        Ok(File::open(format!("/proc/{pid}/root"))?.into())
    }

    pub fn kill(&self, vm: VmId) {
        if let Some(pidfd) = self.0.lock().remove(&vm) {
            _ = pidfd_send_signal(&pidfd, Signal::KILL);
        }
    }
}
