//! The VMM that a worker has chosen, and what it can restore.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use forkyard_model::{Accelerator, Capabilities, Compat};

use crate::program::ProgramFile;
use crate::vmm::Driver;
use crate::{Boot, Error, Jails, Kind, LaunchSpec, Launched, firecracker, qemu};

const CHECK_FOR_UPDATE_EVERY: Duration = Duration::from_secs(1);

/// A VMM that is installed on this host, in a supported version.
pub struct Installed(Program);

enum Program {
    Qemu(qemu::Program, Accelerator, Option<String>),
    Firecracker(firecracker::Host),
}

impl Installed {
    /// Finds QEMU at `path`, or else on `PATH`. With no baseline, guests get the host's processor.
    pub async fn qemu(
        path: Option<&Path>,
        accelerator: Accelerator,
        cpu_baseline: Option<String>,
    ) -> Result<Self, Error> {
        Ok(Self(Program::Qemu(qemu::Program::find(path).await?, accelerator, cpu_baseline)))
    }

    /// Finds Firecracker at `path`. The default jailer is the one beside Firecracker.
    pub async fn firecracker(path: &Path, jailer: Option<&Path>) -> Result<Self, Error> {
        Ok(Self(Program::Firecracker(firecracker::Host::probe(path, jailer).await?)))
    }

    /// Probes the VMM. This may boot `kernel` to see that KVM works, and remembers a success in
    /// `cache`. With no kernel, KVM is assumed to work.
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

    /// Chooses the form of the kernel that this host's VMM loads. `vmlinux` is `kernel` unpacked,
    /// if the image has that.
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

    /// Waits until the VMM's program is of another version than was probed. No launch works after
    /// that.
    pub async fn replaced(&self) {
        while !self.program.is_replaced().await {
            tokio::time::sleep(CHECK_FOR_UPDATE_EVERY).await;
        }
    }

    /// Launches a VMM whose guest is stopped, and whose memory has not been touched.
    pub async fn launch(&self, spec: LaunchSpec<'_>) -> Result<Launched, Error> {
        if self.program.is_replaced().await {
            return Err(Error::Replaced);
        }
        match &self.host {
            Host::Qemu(host, preload) => {
                let started = qemu::launch(host, preload, &self.jails, spec).await?;
                Ok(Launched::new(started, Driver::Qemu))
            }
            Host::Firecracker(host) => {
                let started = firecracker::launch(host, &self.jails, spec).await?;
                Ok(Launched::new(started, Driver::Firecracker))
            }
        }
    }
}
