//! From Debian's packages to the boot image of the `base` template, and to the stock templates' files.
//!
//! An image has a slow part, the *system* (root disk, kernel and drivers), and a quick one, the
//! initrd that carries the agent. They are cached apart, so a new agent costs milliseconds.

mod apt;
mod cache;
mod error;
mod initrd;
mod stock;
mod system;
mod tool;

use std::path::{Path, PathBuf};

use cache::Cache;
pub use error::Error;
pub use stock::{STOCK, Stock};
use system::System;

/// What a VMM needs to boot a guest. The files belong to the cache: never write to them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BootImage {
    /// A bzImage.
    pub kernel: PathBuf,
    /// The same kernel as an ELF file, for a VMM that cannot load the other.
    pub vmlinux: PathBuf,
    /// An uncompressed cpio archive with the agent as `/init` and drivers in `/modules`.
    pub initrd: PathBuf,
    /// A sparse, raw ext4 file system.
    pub disk: PathBuf,
    pub disk_mib: u32,
    /// In hex. It covers the contents of all the files.
    pub digest: String,
}

/// The `base` image with `agent` as its first process, built if `cache` does not hold it.
///
/// A build blocks for a minute or so, and needs root and the host's apt sources. A cached image
/// needs neither. Concurrent callers, in any process, share one build.
pub fn base_image(cache: &Path, agent: &[u8]) -> Result<BootImage, Error> {
    image_from(cache, agent, system::build)
}

/// `$FORKYARD_CACHE`, or else `/var/cache/forkyard`.
pub fn default_cache() -> PathBuf {
    let chosen = std::env::var_os("FORKYARD_CACHE").filter(|path| !path.is_empty());
    chosen.map_or_else(|| "/var/cache/forkyard".into(), PathBuf::from)
}

fn image_from(
    cache: &Path,
    agent: &[u8],
    build: impl FnOnce(&Path) -> Result<PathBuf, Error>,
) -> Result<BootImage, Error> {
    let cache = Cache::at(cache)?;
    let system = System::in_folder(cache.system(&system::recipe_hash(), build)?);
    let archive = initrd::pack(agent, &system.modules()?)?;
    let initrd_hash = blake3::hash(&archive);
    let digest =
        blake3::Hasher::new().update(&system.digest()?).update(initrd_hash.as_bytes()).finalize();
    Ok(BootImage {
        kernel: system.kernel(),
        vmlinux: system.vmlinux(),
        initrd: cache.initrd(&initrd_hash, &archive)?,
        disk: system.disk(),
        disk_mib: system::DISK_MIB,
        digest: digest.to_string(),
    })
}

#[cfg(test)]
mod tests;
