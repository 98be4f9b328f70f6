//! The guests' image on this host. A worker that may have sandboxes to adopt starts without one,
//! and every worker builds a newer one in the background when its own has grown old.

use std::path::PathBuf;
use std::time::Duration;

use forkyard_base_image::{BootImage, Settings};
use forkyard_rpc::chain;
use forkyard_sys::IoContext;
use forkyard_vmm::{Boot, Launcher};
use tokio::sync::{oneshot, watch};
use tokio::time::{sleep, timeout};

use crate::config::{Config, Embedded};
use crate::error::Error;

const CHECK_EVERY: Duration = Duration::from_secs(3600);
const RETRY_WHILE_NONE: Duration = Duration::from_secs(20);
/// How long a guest that must boot waits for the first image to be built.
const WAIT_FOR_FIRST: Duration = Duration::from_secs(120);

/// All that an image is made from.
#[derive(Clone)]
pub struct ImageRecipe {
    pub cache: PathBuf,
    settings: Settings,
    agent: &'static [u8],
}

impl ImageRecipe {
    /// With no config, the recipe is for a worker that has the defaults.
    pub fn of(config: Option<&Config>, Embedded { agent, .. }: Embedded) -> Result<Self, Error> {
        let cache =
            config.map_or_else(forkyard_base_image::default_cache, |it| it.template_cache.clone());
        let settings = config.map(|it| it.image.clone()).unwrap_or_default().checked()?;
        Ok(Self { cache, settings, agent })
    }

    /// The image in the cache, however old it is.
    pub fn cached(&self) -> Result<Option<BootImage>, Error> {
        Ok(forkyard_base_image::cached_image(&self.cache, &self.settings, self.agent)?)
    }

    pub async fn cached_or_built(&self) -> Result<BootImage, Error> {
        match self.cached()? {
            Some(image) => Ok(image),
            None => self.recent().await,
        }
    }

    /// Returns the cached image if it is recent, and otherwise builds one.
    pub async fn recent(&self) -> Result<BootImage, Error> {
        let Self { cache, settings, agent } = self.clone();
        let (sender, built) = oneshot::channel();
        // The build has a thread of its own, because the runtime would wait for a blocking task
        // before it let the process end.
        let build =
            move || _ = sender.send(forkyard_base_image::base_image(&cache, &settings, agent));
        std::thread::Builder::new().spawn(build).context("build the guests' image")?;
        Ok(built.await.map_err(std::io::Error::other).context("build the guests' image")??)
    }

    pub async fn keep_recent(&self, images: &Images) {
        loop {
            match self.recent().await {
                Ok(image) => _ = images.0.send_replace(Some(image)),
                Err(error) => {
                    tracing::error!(error = chain(&error), "cannot build the guests' image")
                }
            }
            let has_one = images.0.borrow().is_some();
            sleep(if has_one { CHECK_EVERY } else { RETRY_WHILE_NONE }).await;
        }
    }
}

/// The newest image, once there is one.
#[derive(Clone)]
pub struct Images(watch::Sender<Option<BootImage>>);

impl Images {
    pub fn starting_with(image: Option<BootImage>) -> Self {
        Self(watch::Sender::new(image))
    }

    pub fn subscribe(&self) -> watch::Receiver<Option<BootImage>> {
        self.0.subscribe()
    }

    pub async fn boot(&self, launcher: &Launcher) -> Result<Boot, Error> {
        _ = timeout(WAIT_FOR_FIRST, self.subscribe().wait_for(Option::is_some)).await;
        let image = self.0.borrow().clone();
        boot_of(image.ok_or(Error::NoImage)?, launcher)
    }
}

/// The files of `image` that the launcher's VMM boots from.
pub fn boot_of(image: BootImage, launcher: &Launcher) -> Result<Boot, Error> {
    let boot = launcher.boot(image.kernel, image.vmlinux, image.initrd);
    boot.map_err(|error| Error::Config(error.to_string()))
}
