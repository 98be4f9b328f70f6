//! Builds the boot image of the `base` template, and the stock templates' files, from Debian's
//! packages.
//!
//! An image has a slow part, the *system* (root disk, kernel and drivers), and a quick one, the
//! initrd that carries the agent. They are cached apart, so a new agent costs milliseconds.

mod apt;
mod archive;
mod cache;
mod error;
mod initrd;
mod kernel;
mod settings;
mod stock;
mod system;
mod tool;

use std::path::{Path, PathBuf};

use cache::Cache;
pub use error::Error;
use kernel::Kernel;
pub use settings::Settings;
pub use stock::{STOCK, Stock};
use system::System;

/// What a VMM needs to boot a guest. The files belong to the cache: never write to them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BootImage {
    /// A bzImage, or whatever the operator supplied.
    pub kernel: PathBuf,
    /// The same kernel as an ELF file, for a VMM that cannot load a bzImage. It is absent if the
    /// operator supplied a bzImage.
    pub vmlinux: Option<PathBuf>,
    /// An uncompressed cpio archive with the agent as `/init` and drivers in `/modules`.
    pub initrd: PathBuf,
    /// A sparse, raw ext4 file system.
    pub disk: PathBuf,
    pub disk_mib: u32,
    /// A hash of the contents of all the files, in hex.
    pub digest: String,
    /// A hash of the recipe, the kernel and the agent, in hex. It leaves out the disk, so it is the
    /// same on hosts that built their disks separately.
    pub edition: String,
}

/// The `base` image with `agent` as its first process, if `cache` has one of any age.
pub fn cached_image(
    cache: &Path,
    settings: &Settings,
    agent: &[u8],
) -> Result<Option<BootImage>, Error> {
    let cache = Cache::at(cache)?;
    let found = cache.any_system(&system::recipe_hash(settings.suite.as_deref()));
    found.map(|folder| assemble(&cache, System::in_folder(folder), settings, agent)).transpose()
}

/// The `base` image with `agent` as its first process. It is built if `cache` has none, or only one
/// that is too old. If that build fails, the old image is still used.
///
/// A build blocks for a minute or so, and needs root and a mirror of Debian. A cached image needs
/// neither. Concurrent callers, in any process, share one build.
pub fn base_image(cache: &Path, settings: &Settings, agent: &[u8]) -> Result<BootImage, Error> {
    image_from(cache, settings, agent, |work| system::build(work, settings))
}

/// `$FORKYARD_CACHE`, or else `/var/cache/forkyard`.
pub fn default_cache() -> PathBuf {
    let chosen = std::env::var_os("FORKYARD_CACHE").filter(|path| !path.is_empty());
    chosen.map_or_else(|| "/var/cache/forkyard".into(), PathBuf::from)
}

fn image_from(
    cache: &Path,
    settings: &Settings,
    agent: &[u8],
    build: impl FnOnce(&Path) -> Result<PathBuf, Error>,
) -> Result<BootImage, Error> {
    let cache = Cache::at(cache)?;
    let recipe = system::recipe_hash(settings.suite.as_deref());
    let system = System::in_folder(cache.system(&recipe, settings.max_age(), build)?);
    assemble(&cache, system, settings, agent)
}

fn assemble(
    cache: &Cache,
    system: System,
    settings: &Settings,
    agent: &[u8],
) -> Result<BootImage, Error> {
    let kernel = match &settings.kernel {
        Some(path) => Kernel::supplied(cache, path, settings.modules.as_deref())?,
        None => Kernel::of(&system)?,
    };
    let archive = initrd::pack(agent, &kernel.modules)?;
    let initrd_hash = blake3::hash(&archive);
    let edition = blake3::Hasher::new()
        .update(system::recipe_hash(None).as_bytes())
        .update(kernel.hash.as_bytes())
        .update(initrd_hash.as_bytes())
        .finalize();
    let digest =
        blake3::Hasher::new().update(&system.digest()?).update(edition.as_bytes()).finalize();
    Ok(BootImage {
        kernel: kernel.packed,
        vmlinux: kernel.unpacked,
        initrd: cache.initrd(&initrd_hash, &archive)?,
        disk: system.disk(),
        disk_mib: system::DISK_MIB,
        digest: digest.to_string(),
        edition: edition.to_hex()[..32].to_owned(),
    })
}

#[cfg(test)]
mod tests;
