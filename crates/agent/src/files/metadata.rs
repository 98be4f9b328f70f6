//! Users' labels on a file, kept as extended attributes.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;

use rustix::buffer::spare_capacity;
use rustix::fs::{XattrFlags, fremovexattr, fsetxattr, getxattr, listxattr};

const PREFIX: &str = "user.e2b.";
const MAX_KEY_BYTES: usize = 255 - PREFIX.len();
/// Ext4 keeps all of a file's attributes in one block.
const BLOCK_BYTES: usize = 4096;
const MAX_TOTAL_BYTES: usize = BLOCK_BYTES - 96;
const OVERHEAD_BYTES: usize = 28;

pub type Metadata = BTreeMap<String, String>;

/// Refuses what ext4 would, which it reports as a full disk.
pub fn check_metadata(metadata: &Metadata) -> Result<(), String> {
    if metadata.keys().any(|key| key.is_empty() || key.len() > MAX_KEY_BYTES) {
        return Err(format!("a metadata key must have 1 to {MAX_KEY_BYTES} bytes"));
    }
    let total: usize = metadata.iter().map(|(k, v)| k.len() + v.len() + OVERHEAD_BYTES).sum();
    if total > MAX_TOTAL_BYTES {
        return Err(format!(
            "metadata takes {total} bytes, with {OVERHEAD_BYTES} for each key; the limit is {MAX_TOTAL_BYTES}"
        ));
    }
    Ok(())
}

pub fn read(path: &Path) -> Metadata {
    let pairs = keys(path).into_iter().filter_map(|key| {
        let mut value = Vec::with_capacity(BLOCK_BYTES);
        getxattr(path, format!("{PREFIX}{key}"), spare_capacity(&mut value)).ok()?;
        Some((key, String::from_utf8_lossy(&value).into_owned()))
    });
    pairs.collect()
}

pub fn replace(file: &File, path: &Path, metadata: &Metadata) -> rustix::io::Result<()> {
    for key in keys(path) {
        fremovexattr(file, format!("{PREFIX}{key}"))?;
    }
    for (key, value) in metadata {
        fsetxattr(file, format!("{PREFIX}{key}"), value.as_bytes(), XattrFlags::empty())?;
    }
    Ok(())
}

/// Lists a file's keys. There are none on a file system that has no attributes.
fn keys(path: &Path) -> Vec<String> {
    let mut names = Vec::with_capacity(2 * BLOCK_BYTES);
    let _ = listxattr(path, spare_capacity(&mut names));
    let names = names.split(|&byte| byte == 0);
    names.filter_map(|name| Some(str::from_utf8(name).ok()?.strip_prefix(PREFIX)?.into())).collect()
}
