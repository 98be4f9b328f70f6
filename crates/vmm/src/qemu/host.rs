//! What this host's QEMU can do, and so which snapshots it can restore.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use forkyard_model::{Accelerator, Compat};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;

use super::arguments;
use crate::{Error, doing};

const OLDEST: (u32, u32) = (7, 2);

/// Under a working KVM the probe takes about a second.
const PROBE_DEADLINE: Duration = Duration::from_secs(10);

/// What a kernel with no root disk prints once it has started everything else.
const BOOTED: &[u8] = b"Unable to mount root fs";

#[derive(Clone)]
pub struct Host {
    pub binary: PathBuf,
    pub version: (u32, u32),
    pub accelerator: Accelerator,
    pub tsc_khz: u64,
    /// A digest of the processor's model and features.
    processor: String,
}

/// What takes time to find out. It is remembered for each processor, kernel and QEMU.
#[derive(Serialize, Deserialize)]
struct Findings {
    tsc_khz: u64,
    kvm_boots: Option<bool>,
}

pub async fn find_qemu() -> Result<(PathBuf, (u32, u32)), Error> {
    let binary = which::which("qemu-system-x86_64").map_err(|_| Error::NoQemu)?;
    let output =
        Command::new(&binary).arg("--version").output().await.map_err(doing("run QEMU"))?;
    let text = String::from_utf8_lossy(&output.stdout);
    let text = text.lines().next().unwrap_or_default();
    let version = parse_version(text).filter(|version| *version >= OLDEST);
    Ok((binary, version.ok_or_else(|| Error::Version(text.to_owned()))?))
}

fn parse_version(line: &str) -> Option<(u32, u32)> {
    let mut numbers = line.split_once("version ")?.1.split(['.', ' ']).map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}

impl Host {
    /// Uses KVM only if `kernel` boots under it: the device opens on hosts where guests then hang.
    pub async fn survey(
        wanted: Option<Accelerator>,
        kernel: &Path,
        cache: &Path,
    ) -> Result<Self, Error> {
        let (binary, version) = find_qemu().await?;
        let cpuinfo = std::fs::read_to_string("/proc/cpuinfo").map_err(doing("read cpuinfo"))?;
        let traits = cpuinfo.lines().take_while(|line| !line.is_empty());
        let traits = traits.filter(|line| line.starts_with("model") || line.starts_with("flags"));
        let processor = digest(&traits.collect::<String>());
        let system = rustix::system::uname();
        let has_kvm = Path::new("/dev/kvm").exists();
        let key = digest(&format!("{processor} {:?} {version:?} {has_kvm}", system.release()));
        let path = cache.join(format!("probe-{key}.json"));

        let known = std::fs::read(&path).ok().and_then(|json| serde_json::from_slice(&json).ok());
        let mut findings: Findings = known
            .unwrap_or_else(|| Findings { tsc_khz: forkyard_sys::tsc::khz(), kvm_boots: None });
        let tsc_khz = findings.tsc_khz;
        let mut host = Self { binary, version, accelerator: Accelerator::Kvm, tsc_khz, processor };
        // Asking for KVM by name overrules a remembered failure.
        let unsure = match wanted {
            Some(Accelerator::Tcg) => false,
            Some(Accelerator::Kvm) => findings.kvm_boots != Some(true),
            None => findings.kvm_boots.is_none(),
        };
        if unsure {
            tracing::info!("checking whether a guest boots under KVM");
            findings.kvm_boots = Some(has_kvm && host.boots(kernel).await?);
        }
        // A full disk must not keep a worker from its sandboxes.
        if let Err(error) = remember(&findings, cache, &path) {
            tracing::warn!(%error, "cannot remember the accelerator");
        }
        host.accelerator = match (wanted, findings.kvm_boots) {
            (Some(Accelerator::Kvm) | None, Some(true)) => Accelerator::Kvm,
            (Some(Accelerator::Kvm), _) => return Err(Error::NoKvm),
            _ => Accelerator::Tcg,
        };
        Ok(host)
    }

    async fn boots(&self, kernel: &Path) -> Result<bool, Error> {
        let mut command = Command::new(&self.binary);
        command.args(arguments::machine(self, "")).args(["-m", "256", "-kernel"]).arg(kernel);
        command.arg("-append").arg(arguments::kernel(self));
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
        forkyard_sys::namespace::die_with_parent(command.as_std_mut());
        let mut guest = command.kill_on_drop(true).spawn().map_err(doing("run QEMU"))?;
        let console = guest.stdout.take();
        let booted = async {
            let mut lines = BufReader::new(console?).split(b'\n');
            while !lines.next_segment().await.ok()??.windows(BOOTED.len()).any(|w| w == BOOTED) {}
            Some(())
        };
        let booted = tokio::time::timeout(PROBE_DEADLINE, booted).await;
        _ = guest.kill().await;
        Ok(booted == Ok(Some(())))
    }

    pub fn compat(&self) -> Compat {
        let cpu_class = match self.accelerator {
            Accelerator::Kvm => format!("host-{}", self.processor),
            // An emulated guest keeps time by the host's counter, at the rate that it booted with.
            // The classes' edges avoid the round rates that processors have.
            Accelerator::Tcg => format!("qemu64-{}mhz", (self.tsc_khz / 1000 + 23) / 50 * 50),
        };
        let (major, minor) = self.version;
        Compat {
            vmm: "qemu".to_owned(),
            vmm_version: format!("{major}.{minor}-r{}", arguments::HARDWARE_REVISION),
            accelerator: self.accelerator,
            cpu_class,
        }
    }
}

fn digest(text: &str) -> String {
    blake3::hash(text.as_bytes()).to_hex()[..16].to_owned()
}

fn remember(findings: &Findings, dir: &Path, path: &Path) -> std::io::Result<()> {
    let file = tempfile::NamedTempFile::new_in(dir)?;
    serde_json::to_writer(&file, findings)?;
    file.persist(path)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_read_as_qemu_prints_them() {
        let debian = "QEMU emulator version 7.2.22 (Debian 1:7.2+dfsg-7+deb12u18+b3)";
        assert_eq!(parse_version(debian), Some((7, 2)));
        assert_eq!(parse_version("QEMU emulator version 10.0.2"), Some((10, 0)));
        assert_eq!(parse_version("something else"), None);
    }
}
