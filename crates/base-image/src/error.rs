use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("building a template from packages needs root: run this with sudo")]
    NotRoot,
    #[error("`base` and the stock templates are built only on an amd64 host")]
    NotAmd64,
    #[error("in the settings of the guests' image, {0}")]
    Setting(&'static str),
    #[error("`{tool}` is not installed: install the package `{package}`")]
    MissingTool { tool: &'static str, package: &'static str },
    #[error(
        "Debian's archive keys are not at {}: install the package `debian-archive-keyring`, or name \
         the file in `keyring` under `[image]`, or in FORKYARD_DEBIAN_KEYRING", .0.display()
    )]
    NoKeyring(PathBuf),
    #[error("{} is not a kernel: give a bzImage or, for Firecracker, a vmlinux", .0.display())]
    NotAKernel(PathBuf),
    #[error(
        "apt has no working source for Debian {codename} main: \
         add one, and check that `apt-get update` succeeds. It said:\n{last_lines}"
    )]
    NoDebianSource { codename: String, last_lines: String },
    #[error("{what} failed ({status}). Its last lines:\n{last_lines}")]
    Tool { what: &'static str, status: ExitStatus, last_lines: String },
    #[error("cannot run {what}")]
    Spawn { what: &'static str, source: io::Error },
    #[error("{name} is {bytes} bytes, and a file in an initrd must be under 4 GiB")]
    TooLarge { name: String, bytes: usize },
    #[error("cannot {action} {}", path.display())]
    File { action: &'static str, path: PathBuf, source: io::Error },
}

/// Adds the action and the path to an I/O error.
pub(crate) fn cannot(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    let path = path.to_owned();
    move |source| Error::File { action, path, source }
}
