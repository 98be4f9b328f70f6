//! What a host must have to run sandboxes. The quick checks come first.

use std::fs::File;
use std::num::NonZeroU32;
use std::sync::{Arc, LazyLock};

use forkyard_sys::userfault::Userfault;
use forkyard_template::BootImage;
use forkyard_vmm::{Installed, Jails, Launcher};

use crate::error::{Doing, Error};
use crate::{Config, Embedded};

pub struct Host {
    pub launcher: Arc<Launcher>,
    pub base: BootImage,
    pub disk_mib_per_second: NonZeroU32,
}

pub fn cores() -> usize {
    static CORES: LazyLock<usize> =
        LazyLock::new(|| std::thread::available_parallelism().map_or(1, Into::into));
    *CORES
}

impl Host {
    pub async fn survey(config: &Config, embedded: Embedded) -> Result<Self, Error> {
        if !rustix::process::geteuid().is_root() {
            return Err(Error::NotRoot);
        }
        let vmm = match &config.firecracker {
            Some(path) => Installed::firecracker(path, config.jailer.as_deref()).await?,
            None => Installed::qemu(config.qemu.as_deref(), config.accelerator).await?,
        };
        Userfault::device().and_then(Userfault::open).map_err(Error::NoUserfaultfd)?;
        for (path, module) in [("/dev/fuse", "fuse"), ("/dev/net/tun", "tun")] {
            let opened = File::options().read(true).write(true).open(path);
            opened.map_err(|source| Error::NoDevice { path, module, source })?;
        }
        let jails = Jails::open(&config.dir)?;
        let cache = config.template_cache.clone();
        let build = move || forkyard_template::base_image(&cache, embedded.agent);
        let base = tokio::task::spawn_blocking(build).await.doing("build the base image")??;
        let cache = &config.template_cache;
        let launcher = vmm.launcher(jails, &base.kernel, cache, embedded.preload).await?.into();
        Ok(Self { launcher, base, disk_mib_per_second: config.disk_mib_per_second })
    }
}
