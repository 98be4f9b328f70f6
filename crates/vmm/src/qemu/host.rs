//! What this host's QEMU can do, and so which snapshots it can restore.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use forkyard_model::{Accelerator, Capabilities, Compat, Software, Version, VirtualHardware};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, BufReader};

use super::arguments;
use super::cpus::Cpus;
use super::probe::ProbeProcess;
use crate::Error;
use crate::fingerprint::{digest, fingerprint};
use crate::program::{identify, parse_version};

const OLDEST: Version = Version(7, 2);

/// A boot takes about a second, but the host may be busy, or itself emulated.
const BOOT_DEADLINE: Duration = Duration::from_secs(120);

/// What a kernel with no root disk prints once it has started everything else.
const BOOTED: &[u8] = b"Unable to mount root fs";

#[derive(Clone)]
pub struct Host {
    pub binary: PathBuf,
    pub version: Version,
    pub accelerator: Accelerator,
    pub tsc_khz: u64,
    pub capabilities: Arc<Capabilities>,
    /// A digest of the processor's model and flags.
    processor: String,
}

/// The facts about a host that take time to find out. They are cached for each processor, kernel
/// and QEMU.
#[derive(Serialize, Deserialize)]
struct ProbeResults {
    tsc_khz: u64,
    /// A digest of the last machine that booted under KVM. A failure is never remembered.
    booted: Option<String>,
}

pub struct Program {
    pub binary: PathBuf,
    pub version: Version,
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
    /// Accepts KVM only if `kernel` boots under it: the device opens on hosts where guests then
    /// hang.
    pub async fn probe(
        Program { binary, version }: Program,
        accelerator: Accelerator,
        baseline: Option<&str>,
        kernel: Option<&Path>,
        cache: &Path,
    ) -> Result<Self, Error> {
        let processor = fingerprint()?;
        let system = rustix::system::uname();
        let has_kvm = Path::new("/dev/kvm").exists();
        let Version(major, minor) = version;
        let key =
            digest(format!("{processor} {:?} ({major}, {minor}) {has_kvm}", system.release()));
        let path = cache.join(format!("probe-{key}.json"));

        let known = std::fs::read(&path).ok().and_then(|json| serde_json::from_slice(&json).ok());
        let mut results: ProbeResults = known
            .unwrap_or_else(|| ProbeResults { tsc_khz: forkyard_sys::tsc::khz(), booted: None });
        let tsc_khz = results.tsc_khz;
        let cpus = Cpus::probe(&binary, version, accelerator, baseline).await?;
        let capabilities = capabilities(cpus, version, accelerator, tsc_khz).into();
        let host = Self { binary, version, accelerator, tsc_khz, capabilities, processor };
        if let (Accelerator::Kvm, Some(kernel)) = (accelerator, kernel) {
            let machine = arguments::machine(&host, Some(&host.capabilities.boots), "");
            let booted = Some(digest(machine.join(" ")));
            if results.booted != booted {
                tracing::info!("checking that a guest boots under KVM");
                host.boot(machine, kernel).await?;
                results.booted = booted;
            }
        }
        // A full disk must not keep a worker from its sandboxes.
        if let Err(error) = remember(&results, cache, &path) {
            tracing::warn!(%error, "cannot remember what was found out about this host");
        }
        Ok(host)
    }

    async fn boot(&self, mut machine: Vec<String>, kernel: &Path) -> Result<(), Error> {
        let kernel = kernel.to_string_lossy();
        let parameters = arguments::kernel(self);
        machine.extend(["-m", "256", "-kernel", &kernel, "-append", &parameters].map(String::from));
        let (probe, _, console) = ProbeProcess::start(&self.binary, machine, Stdio::null())?;
        let booted = async {
            let mut lines = BufReader::new(console).split(b'\n');
            while !lines.next_segment().await.ok()??.windows(BOOTED.len()).any(|w| w == BOOTED) {}
            Some(())
        };
        let booted = tokio::time::timeout(BOOT_DEADLINE, booted).await;
        let said = probe.end().await;
        Err(Error::NoKvm(match booted {
            Ok(Some(())) => return Ok(()),
            Ok(None) => format!("QEMU ended before its guest had booted ({said})"),
            Err(_) => format!("QEMU's guest did not boot in {BOOT_DEADLINE:?} ({said})"),
        }))
    }

    /// The host's paths that QEMU's jail must contain: QEMU itself, and the libraries and firmware
    /// of the system and of the prefix that QEMU is installed in.
    pub fn needs(&self) -> BTreeSet<PathBuf> {
        let prefixes =
            ["/", "/usr"].map(Path::new).into_iter().chain(self.binary.ancestors().nth(2));
        let folders = prefixes.flat_map(|it| ["lib", "lib64", "share"].map(|name| it.join(name)));
        let mut needs: BTreeSet<_> = folders.collect();
        needs.extend([self.binary.clone(), "/etc/ld.so.cache".into()]);
        let is_covered = |path: &&PathBuf| path.ancestors().skip(1).any(|it| needs.contains(it));
        needs.iter().filter(|path| !is_covered(path)).cloned().collect()
    }

    /// The host's kind, by which snapshots that record no hardware are matched to it.
    pub fn compat(&self) -> Compat {
        let cpu_class = match self.accelerator {
            Accelerator::Kvm => format!("host-{}", self.processor),
            Accelerator::Tcg => format!("qemu64-{}mhz", rounded_mhz(self.tsc_khz)),
        };
        Compat {
            vmm: "qemu".to_owned(),
            vmm_version: format!("{}-r{}", self.version, arguments::FIRST_REVISION),
            accelerator: self.accelerator,
            cpu_class,
            needs: None,
        }
    }
}

fn capabilities(
    cpus: Cpus,
    version: Version,
    accelerator: Accelerator,
    tsc_khz: u64,
) -> Capabilities {
    let Cpus { mut all, mut boots, mut unrecorded } = cpus;
    for cpu in [&mut all, &mut boots, &mut unrecorded] {
        cpu.tsc_mhz = (accelerator == Accelerator::Tcg).then(|| rounded_mhz(tsc_khz));
    }
    let hardware = |cpu, revision, same_model_only| {
        Arc::new(VirtualHardware { machine: version, revision, cpu, same_model_only })
    };
    Capabilities {
        software: Software { vmm: version, kernel: None },
        oldest_vmm: OLDEST,
        cpu: all,
        boots: hardware(boots, arguments::REVISION, false),
        unrecorded: hardware(
            unrecorded,
            arguments::FIRST_REVISION,
            accelerator == Accelerator::Kvm,
        ),
    }
}

/// Rounds the rate of the host's counter to 50 MHz. An emulated guest keeps time by that counter,
/// at the rate that it booted with. The boundaries between steps avoid the round rates that
/// processors have.
fn rounded_mhz(tsc_khz: u64) -> u32 {
    ((tsc_khz / 1000 + 23) / 50 * 50) as u32
}

fn remember(results: &ProbeResults, dir: &Path, path: &Path) -> std::io::Result<()> {
    let file = tempfile::NamedTempFile::new_in(dir)?;
    serde_json::to_writer(&file, results)?;
    file.persist(path)?;
    Ok(())
}
