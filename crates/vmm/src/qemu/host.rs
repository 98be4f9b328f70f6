//! What this host's QEMU can do, and so which snapshots it can restore.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use forkyard_model::{Accelerator, Compat};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;

use super::arguments;
use crate::launcher::{identify, parse_version};
use crate::processor::{digest, fingerprint};
use crate::{Error, doing};

const OLDEST: (u32, u32) = (7, 2);

/// Under a working KVM the probe takes about a second.
const PROBE_DEADLINE: Duration = Duration::from_secs(10);
/// One that is asked for by name may be a slow one, such as KVM in an emulated machine.
const DEADLINE_IF_NAMED: Duration = Duration::from_secs(120);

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

pub struct Program {
    binary: PathBuf,
    version: (u32, u32),
}

impl Program {
    pub async fn find(path: Option<&Path>) -> Result<Self, Error> {
        let usual = || which::which("qemu-system-x86_64").map_err(|_| Error::NoQemu);
        let (binary, text) =
            identify(&path.map_or_else(usual, |path| Ok(path.to_owned()))?).await?;
        let version = parse_version(&text, "version ").filter(|version| *version >= OLDEST);
        Ok(Self { binary, version: version.ok_or(Error::Version(text))? })
    }
}

impl Host {
    /// Uses KVM only if `kernel` boots under it: the device opens on hosts where guests then hang.
    pub async fn survey(
        Program { binary, version }: Program,
        wanted: Option<Accelerator>,
        kernel: &Path,
        cache: &Path,
    ) -> Result<Self, Error> {
        let processor = fingerprint()?;
        let system = rustix::system::uname();
        let has_kvm = Path::new("/dev/kvm").exists();
        let key = digest(format!("{processor} {:?} {version:?} {has_kvm}", system.release()));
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
            let deadline = if wanted.is_some() { DEADLINE_IF_NAMED } else { PROBE_DEADLINE };
            findings.kvm_boots = Some(has_kvm && host.boots(kernel, deadline).await?);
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

    async fn boots(&self, kernel: &Path, deadline: Duration) -> Result<bool, Error> {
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
        let booted = tokio::time::timeout(deadline, booted).await;
        _ = guest.kill().await;
        Ok(booted == Ok(Some(())))
    }

    /// What its jail must show: itself, and the libraries and firmware of the system and of the prefix
    /// that it is installed in.
    pub fn needs(&self) -> BTreeSet<PathBuf> {
        let prefixes =
            ["/", "/usr"].map(Path::new).into_iter().chain(self.binary.ancestors().nth(2));
        let folders = prefixes.flat_map(|it| ["lib", "lib64", "share"].map(|name| it.join(name)));
        let mut needs: BTreeSet<_> = folders.collect();
        needs.extend([self.binary.clone(), "/etc/ld.so.cache".into()]);
        let is_covered = |path: &&PathBuf| path.ancestors().skip(1).any(|it| needs.contains(it));
        needs.iter().filter(|path| !is_covered(path)).cloned().collect()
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

fn remember(findings: &Findings, dir: &Path, path: &Path) -> std::io::Result<()> {
    let file = tempfile::NamedTempFile::new_in(dir)?;
    serde_json::to_writer(&file, findings)?;
    file.persist(path)?;
    Ok(())
}
