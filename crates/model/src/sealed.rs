//! Sealed values, and the ids and classes of the keys that encrypt.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A value that can be read only with the region's sealing keys. `forkyard-encryption` defines its
/// format.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sealed(#[serde(with = "serde_bytes")] pub Vec<u8>);

impl Sealed {
    /// By how many bytes a sealed value is longer than its plaintext.
    pub const OVERHEAD: usize = 33;

    /// The length of the plaintext, which is all that limits need.
    pub fn plain_bytes(&self) -> usize {
        self.0.len().saturating_sub(Self::OVERHEAD)
    }

    /// The key that the value is sealed under.
    pub fn key(&self) -> Option<SealingKeyId> {
        self.0.get(1..)?.first_chunk().copied().map(SealingKeyId)
    }
}

impl fmt::Debug for Sealed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Sealed")
    }
}

/// The start of a hash of a sealing key.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SealingKeyId(pub [u8; 4]);

impl fmt::Display for SealingKeyId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

/// How a region encrypts what it writes. It is stored, so a field keeps its name and meaning for
/// good.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Encryption {
    /// Every node writes with this key, whichever comes first in its own file.
    pub key: SealingKeyId,
    /// Whether the region may have objects from before it encrypted. If it has none, an object that
    /// is not encrypted is a forgery, and is refused.
    pub has_plaintext: bool,
}

/// A key for objects in the store. It is derived from a sealing key, and opens no sealed value.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ObjectKey {
    /// The id of the sealing key that this key is derived from.
    pub id: SealingKeyId,
    pub class: KeyClass,
    #[serde(with = "serde_bytes")]
    pub secret: [u8; 32],
}

impl fmt::Debug for ObjectKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ObjectKey({}, {:?})", self.id, self.class)
    }
}

/// Each sealing key gives one object key of each class.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum KeyClass {
    /// The class for what workers and gateways write: memory, disks, files and commands.
    Data,
    /// The class for what control nodes write. They have keys of this class alone.
    Control,
}
