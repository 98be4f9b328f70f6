//! The guests' kernel and its drivers: Debian's, or those that an operator supplies.

use std::fs;
use std::path::{Path, PathBuf};

use crate::cache::Cache;
use crate::error::{Error, cannot};
use crate::initrd::{Module, modules_in};
use crate::system::System;

const ELF_MAGIC: &[u8] = b"\x7fELF";
/// The magic number of a bzImage and its offset, from x86's boot protocol.
const BOOT_MAGIC: (&[u8], usize) = (b"HdrS", 0x202);

pub struct Kernel {
    pub packed: PathBuf,
    pub unpacked: Option<PathBuf>,
    pub hash: blake3::Hash,
    pub modules: Vec<Module>,
}

impl Kernel {
    pub fn of(system: &System) -> Result<Self, Error> {
        let packed = system.kernel();
        let hash = blake3::hash(&fs::read(&packed).map_err(cannot("read", &packed))?);
        let modules = modules_in(&system.modules())?;
        Ok(Self { packed, unpacked: Some(system.vmlinux()), hash, modules })
    }

    /// Copies an operator's kernel into the cache. Guests boot the copy, which a jail can read, and
    /// which never changes under them.
    pub fn supplied(cache: &Cache, path: &Path, modules: Option<&Path>) -> Result<Self, Error> {
        let code = fs::read(path).map_err(cannot("read the guests' kernel", path))?;
        let is_elf = code.starts_with(ELF_MAGIC);
        let (magic, offset) = BOOT_MAGIC;
        if !is_elf && !code.get(offset..).is_some_and(|it| it.starts_with(magic)) {
            return Err(Error::NotAKernel(path.to_owned()));
        }
        let hash = blake3::hash(&code);
        let packed = cache.kernel(&hash, &code)?;
        let modules = modules.map(modules_in).transpose()?.unwrap_or_default();
        Ok(Self { unpacked: is_elf.then(|| packed.clone()), packed, hash, modules })
    }
}
