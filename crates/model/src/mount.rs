//! Where a sandbox mounts its volumes.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::limits::{MAX_MOUNTS, MAX_PATH_BYTES};
use crate::{InvalidSpec, VolumeId, VolumeName};

/// A volume, and the path at which a sandbox mounts it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mount {
    pub volume: VolumeId,
    pub name: VolumeName,
    /// The path is absolute, with no `.`, `..` or empty part.
    pub path: String,
}

impl Mount {
    /// A mount over one of these would take from the guest what it needs to run.
    const RESERVED: [&str; 4] = ["/dev", "/etc", "/proc", "/sys"];

    pub fn new(volume: VolumeId, name: VolumeName, path: &str) -> Result<Self, InvalidSpec> {
        let parts = path.split('/').filter(|part| !matches!(*part, "" | "."));
        let clean: String = parts.clone().flat_map(|part| ["/", part]).collect();
        let why = if !path.starts_with('/') || parts.clone().any(|part| part == "..") {
            "give an absolute path with no `..`"
        } else if path.len() > MAX_PATH_BYTES || path.contains('\0') {
            "it is too long, or has a NUL character"
        } else if clean.is_empty() || Self::RESERVED.contains(&clean.as_str()) {
            "the guest needs that folder; choose another, such as /mnt/data"
        } else {
            return Ok(Self { volume, name, path: clean });
        };
        Err(InvalidSpec::Mount { path: path.chars().take(200).collect(), why })
    }
}

pub(crate) fn check_mounts(mounts: &[Mount]) -> Result<(), InvalidSpec> {
    if mounts.len() > MAX_MOUNTS {
        let field = "volumeMounts";
        let count = mounts.len();
        return Err(InvalidSpec::TooMany { field, count, limit: MAX_MOUNTS });
    }
    let mounts_at_or_above = |it: &Mount| {
        mounts.iter().filter(|other| Path::new(&it.path).starts_with(&other.path)).count()
    };
    mounts.iter().find(|it| mounts_at_or_above(it) > 1).map_or(Ok(()), |Mount { path, .. }| {
        Err(InvalidSpec::Mount { path: path.clone(), why: "another is mounted at or above it" })
    })
}
