//! Random ids and counters, and the names of objects in the store that derive from them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::InvalidName;

macro_rules! random_id {
    ($(#[$doc:meta])* $name:ident, $what:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(try_from = "String", into = "String")]
        pub struct $name(pub [u8; 16]);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&hex::encode(self.0))
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }

        impl FromStr for $name {
            type Err = InvalidName;

            fn from_str(text: &str) -> Result<Self, InvalidName> {
                let mut bytes = [0; 16];
                hex::decode_to_slice(text, &mut bytes)
                    .map_err(|_| InvalidName::new($what, text, "32 hex digits"))?;
                Ok(Self(bytes))
            }
        }

        impl TryFrom<String> for $name {
            type Error = InvalidName;

            fn try_from(text: String) -> Result<Self, InvalidName> {
                text.parse()
            }
        }

        impl From<$name> for String {
            fn from(id: $name) -> String {
                id.to_string()
            }
        }
    };
}

random_id!(
    /// Tells one region from another, so that a worker never obeys an empty control plane.
    ClusterId,
    "cluster id"
);
random_id!(
    /// One life of a worker's runs and pager. A worker that adopts its runs keeps its incarnation,
    /// and a worker that has lost them takes a new one. Orders are addressed to an incarnation, so
    /// none is repeated.
    Incarnation,
    "incarnation"
);
random_id!(
    /// A snapshot's id is never reused, so neither are the names of the objects that derive from
    /// it.
    SnapshotId,
    "snapshot id"
);

random_id!(
    /// One backup of a region's catalog.
    BackupId,
    "backup id"
);

random_id!(
    /// A hash of a secret's placeholder, by which a header rule names it.
    SecretRef,
    "secret reference"
);

random_id!(
    /// Tells a secret from an earlier one of the same name.
    SecretId,
    "secret id"
);
random_id!(
    /// Names an API key in lists and in the audit log. The id grants no access.
    KeyId,
    "key id"
);

random_id!(
    /// Names one version of a file's content in the store. A blob's id is never reused.
    BlobId,
    "blob id"
);
random_id!(
    /// Tells a volume from an earlier one of the same name.
    VolumeId,
    "volume id"
);
random_id!(
    /// A hash of all that decides a step's result, or of the name that a client gave an upload.
    CacheKey,
    "cache key"
);

random_id!(
    /// One request to the API, on every node that works for it.
    RequestId,
    "request id"
);

/// One build of a template. The SDKs take it for a UUID.
pub type BuildId = uuid::Uuid;

impl CacheKey {
    pub fn of(parts: &[&[u8]]) -> Self {
        let mut hasher = blake3::Hasher::new();
        let mut key = [0; 16];
        parts.iter().for_each(|part| _ = hasher.update(blake3::hash(part).as_bytes()));
        hasher.finalize_xof().fill(&mut key);
        Self(key)
    }
}

/// Bytes in the store that are no part of a snapshot, and how many they are.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Blob {
    pub id: BlobId,
    pub bytes: u64,
}

impl SnapshotId {
    /// Derives an id for a sandbox's snapshot from this random id, for a command that cannot know
    /// how many ids it will need.
    pub fn derive(self, sandbox: &crate::SandboxId) -> Self {
        let mut id = [0; 16];
        let mut hasher = blake3::Hasher::new();
        hasher.update(&self.0).update(sandbox.as_str().as_bytes()).finalize_xof().fill(&mut id);
        Self(id)
    }
}

/// A layer is named after the snapshot that first needed it stored, so its id is committed before
/// it is uploaded.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct LayerId {
    pub snapshot: SnapshotId,
    pub part: u8,
}

impl fmt::Display for LayerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.snapshot, self.part)
    }
}

impl FromStr for LayerId {
    type Err = InvalidName;

    fn from_str(text: &str) -> Result<Self, InvalidName> {
        let parsed = text.split_once('-').and_then(|(snapshot, part)| {
            Some(Self { snapshot: snapshot.parse().ok()?, part: part.parse().ok()? })
        });
        parsed.ok_or_else(|| InvalidName::new("layer id", text, "a snapshot id, '-' and a number"))
    }
}

/// What the catalog refers to in the store.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Object {
    Layer(LayerId),
    Manifest(SnapshotId),
    Blob(BlobId),
}

impl Object {
    /// The snapshot that the object is named after.
    pub fn snapshot(self) -> Option<SnapshotId> {
        match self {
            Self::Layer(LayerId { snapshot, .. }) | Self::Manifest(snapshot) => Some(snapshot),
            Self::Blob(_) => None,
        }
    }
}

/// A layer that a snapshot reads from, and its size in the store.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct LayerUse {
    pub id: LayerId,
    pub stored_bytes: u64,
}

/// Counts the runs of one sandbox. Only the newest may serve or publish.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Epoch(pub u64);

impl Epoch {
    pub const FIRST: Self = Self(1);

    pub fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }
}

impl fmt::Display for Epoch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The index of a log entry. It only rises.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Revision(pub u64);
