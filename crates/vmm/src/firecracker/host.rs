//! The operator's Firecracker and its jailer, and so which snapshots this host can restore.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use forkyard_model::{Accelerator, Capabilities, Compat, Software, Version, VirtualHardware};

use super::cpu;
use super::machine::{FIRST_REVISION, REVISION};
use crate::Error;
use crate::fingerprint::fingerprint;
use crate::program::{first_line, identify, parse_version};

const OLDEST: Version = Version(1, 16);

const HUGE_PAGES: &str = "/sys/kernel/mm/transparent_hugepage/shmem_enabled";

#[derive(Clone)]
pub struct Host {
    pub binary: PathBuf,
    pub jailer: PathBuf,
    pub capabilities: Arc<Capabilities>,
    pub version: Version,
    processor: String,
}

impl Host {
    pub async fn probe(path: &Path, jailer: Option<&Path>) -> Result<Self, Error> {
        let refuse = |why: String| Err(Error::NoFirecracker(why));
        let (binary, text) = identify(path).await?;
        let Some(version) = parse_version(&text, "Firecracker v").filter(|it| *it >= OLDEST) else {
            let path = path.display();
            return refuse(format!("{path} is {text:?}, but {OLDEST} or later is needed"));
        };
        // A release names them `firecracker-vX-x86_64` and `jailer-vX-x86_64`.
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let suffix = name.strip_prefix("firecracker").unwrap_or_default();
        let beside = path.with_file_name(format!("jailer{suffix}"));
        let (jailer, text) = identify(jailer.unwrap_or(&beside)).await?;
        if parse_version(&text, "Jailer v") != Some(version) {
            return refuse(format!("{} is {text:?}; use its own jailer", jailer.display()));
        }
        let cpu = cpu::supported().map_err(|error| {
            Error::NoFirecracker(format!("it needs KVM, and /dev/kvm does not open: {error}"))
        })?;
        // A hole in Firecracker's file of changes means an unchanged page, and forced huge pages
        // would fill the holes.
        if std::fs::read_to_string(HUGE_PAGES).is_ok_and(|choice| choice.contains("[force]")) {
            return refuse(format!("{HUGE_PAGES} is `force`; choose any other"));
        }
        // A patch release has changed the format before, so the program's version does not tell.
        let text = first_line(&binary, "--snapshot-version").await?;
        let Some(format) = parse_version(&text, "v") else {
            return refuse(format!("it gives {text:?} for the version of its snapshots"));
        };
        let kernel = parse_version(&rustix::system::uname().release().to_string_lossy(), "");
        let hardware = |revision| {
            let cpu = cpu.clone();
            Arc::new(VirtualHardware { machine: format, revision, cpu, same_model_only: true })
        };
        let capabilities = Arc::new(Capabilities {
            software: Software { vmm: format, kernel },
            oldest_vmm: Version(format.0, 0),
            unrecorded: hardware(FIRST_REVISION),
            boots: hardware(REVISION),
            cpu,
        });
        Ok(Self { binary, jailer, capabilities, version, processor: fingerprint()? })
    }

    /// The host's kind, by which snapshots that record no hardware are matched to it.
    pub fn compat(&self) -> Compat {
        Compat {
            vmm: "firecracker".to_owned(),
            vmm_version: format!("{}-r{FIRST_REVISION}", self.version),
            accelerator: Accelerator::Kvm,
            cpu_class: format!("host-{}", self.processor),
            needs: None,
        }
    }
}
