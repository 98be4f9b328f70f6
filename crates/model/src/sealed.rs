use std::fmt;

use serde::{Deserialize, Serialize};

/// A value that only a holder of the region's sealing keys can read. `forkyard-seal` has its form.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sealed(#[serde(with = "serde_bytes")] pub Vec<u8>);

impl Sealed {
    /// By how many bytes it is longer than its value.
    pub const OVERHEAD: usize = 33;

    /// The length of its value, which is all that limits need.
    pub fn plain_bytes(&self) -> usize {
        self.0.len().saturating_sub(Self::OVERHEAD)
    }

    /// Which key it is sealed under.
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
