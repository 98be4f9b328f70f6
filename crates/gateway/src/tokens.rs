//! Tokens, which open one sandbox, and what else derives from `token_secret`.

use forkyard_model::{SandboxId, TeamName};
use subtle::ConstantTimeEq;

pub const MIN_SECRET_BYTES: usize = 16;

/// A token is a keyed hash of the sandbox's id, so any gateway can tell it again and none stores it.
#[derive(Clone)]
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

    /// A token that says `claim` of a team, for one `purpose`.
    pub fn sign(&self, purpose: &str, team: &TeamName, claim: &str) -> String {
        let signed = format!("{team}~{claim}");
        format!("{signed}~{}", self.hasher(purpose).update(signed.as_bytes()).finalize())
    }

    pub fn verify<'a>(&self, purpose: &str, token: &'a str) -> Option<(TeamName, &'a str)> {
        let (team, claim) = token.rsplit_once('~')?.0.split_once('~')?;
        let team = team.parse().ok()?;
        bool::from(self.sign(purpose, &team, claim).as_bytes().ct_eq(token.as_bytes()))
            .then_some((team, claim))
    }

    fn hasher(&self, purpose: &str) -> blake3::Hasher {
        blake3::Hasher::new_keyed(&blake3::derive_key(purpose, &self.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
