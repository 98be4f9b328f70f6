//! The worker's host: what it must have to run sandboxes, and the VMM and image that it offers. The
//! quick checks come first.

mod checks;
pub mod folder;
pub mod image;
pub mod pressure;

use std::fs::File;
use std::num::NonZeroU32;
use std::sync::Arc;

pub use checks::HostChecks;
use forkyard_base_image::BootImage;
use forkyard_sys::userfault::Userfault;
use forkyard_vmm::{Installed, Jails, Launcher};

use crate::config::{Config, Embedded};
use crate::error::Error;
use crate::host::image::{ImageRecipe, Images, boot_of};

pub struct Host {
    pub launcher: Arc<Launcher>,
    pub recipe: ImageRecipe,
    pub images: Images,
    pub disk_mib_per_second: NonZeroU32,
}

/// Which image [`Host::probe`] waits for, and fails without.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ImageNeed {
    Optional,
    Any,
    Recent,
}

impl Host {
    pub async fn probe(
        config: &Config,
        embedded: Embedded,
        need: ImageNeed,
    ) -> Result<Self, Error> {
        if !rustix::process::geteuid().is_root() {
            return Err(Error::NotRoot);
        }
        let vmm = vmm(config).await?;
        userfaultfd()?;
        device("/dev/fuse", "fuse")?;
        device("/dev/net/tun", "tun")?;
        let jails = Jails::open(&config.dir)?;
        let recipe = ImageRecipe::of(Some(config), embedded)?;
        let (launcher, image) = prepare_launcher(vmm, jails, &recipe, need, embedded).await?;
        let disk_mib_per_second = config.disk_mib_per_second;
        Ok(Self {
            launcher: launcher.into(),
            recipe,
            images: Images::starting_with(image),
            disk_mib_per_second,
        })
    }
}

async fn vmm(config: &Config) -> Result<Installed, Error> {
    Ok(match &config.firecracker {
        Some(path) => Installed::firecracker(path, config.jailer.as_deref()).await?,
        None => {
            let baseline = config.cpu_baseline.clone();
            Installed::qemu(config.qemu.as_deref(), config.accelerator, baseline).await?
        }
    })
}

fn userfaultfd() -> Result<(), Error> {
    Userfault::device().and_then(Userfault::open).map(drop).map_err(Error::NoUserfaultfd)
}

fn device(path: &'static str, module: &'static str) -> Result<(), Error> {
    let opened = File::options().read(true).write(true).open(path);
    opened.map(drop).map_err(|source| Error::NoDevice { path, module, source })
}

async fn prepare_launcher(
    vmm: Installed,
    jails: Jails,
    recipe: &ImageRecipe,
    need: ImageNeed,
    embedded: Embedded,
) -> Result<(Launcher, Option<BootImage>), Error> {
    let image = match need {
        // Any fault is logged later, when the worker builds an image in the background.
        ImageNeed::Optional => recipe.cached().ok().flatten(),
        ImageNeed::Any => Some(recipe.cached_or_built().await?),
        ImageNeed::Recent => Some(recipe.recent().await?),
    };
    let kernel = image.as_ref().map(|image| image.kernel.as_path());
    let launcher = vmm.launcher(jails, kernel, &recipe.cache, embedded.preload).await?;
    if let Some(image) = image.clone().filter(|_| need != ImageNeed::Optional) {
        boot_of(image, &launcher)?;
    }
    Ok((launcher, image))
}
