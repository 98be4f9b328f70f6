//! The processes of the pager's VMs. One that is let go is killed, since it may not end by itself.
//!
//! If the pager is killed, QEMU ends because its socket closes, and Firecracker because it is hung up
//! on. One that has been taken over, and stays, is ended by its worker.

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
    /// Returns the root of its jail. The pid is its own for as long as its worker waits for this.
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
