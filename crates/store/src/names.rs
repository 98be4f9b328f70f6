//! What a region's objects are called, under its prefix.

use std::fmt;

use forkyard_model::{BackupId, BlobId, LayerId, Object, SnapshotId};

/// Those that hold objects, the prefix itself first.
pub(crate) const FOLDERS: [&str; 5] = ["", "backups/", "blobs/", "layers/", "manifests/"];

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Name {
    Backup(BackupId),
    /// Lists the regions whose prefixes this one reads from too.
    Ancestors,
    Layer(LayerId),
    Manifest(SnapshotId),
    Blob(BlobId),
}

impl From<Object> for Name {
    fn from(object: Object) -> Self {
        match object {
            Object::Blob(id) => Self::Blob(id),
            Object::Layer(id) => Self::Layer(id),
            Object::Manifest(id) => Self::Manifest(id),
        }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Backup(id) => write!(f, "backups/{id}"),
            Self::Blob(id) => write!(f, "blobs/{id}"),
            Self::Ancestors => write!(f, "ancestors"),
            Self::Layer(id) => write!(f, "layers/{id}"),
            Self::Manifest(id) => write!(f, "manifests/{id}"),
        }
    }
}

impl Name {
    /// `None` for any that this release would not write, letter for letter.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let name = match text.split_once('/') {
            Some(("backups", id)) => Self::Backup(id.parse().ok()?),
            Some(("blobs", id)) => Self::Blob(id.parse().ok()?),
            Some(("layers", id)) => Self::Layer(id.parse().ok()?),
            Some(("manifests", id)) => Self::Manifest(id.parse().ok()?),
            _ => Self::Ancestors,
        };
        (name.to_string() == text).then_some(name)
    }

    /// `None` unless the catalog counts its uses.
    pub fn object(self) -> Option<Object> {
        match self {
            Self::Layer(id) => Some(Object::Layer(id)),
            Self::Manifest(id) => Some(Object::Manifest(id)),
            Self::Blob(id) => Some(Object::Blob(id)),
            Self::Backup(_) | Self::Ancestors => None,
        }
    }
}
