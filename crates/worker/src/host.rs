//! What a host must have to run sandboxes. The quick checks come first.

pub mod folder;
pub mod image;
pub mod pressure;

use std::fs::File;
use std::num::NonZeroU32;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use forkyard_base_image::BootImage;
use forkyard_model::{Accelerator, Compat};
use forkyard_net::Slots;
use forkyard_sys::userfault::Userfault;
use forkyard_vmm::{Installed, Jails, Launcher};

use crate::error::Error;
use crate::host::image::{ImageRecipe, Images, boot_of};
use crate::{Config, Embedded};

pub struct Host {
    pub launcher: Arc<Launcher>,
    pub recipe: ImageRecipe,
    pub images: Images,
    pub disk_mib_per_second: NonZeroU32,
}

/// The image that a survey waits for, and fails without.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ImageNeed {
    Optional,
    Any,
    Recent,
}

pub fn cores() -> usize {
    static CORES: LazyLock<usize> =
        LazyLock::new(|| std::thread::available_parallelism().map_or(1, Into::into));
    *CORES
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

/// The outcome of each of the quick checks, where a survey stops at the first that fails. It needs
/// root, and touches nothing of a worker that is running.
pub struct Checkup {
    pub vmm: Result<Installed, Error>,
    pub userfaultfd: Result<(), Error>,
    pub fuse: Result<(), Error>,
    pub network: Result<(), Error>,
    pub jails: Result<Jails, Error>,
    config: Option<Config>,
}

impl Checkup {
    /// With no config, it is for a worker that has the defaults.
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
            // No worker has this for its folder.
            jails: Jails::open(Path::new("/dev/null")).map_err(Into::into),
            config: config.cloned(),
        }
    }

    /// What guests would run under, or `None` if a quick check has ruled that out. Like a survey, it
    /// may build the base image and boot a guest.
    pub async fn guests(self, embedded: Embedded) -> Option<Result<Compat, Error>> {
        let outcome = match (self.vmm, self.jails) {
            (Ok(vmm), Ok(jails)) => {
                let equipped = async {
                    let recipe = ImageRecipe::of(self.config.as_ref(), embedded)?;
                    prepare_launcher(vmm, jails, &recipe, ImageNeed::Any, embedded).await
                };
                Some(equipped.await.map(|(launcher, _)| launcher.compat()))
            }
            _ => None,
        };
        forkyard_vmm::clear_abandoned_jails();
        outcome
    }
}

impl Config {
    /// Refuses the values that a start would.
    pub fn check(&self) -> Result<(), Error> {
        self.clone().checked().map(drop)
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
        // Whatever is wrong is logged when it comes to build one.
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
