//! The digest that names a kind of host at format level 1.
//!
//! The digest covers flags that the kernel makes up, so a kernel update can change it. Its formula
//! must not change, because snapshots that record no hardware are matched to hosts by it.

use forkyard_sys::IoContext;

use crate::Error;

/// The digest of the processor's model and flags.
pub fn fingerprint() -> Result<String, Error> {
    let cpuinfo = std::fs::read_to_string("/proc/cpuinfo").context("read cpuinfo")?;
    let traits = cpuinfo.lines().take_while(|line| !line.is_empty());
    let traits = traits.filter(|line| line.starts_with("model") || line.starts_with("flags"));
    Ok(digest(traits.collect::<String>()))
}

pub fn digest(text: impl AsRef<[u8]>) -> String {
    blake3::hash(text.as_ref()).to_hex()[..16].to_owned()
}
