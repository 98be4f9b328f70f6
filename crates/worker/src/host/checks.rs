//! The checks behind `forkyard doctor`, which reports every fault of a host and not only the first.

use std::path::Path;

use forkyard_model::{Accelerator, Compat};
use forkyard_net::Slots;
use forkyard_vmm::{Installed, Jails};

use super::image::ImageRecipe;
use super::{ImageNeed, device, prepare_launcher, userfaultfd, vmm};
use crate::config::{Config, Embedded};
use crate::error::Error;

/// The outcome of each of the quick checks. They need root, and touch nothing of a worker that is
/// running.
pub struct HostChecks {
    pub vmm: Result<Installed, Error>,
    pub userfaultfd: Result<(), Error>,
    pub fuse: Result<(), Error>,
    pub network: Result<(), Error>,
    pub jails: Result<Jails, Error>,
    config: Option<Config>,
}

impl HostChecks {
    /// With no config, the checks are for a worker that has the defaults.
    pub async fn of(config: Option<&Config>) -> Self {
        let vmm = match config {
            Some(config) => vmm(config).await,
            None => Installed::qemu(None, Accelerator::default(), None).await.map_err(Into::into),
        };
        Self {
            vmm,
            userfaultfd: userfaultfd(),
            fuse: device("/dev/fuse", "fuse"),
            network: Slots::default().make().await.map(drop).map_err(Into::into),
            // No worker has this path for its folder, so no worker's jails are touched.
            jails: Jails::open(Path::new("/dev/null")).map_err(Into::into),
            config: config.cloned(),
        }
    }

    /// What guests would run under, or `None` if a quick check has ruled guests out. Like a
    /// worker's start, this may build the base image and boot a guest.
    pub async fn guests(self, embedded: Embedded) -> Option<Result<Compat, Error>> {
        let outcome = match (self.vmm, self.jails) {
            (Ok(vmm), Ok(jails)) => {
                let prepared = async {
                    let recipe = ImageRecipe::of(self.config.as_ref(), embedded)?;
                    prepare_launcher(vmm, jails, &recipe, ImageNeed::Any, embedded).await
                };
                Some(prepared.await.map(|(launcher, _)| launcher.compat()))
            }
            _ => None,
        };
        forkyard_vmm::clear_abandoned_jails();
        outcome
    }
}
