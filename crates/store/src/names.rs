//! What a region's objects are called, under its prefix.

use std::fmt;

use forkyard_model::{LayerId, SnapshotId};

/// The folders that hold objects.
pub(crate) const FOLDERS: [&str; 2] = ["layers", "manifests"];

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Object {
    Manifest(SnapshotId),
    Layer(LayerId),
}

impl fmt::Display for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Manifest(id) => write!(f, "manifests/{id}"),
            Self::Layer(id) => write!(f, "layers/{id}"),
        }
    }
}

impl Object {
    /// `None` for any name that this release would not write, letter for letter.
    pub(crate) fn named(name: &str) -> Option<Self> {
        let object = match name.split_once('/')? {
            ("manifests", id) => Self::Manifest(id.parse().ok()?),
            ("layers", id) => Self::Layer(id.parse().ok()?),
            _ => return None,
        };
        (object.to_string() == name).then_some(object)
    }
}
