//! The digests by which tokens and API keys are checked.

use serde::{Deserialize, Serialize};

/// The hash of a sandbox's access token, or of an API key. The log and the workers have only this
/// hash.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TokenDigest([u8; 32]);

impl TokenDigest {
    pub fn of(token: &[u8]) -> Self {
        Self(*blake3::hash(token).as_bytes())
    }

    pub fn admits(&self, token: &[u8]) -> bool {
        // `Hash` compares in constant time.
        blake3::hash(token) == self.0
    }
}
