//! What a region's objects are called, under its prefix.

use std::fmt;

use forkyard_model::{BackupId, BlobId, LayerId, Object, Revision, SnapshotId};

/// The folders that have objects in them, the prefix itself first.
pub(crate) const FOLDERS: [&str; 5] = ["", "backups/", "blobs/", "layers/", "manifests/"];

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Name {
    /// A backup's head.
    Backup(BackupId),
    /// A numbered piece of the rows of the backup that began at that entry.
    BackupRows(BackupId, Revision, u32),
    /// A numbered piece of that backup's list of the objects that it keeps.
    BackupList(BackupId, Revision, u32),
    /// Marks a backup that another region was restored from.
    BackupRestored(BackupId),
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
            Self::BackupRows(id, Revision(at), number) => {
                write!(f, "backups/{id}-rows-{at}-{number}")
            }
            Self::BackupList(id, Revision(at), number) => {
                write!(f, "backups/{id}-list-{at}-{number}")
            }
            Self::BackupRestored(id) => write!(f, "backups/{id}-restored"),
            Self::Blob(id) => write!(f, "blobs/{id}"),
            Self::Ancestors => write!(f, "ancestors"),
            Self::Layer(id) => write!(f, "layers/{id}"),
            Self::Manifest(id) => write!(f, "manifests/{id}"),
        }
    }
}

impl Name {
    /// Returns `None` for any name that this release would not write, letter for letter.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let name = match text.split_once('/') {
            Some(("backups", rest)) => Self::parse_backup(rest)?,
            Some(("blobs", id)) => Self::Blob(id.parse().ok()?),
            Some(("layers", id)) => Self::Layer(id.parse().ok()?),
            Some(("manifests", id)) => Self::Manifest(id.parse().ok()?),
            _ => Self::Ancestors,
        };
        (name.to_string() == text).then_some(name)
    }

    fn parse_backup(text: &str) -> Option<Self> {
        let words: Vec<_> = text.split('-').collect();
        let id = words.first()?.parse().ok()?;
        Some(match words[1..] {
            [] => Self::Backup(id),
            ["rows", at, number] => {
                Self::BackupRows(id, Revision(at.parse().ok()?), number.parse().ok()?)
            }
            ["list", at, number] => {
                Self::BackupList(id, Revision(at.parse().ok()?), number.parse().ok()?)
            }
            ["restored"] => Self::BackupRestored(id),
            _ => return None,
        })
    }

    /// The backup that this object is a part of.
    pub fn backup(self) -> Option<BackupId> {
        match self {
            Self::Backup(id) | Self::BackupRestored(id) => Some(id),
            Self::BackupRows(id, ..) | Self::BackupList(id, ..) => Some(id),
            _ => None,
        }
    }

    /// The catalog's name for this object, if the catalog counts its uses.
    pub fn object(self) -> Option<Object> {
        match self {
            Self::Layer(id) => Some(Object::Layer(id)),
            Self::Manifest(id) => Some(Object::Manifest(id)),
            Self::Blob(id) => Some(Object::Blob(id)),
            _ => None,
        }
    }
}
