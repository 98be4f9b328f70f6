//! The VMM that a worker has chosen, and what it can restore.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use forkyard_model::{Accelerator, Capabilities, Compat, Version};

use crate::program::ProgramFile;
use crate::{Boot, Error, Jails, Kind, LaunchSpec, Launched, firecracker, qemu};

const CHECK_FOR_UPDATE_EVERY: Duration = Duration::from_secs(1);

/// A VMM that is on this host, in a version that will do.
pub struct Installed(Program);

enum Program {
    Qemu(qemu::Program, Accelerator, Option<String>),
    Firecracker(firecracker::Host),
}

impl Installed {
    /// With no path, it is the one on `PATH`. With no baseline, guests get the host's processor.
    pub async fn qemu(
        path: Option<&Path>,
        accelerator: Accelerator,
        cpu_baseline: Option<String>,
    ) -> Result<Self, Error> {
        Ok(Self(Program::Qemu(qemu::Program::find(path).await?, accelerator, cpu_baseline)))
    }

    /// With no path for the jailer, it is the one beside Firecracker.
    pub async fn firecracker(path: &Path, jailer: Option<&Path>) -> Result<Self, Error> {
        Ok(Self(Program::Firecracker(firecracker::Host::probe(path, jailer).await?)))
    }

    /// It may boot `kernel` to see that KVM works, and remembers a success in `cache`. With none,
    /// KVM is taken to work.
    pub async fn launcher(
        self,
        jails: Jails,
        kernel: Option<&Path>,
        cache: &Path,
        preload_library: &'static [u8],
    ) -> Result<Launcher, Error> {
        let host = match self.0 {
            Program::Qemu(program, accelerator, baseline) => {
                let host =
                    qemu::Host::probe(program, accelerator, baseline.as_deref(), kernel, cache);
                Host::Qemu(host.await?, preload_library)
            }
            Program::Firecracker(host) => Host::Firecracker(host),
        };
        let program = match &host {
            Host::Qemu(host, _) => ProgramFile::new(&host.binary, host.version, "version "),
            Host::Firecracker(host) => {
                ProgramFile::new(&host.binary, host.version, "Firecracker v")
            }
        };
        Ok(Launcher { host, program, jails })
    }
}

/// The image has no kernel that this host's VMM can load. The text says what to configure.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct UnbootableKernel(&'static str);

/// Launches the VMMs of one host, and says what they can do.
pub struct Launcher {
    host: Host,
    program: ProgramFile,
    pub jails: Jails,
}

enum Host {
    Qemu(qemu::Host, &'static [u8]),
    Firecracker(firecracker::Host),
}

impl Launcher {
    fn kind(&self) -> Kind {
        match self.host {
            Host::Qemu(..) => Kind::Qemu,
            Host::Firecracker(_) => Kind::Firecracker,
        }
    }

    /// Whether this host's VMMs map their guests' memory themselves, and write out what has changed
    /// at each capture. Otherwise the pager maps the memory, and finds the changes.
    pub fn maps_own_memory(&self) -> bool {
        self.kind().maps_own_memory()
    }

    /// Chooses the form of the kernel that this host's VMM loads. `vmlinux` is `kernel` unpacked, if
    /// the image has that.
    pub fn boot(
        &self,
        kernel: PathBuf,
        vmlinux: Option<PathBuf>,
        initrd: PathBuf,
    ) -> Result<Boot, UnbootableKernel> {
        let kernel = match self.host {
            Host::Qemu(..) => kernel,
            Host::Firecracker(_) => vmlinux.ok_or(UnbootableKernel(firecracker::NEEDS_VMLINUX))?,
        };
        Ok(Boot { kernel, initrd })
    }

    pub fn compat(&self) -> Compat {
        match &self.host {
            Host::Qemu(host, _) => host.compat(),
            Host::Firecracker(host) => host.compat(),
        }
    }

    pub fn capabilities(&self) -> &Arc<Capabilities> {
        match &self.host {
            Host::Qemu(host, _) => &host.capabilities,
            Host::Firecracker(host) => &host.capabilities,
        }
    }

    /// Waits until the program is of another version than was surveyed. No launch works after that.
    pub async fn replaced(&self) {
        while !self.program.is_replaced().await {
            tokio::time::sleep(CHECK_FOR_UPDATE_EVERY).await;
        }
    }

    /// The VMM is stopped, and its memory has not been touched.
    pub async fn launch(&self, hardware: LaunchSpec<'_>) -> Result<Launched, Error> {
        if self.program.is_replaced().await {
            return Err(Error::Replaced);
        }
        match &self.host {
            Host::Qemu(host, preload) => qemu::launch(host, preload, &self.jails, hardware).await,
            Host::Firecracker(host) => firecracker::launch(host, &self.jails, hardware).await,
        }
    }
}

/// A program's real path, and the first line that it prints of its version.
pub async fn identify(path: &Path) -> Result<(PathBuf, String), Error> {
    let program = path.canonicalize();
    let program = program.map_err(|source| Error::NoProgram { path: path.to_owned(), source })?;
    let version = first_line(&program, "--version").await?;
    Ok((program, version))
}

pub async fn first_line(program: &Path, option: &str) -> Result<String, Error> {
    let output = tokio::process::Command::new(program).arg(option).output().await;
    let output = output.map_err(|source| Error::NoProgram { path: program.to_owned(), source })?;
    Ok(String::from_utf8_lossy(&output.stdout).lines().next().unwrap_or_default().to_owned())
}

/// The two numbers after `prefix`.
pub fn parse_version(line: &str, prefix: &str) -> Option<Version> {
    let mut numbers =
        line.split_once(prefix)?.1.split(|c: char| !c.is_ascii_digit()).map(str::parse);
    Some(Version(numbers.next()?.ok()?, numbers.next()?.ok()?))
}

#[test]
fn versions_are_read_as_they_are_printed() {
    let debian = "QEMU emulator version 7.2.22 (Debian 1:7.2+dfsg-7+deb12u18+b3)";
    assert_eq!(parse_version(debian, "version "), Some(Version(7, 2)));
    assert_eq!(parse_version("QEMU emulator version 10.0.2", "version "), Some(Version(10, 0)));
    assert_eq!(parse_version("Firecracker v1.17.0-dev", "Firecracker v"), Some(Version(1, 17)));
    assert_eq!(parse_version("v10.0.0", "v"), Some(Version(10, 0)));
    assert_eq!(parse_version("6.12.47+deb13-amd64", ""), Some(Version(6, 12)));
    assert_eq!(parse_version("6.16-amd64", ""), Some(Version(6, 16)));
    assert_eq!(parse_version("something else", "version "), None);
}
