//! The VMM that a worker has chosen, and what it can restore.

use std::path::{Path, PathBuf};

use forkyard_model::{Accelerator, Compat};

use crate::{Error, Hardware, Jails, Kind, Launched, firecracker, qemu};

/// A VMM that is on this host, in a version that will do.
pub struct Installed(Program);

enum Program {
    Qemu(qemu::Program, Option<Accelerator>),
    Firecracker(firecracker::Host),
}

impl Installed {
    /// With no path, it is the one on `PATH`. With no accelerator, KVM is used if a guest boots.
    pub async fn qemu(path: Option<&Path>, wanted: Option<Accelerator>) -> Result<Self, Error> {
        Ok(Self(Program::Qemu(qemu::Program::find(path).await?, wanted)))
    }

    /// With no path for the jailer, it is the one beside Firecracker.
    pub async fn firecracker(path: &Path, jailer: Option<&Path>) -> Result<Self, Error> {
        Ok(Self(Program::Firecracker(firecracker::Host::survey(path, jailer).await?)))
    }

    /// It may boot `kernel` to choose an accelerator, and remembers that in `cache`.
    pub async fn launcher(
        self,
        jails: Jails,
        kernel: &Path,
        cache: &Path,
        preload_library: &'static [u8],
    ) -> Result<Launcher, Error> {
        let host = match self.0 {
            Program::Qemu(program, wanted) => Host::Qemu(
                qemu::Host::survey(program, wanted, kernel, cache).await?,
                preload_library,
            ),
            Program::Firecracker(host) => Host::Firecracker(host),
        };
        Ok(Launcher { host, jails })
    }
}

pub struct Launcher {
    host: Host,
    pub jails: Jails,
}

enum Host {
    Qemu(qemu::Host, &'static [u8]),
    Firecracker(firecracker::Host),
}

impl Launcher {
    pub fn kind(&self) -> Kind {
        match self.host {
            Host::Qemu(..) => Kind::Qemu,
            Host::Firecracker(_) => Kind::Firecracker,
        }
    }

    pub fn compat(&self) -> Compat {
        match &self.host {
            Host::Qemu(host, _) => host.compat(),
            Host::Firecracker(host) => host.compat(),
        }
    }

    /// The VMM is stopped, and its memory has not been touched.
    pub async fn launch(&self, hardware: Hardware<'_>) -> Result<Launched, Error> {
        match &self.host {
            Host::Qemu(host, preload) => qemu::launch(host, preload, &self.jails, hardware).await,
            Host::Firecracker(host) => firecracker::launch(host, &self.jails, hardware).await,
        }
    }
}

/// A program's real path, and the first line that it prints of its version.
pub async fn identify(path: &Path) -> Result<(PathBuf, String), Error> {
    let failed = |source| Error::NoProgram { path: path.to_owned(), source };
    let program = path.canonicalize().map_err(failed)?;
    let output = tokio::process::Command::new(&program).arg("--version").output().await;
    let text = output.map_err(failed)?.stdout;
    Ok((program, String::from_utf8_lossy(&text).lines().next().unwrap_or_default().to_owned()))
}

/// The two numbers after `lead`.
pub fn parse_version(line: &str, lead: &str) -> Option<(u32, u32)> {
    let mut numbers = line.split_once(lead)?.1.split(['.', ' ']).map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}

#[test]
fn versions_are_read_as_they_are_printed() {
    let debian = "QEMU emulator version 7.2.22 (Debian 1:7.2+dfsg-7+deb12u18+b3)";
    assert_eq!(parse_version(debian, "version "), Some((7, 2)));
    assert_eq!(parse_version("QEMU emulator version 10.0.2", "version "), Some((10, 0)));
    assert_eq!(parse_version("Firecracker v1.17.0-dev", "Firecracker v"), Some((1, 17)));
    assert_eq!(parse_version("something else", "version "), None);
}
