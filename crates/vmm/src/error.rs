use std::io;
use std::path::{Path, PathBuf};

use forkyard_sys::SystemError;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("qemu-system-x86_64 is not on the PATH; install QEMU (Debian: qemu-system-x86)")]
    NoQemu,
    #[error("this QEMU is {0:?}, but 7.2 or later is needed; upgrade it")]
    Version(String),
    #[error("the VMM has just been replaced by another version, and the worker is starting again")]
    Replaced,
    #[error(
        "KVM does not work here: {0}. Check /dev/kvm, or for trusted code alone set `accelerator` \
         to tcg"
    )]
    NoKvm(String),
    #[error("`cpu_baseline` cannot be used: {0}")]
    Baseline(String),
    #[error("cannot run {}", path.display())]
    NoProgram { path: PathBuf, source: io::Error },
    #[error("Firecracker cannot be used: {0}")]
    NoFirecracker(String),
    #[error(
        "cannot make a cgroup for the VMMs; the cpu, memory and pids controllers must be mounted \
         under /sys/fs/cgroup, and be writable"
    )]
    NoCgroups(#[source] io::Error),
    #[error(transparent)]
    System(#[from] SystemError),
    #[error("the VMM did not {action}: {cause}")]
    Refused { action: &'static str, cause: String },
    #[error("the VMM ended while its worker was restarting")]
    Gone,
    #[error("the VMM ended ({status}); its last output was: {output}")]
    Ended { status: String, output: String },
}

/// `action` completes "the VMM did not ...".
pub fn refused<E: ToString>(action: &'static str) -> impl FnOnce(E) -> Error {
    move |cause| Error::Refused { action, cause: cause.to_string() }
}

/// Names the file in an error about it.
pub fn with_path<E: Into<io::Error>>(path: &Path) -> impl FnOnce(E) -> io::Error {
    move |error| {
        let error = error.into();
        io::Error::new(error.kind(), format!("{}: {error}", path.display()))
    }
}
