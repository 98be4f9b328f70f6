//! The operator's Firecracker and its jailer, and so which snapshots this host can restore.

use std::fs::File;
use std::path::{Path, PathBuf};

use forkyard_model::{Accelerator, Compat};

use super::api::HARDWARE_REVISION;
use crate::Error;
use crate::launcher::{identify, parse_version};
use crate::processor::fingerprint;

const OLDEST: (u32, u32) = (1, 16);

const HUGE_PAGES: &str = "/sys/kernel/mm/transparent_hugepage/shmem_enabled";

#[derive(Clone)]
pub struct Host {
    pub binary: PathBuf,
    pub jailer: PathBuf,
    version: (u32, u32),
    processor: String,
}

impl Host {
    pub async fn survey(path: &Path, jailer: Option<&Path>) -> Result<Self, Error> {
        let refuse = |why: String| Err(Error::NoFirecracker(why));
        let (binary, text) = identify(path).await?;
        let Some(version) = parse_version(&text, "Firecracker v").filter(|it| *it >= OLDEST) else {
            let (path, (major, minor)) = (path.display(), OLDEST);
            return refuse(format!("{path} is {text:?}, but {major}.{minor} or later is needed"));
        };
        // A release names them `firecracker-vX-x86_64` and `jailer-vX-x86_64`.
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let suffix = name.strip_prefix("firecracker").unwrap_or_default();
        let beside = path.with_file_name(format!("jailer{suffix}"));
        let (jailer, text) = identify(jailer.unwrap_or(&beside)).await?;
        if parse_version(&text, "Jailer v") != Some(version) {
            return refuse(format!("{} is {text:?}; use its own jailer", jailer.display()));
        }
        if let Err(error) = File::open("/dev/kvm") {
            return refuse(format!("it needs KVM, and /dev/kvm does not open: {error}"));
        }
        // The holes in its file of changes are what says that a page has not changed.
        if std::fs::read_to_string(HUGE_PAGES).is_ok_and(|choice| choice.contains("[force]")) {
            return refuse(format!("{HUGE_PAGES} is `force`; choose any other"));
        }
        Ok(Self { binary, jailer, version, processor: fingerprint()? })
    }

    pub fn compat(&self) -> Compat {
        let (major, minor) = self.version;
        Compat {
            vmm: "firecracker".to_owned(),
            vmm_version: format!("{major}.{minor}-r{HARDWARE_REVISION}"),
            accelerator: Accelerator::Kvm,
            cpu_class: format!("host-{}", self.processor),
        }
    }
}
