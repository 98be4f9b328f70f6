//! The VMMs' processes. The pager kills the VMM of each VM that it closes, since a VMM may not end
//! by itself.
//!
//! If the pager is killed, QEMU ends because its socket closes, and Firecracker because it gets
//! SIGHUP. A VMM that a guest has taken over, and that stays, is ended by its worker.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;

use forkyard_rpc::pager::{Attach, VmId};
use forkyard_sys::jail::hang_up_on_close;
use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

#[derive(Default)]
pub struct Vmms(Mutex<HashMap<VmId, Vmm>>);

struct Vmm {
    pidfd: OwnedFd,
    _lifeline: Option<[OwnedFd; 2]>,
}

impl Vmms {
    /// Adds a VMM, and returns the root of its jail. The pid is the VMM's own for as long as the
    /// worker waits for this call.
    pub fn add(&self, Attach { vm, pid, external, .. }: Attach) -> io::Result<OwnedFd> {
        let pidfd = pidfd_open(Pid::from_raw(pid as i32).ok_or(Errno::SRCH)?, PidfdFlags::empty())?;
        let _lifeline = external.then(|| hang_up_on_close(pid as i32)).transpose()?;
        self.0.lock().insert(vm, Vmm { pidfd, _lifeline });
        Ok(File::open(format!("/proc/{pid}/root"))?.into())
    }

    pub fn kill(&self, vm: VmId) {
        if let Some(vmm) = self.0.lock().remove(&vm) {
            _ = pidfd_send_signal(&vmm.pidfd, Signal::KILL);
        }
    }
}
