//! One virtual machine monitor, behind calls that say nothing of which one it is.
//!
//! A [`Launcher`] starts a [`Vmm`] in a jail, with no guest yet. The pager serves its disk and its
//! memory, so all that it saves and loads for the worker is the state of its devices. What is
//! particular to one VMM stays in `qemu/` or `firecracker/`.
//!
//! A VMM ends with its pager, not with its worker. The next worker finds it by its [`ProcessId`]
//! and its sockets.

mod console;
mod error;
mod fingerprint;
mod firecracker;
mod jail;
mod launcher;
mod process;
mod program;
mod qemu;
mod supervised;
mod vmm;

use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

pub use error::Error;
use error::{refused, with_path};
use forkyard_model::{Shape, VirtualHardware};
pub use jail::{CpuWeight, Jails, Scheduling, clear_abandoned_jails};
pub use launcher::{Installed, Launcher, UnbootableKernel};
pub use process::ProcessId;
use serde::{Deserialize, Serialize};
pub use vmm::{Adopted, Launched, Vmm};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Qemu,
    Firecracker,
}

impl Kind {
    fn maps_own_memory(self) -> bool {
        match self {
            Self::Qemu => false,
            Self::Firecracker => true,
        }
    }
}

/// What a VMM is launched with.
pub struct LaunchSpec<'a> {
    pub shape: Shape,
    pub weight: CpuWeight,
    /// The devices and processor to build. With `None`, the guest gets this host's default for
    /// snapshots that record no hardware. Firecracker needs this only to boot, since it finds a
    /// restored guest's machine in its saved state.
    pub virtual_hardware: Option<&'a VirtualHardware>,
    /// An empty folder for this VMM alone. The path must be short enough for a Unix socket.
    pub dir: &'a Path,
    /// Where the pager listens.
    pub memory_socket: &'a Path,
    /// The pager's mount namespace, and in it the folder that has the VM's disk.
    pub mounts: &'a Path,
    pub files: &'a Path,
    pub namespace: BorrowedFd<'a>,
    pub tap: OwnedFd,
    /// The files to boot from. With `None`, the VMM waits for a snapshot.
    pub boot: Option<&'a Boot>,
}

/// The files that a guest boots from, in the form that its VMM loads. [`Launcher::boot`] makes one.
#[derive(Clone)]
pub struct Boot {
    kernel: PathBuf,
    initrd: PathBuf,
}

/// The most device state that is accepted from a VMM. A microVM's is about 300 KB.
const MAX_STATE_BYTES: u64 = 32 << 20;
