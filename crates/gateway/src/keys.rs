//! The secrets: API keys, which open the region, and tokens, which open one sandbox.

use forkyard_model::SandboxId;
use http::HeaderValue;
use subtle::{Choice, ConstantTimeEq};

pub const MIN_SECRET_BYTES: usize = 16;

/// Held as hashes, so that a comparison does not tell a key's length either.
#[derive(Clone)]
pub struct ApiKeys(Vec<[u8; 32]>);

impl ApiKeys {
    /// `None` if there is no key, or one that a header could not carry.
    pub fn new(keys: &[String]) -> Option<Self> {
        let hash = |key: &str| {
            let usable = !key.is_empty() && key.bytes().all(|byte| matches!(byte, b' '..=b'~'));
            usable.then(|| blake3::hash(key.as_bytes()).into())
        };
        let hashes: Vec<_> = keys.iter().map(|key| hash(key.trim())).collect::<Option<_>>()?;
        (!hashes.is_empty()).then_some(Self(hashes))
    }

    pub fn admit(&self, key: &[u8]) -> bool {
        let offered = blake3::hash(key);
        let matches = self.0.iter().map(|known| known.ct_eq(offered.as_bytes()));
        matches.fold(Choice::from(0), |any, one| any | one).into()
    }
}

/// The credential in an `Authorization: Bearer` header.
pub fn bearer(header: &HeaderValue) -> Option<&[u8]> {
    let (scheme, credential) = header.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| credential.trim().as_bytes())
}

/// A token is a keyed hash of the sandbox's id, so any gateway can tell it again and none stores it.
pub struct TokenKey([u8; 32]);

impl TokenKey {
    pub fn new(secret: &str) -> Option<Self> {
        let secret = secret.trim().as_bytes();
        (secret.len() >= MIN_SECRET_BYTES)
            .then(|| Self(blake3::derive_key("forkyard sandbox access token v1", secret)))
    }

    pub fn token_of(&self, id: &SandboxId) -> String {
        hex::encode(blake3::keyed_hash(&self.0, id.as_str().as_bytes()).as_bytes())
    }

    pub fn traffic_token_of(&self, id: &SandboxId) -> String {
        let mut hasher = self.hasher("forkyard sandbox traffic token v1");
        hex::encode(hasher.update(id.as_str().as_bytes()).finalize().as_bytes())
    }

    /// The id of the sandbox that an idempotency key makes. Each API key has keys of its own.
    pub fn id_for(&self, api_key: &[u8], idempotency_key: &[u8]) -> SandboxId {
        let mut hasher = self.hasher("forkyard idempotent sandbox id v1");
        hasher.update(blake3::hash(api_key).as_bytes()).update(idempotency_key);
        let mut entropy = [0; 10];
        hasher.finalize_xof().fill(&mut entropy);
        SandboxId::from_entropy(entropy)
    }

    /// Keyed, since the catalog stores it and the arguments hold values that must not be guessed.
    pub fn digest_of(&self, arguments: &[u8]) -> u64 {
        let mut digest = [0; 8];
        self.hasher("forkyard request digest v1")
            .update(arguments)
            .finalize_xof()
            .fill(&mut digest);
        u64::from_le_bytes(digest)
    }

    fn hasher(&self, purpose: &str) -> blake3::Hasher {
        blake3::Hasher::new_keyed(&blake3::derive_key(purpose, &self.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_key_is_admitted() {
        let keys = ApiKeys::new(&["first".into(), "second\r\n".into()]).unwrap();
        assert!(keys.admit(b"first") && keys.admit(b"second"));
        assert!(!keys.admit(b"firs") && !keys.admit(b""));
        assert!(ApiKeys::new(&[]).is_none() && ApiKeys::new(&[" ".into()]).is_none());
    }

    #[test]
    fn a_token_depends_on_the_secret_and_the_id_alone() {
        let token = |secret: &str, id: &str| {
            TokenKey::new(&secret.repeat(MIN_SECRET_BYTES)).unwrap().token_of(&id.parse().unwrap())
        };
        assert_eq!(token("s", "a"), token("s", "a"));
        assert_ne!(token("s", "a"), token("s", "b"));
        assert_ne!(token("s", "a"), token("t", "a"));
        assert!(TokenKey::new("short").is_none());
    }
}
