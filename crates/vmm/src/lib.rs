//! One virtual machine monitor, behind calls that say nothing of which one it is.
//!
//! A [`Launcher`] starts a [`Vmm`] with no guest yet. The VMM is given its devices as descriptors,
//! and a socket on which the pager takes over its memory. All that it saves and loads itself is the
//! state of its devices. Everything that is particular to QEMU stays in `qemu/`.
//!
//! A VMM ends with its pager, not with its worker. The next worker finds it by its [`ProcessId`] and
//! the sockets in its folder.

mod console;
mod process;
mod qemu;

use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};

use forkyard_model::Shape;
pub use process::ProcessId;
pub use qemu::{Adopted, Launcher, Vmm};

/// What a VMM is started with.
pub struct Hardware<'a> {
    pub shape: Shape,
    /// An empty folder of its own. The path must be short enough for a Unix socket.
    pub dir: &'a Path,
    /// Where the pager listens.
    pub memory_socket: &'a Path,
    pub disk: File,
    pub namespace: BorrowedFd<'a>,
    pub tap: BorrowedFd<'a>,
    /// Without it, the VMM waits for a snapshot.
    pub boot: Option<&'a Boot>,
}

pub struct Boot {
    pub kernel: PathBuf,
    pub initrd: PathBuf,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("qemu-system-x86_64 is not on the PATH; install QEMU (Debian: qemu-system-x86)")]
    NoQemu,
    #[error("this QEMU is {0:?}, but 7.2 or later is needed; upgrade it")]
    Version(String),
    #[error(
        "the accelerator is set to kvm, but a guest does not boot under it here; check /dev/kvm, \
         or use tcg"
    )]
    NoKvm,
    #[error("cannot {action}")]
    System { action: &'static str, source: io::Error },
    #[error("the VMM did not {action}: {cause}")]
    Refused { action: &'static str, cause: String },
    #[error("the VMM ended while its worker was restarting")]
    Gone,
    #[error("the VMM ended ({status}); its last output was: {output}")]
    Ended { status: String, output: String },
}

fn doing<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Error {
    move |source| Error::System { action, source: source.into() }
}
