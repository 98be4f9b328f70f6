//! Tokens, which open one sandbox or volume, and what else derives from `token_secret`.
//!
//! A token is a keyed hash of what it opens and of the API key that fetched it. So any gateway can
//! check one, none stores it, and it ends with that key.

use forkyard_model::{KeyId, SandboxId, TeamName};
use subtle::ConstantTimeEq;

pub const MIN_SECRET_BYTES: usize = 16;

const KEY_ID_DIGITS: usize = 2 * size_of::<KeyId>();

#[derive(Clone)]
pub struct TokenKey([u8; 32]);

/// The API key that a token was given to.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum TokenOwner {
    /// The token names no key. Workers are sent such tokens, and so are clients while the region is
    /// at format level 1.
    #[default]
    Unnamed,
    Key(KeyId),
}

/// The right to access one thing. Each owner's token for that thing derives from the grant.
pub struct Grant(blake3::Hash);

impl Grant {
    pub fn token(&self, token_owner: TokenOwner) -> String {
        match token_owner {
            TokenOwner::Unnamed => self.0.to_string(),
            TokenOwner::Key(id) => format!("{id}{}", blake3::keyed_hash(self.0.as_bytes(), &id.0)),
        }
    }

    /// Returns `None` unless `token` derives from this grant. The owner's key may no longer work.
    pub fn owner_of(&self, token: &[u8]) -> Option<TokenOwner> {
        let token_owner = match token.len() == 2 * blake3::OUT_LEN {
            true => TokenOwner::Unnamed,
            false => {
                TokenOwner::Key(str::from_utf8(token.get(..KEY_ID_DIGITS)?).ok()?.parse().ok()?)
            }
        };
        bool::from(self.token(token_owner).as_bytes().ct_eq(token)).then_some(token_owner)
    }
}

impl TokenKey {
    pub fn new(secret: &str) -> Option<Self> {
        let secret = secret.trim().as_bytes();
        (secret.len() >= MIN_SECRET_BYTES)
            .then(|| Self(blake3::derive_key("forkyard sandbox access token v1", secret)))
    }

    /// The grant for a sandbox's commands and files.
    pub fn access(&self, id: &SandboxId) -> Grant {
        Grant(blake3::keyed_hash(&self.0, id.as_str().as_bytes()))
    }

    /// The grant for those of a sandbox's previews that are not public.
    pub fn traffic(&self, id: &SandboxId) -> Grant {
        self.grant("forkyard sandbox traffic token v1", id.as_str())
    }

    /// The id by which tokens name a key from `api_keys`. It does not depend on the key's position
    /// in that list.
    pub fn id_of_configured(&self, api_key: &str) -> KeyId {
        let mut id = [0; 16];
        let mut hasher = self.hasher("forkyard configured key id v1");
        hasher.update(api_key.as_bytes()).finalize_xof().fill(&mut id);
        KeyId(id)
    }

    /// The id of the sandbox that an idempotency key makes. Each API key has its own space of
    /// idempotency keys.
    pub fn id_for(&self, api_key: &[u8], idempotency_key: &[u8]) -> SandboxId {
        let mut hasher = self.hasher("forkyard idempotent sandbox id v1");
        hasher.update(blake3::hash(api_key).as_bytes()).update(idempotency_key);
        let mut entropy = [0; 10];
        hasher.finalize_xof().fill(&mut entropy);
        SandboxId::from_entropy(entropy)
    }

    /// A digest of a request's arguments. It is keyed, since the catalog stores it and the
    /// arguments contain values that must not be guessed.
    pub fn digest_of(&self, arguments: &[u8]) -> u64 {
        let mut digest = [0; 8];
        self.hasher("forkyard request digest v1")
            .update(arguments)
            .finalize_xof()
            .fill(&mut digest);
        u64::from_le_bytes(digest)
    }

    /// Makes a token that states `statement` about a team, and is valid for one `purpose` only.
    pub fn sign(
        &self,
        purpose: &str,
        team: &TeamName,
        statement: &str,
        token_owner: TokenOwner,
    ) -> String {
        let signed = format!("{team}~{statement}");
        format!("{signed}~{}", self.grant(purpose, &signed).token(token_owner))
    }

    pub fn verify<'a>(
        &self,
        purpose: &str,
        token: &'a str,
    ) -> Option<(TeamName, &'a str, TokenOwner)> {
        let (signed, proof) = token.rsplit_once('~')?;
        let token_owner = self.grant(purpose, signed).owner_of(proof.as_bytes())?;
        let (team, statement) = signed.split_once('~')?;
        Some((team.parse().ok()?, statement, token_owner))
    }

    fn grant(&self, purpose: &str, subject: &str) -> Grant {
        Grant(self.hasher(purpose).update(subject.as_bytes()).finalize())
    }

    fn hasher(&self, purpose: &str) -> blake3::Hasher {
        blake3::Hasher::new_keyed(&blake3::derive_key(purpose, &self.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: TokenOwner = TokenOwner::Key(KeyId([1; 16]));

    fn tokens(secret: &str) -> TokenKey {
        TokenKey::new(&secret.repeat(MIN_SECRET_BYTES)).unwrap()
    }

    #[test]
    fn a_token_depends_on_the_secret_the_id_and_the_owner_alone() {
        let token = |secret, id: &str, token_owner| {
            tokens(secret).access(&id.parse().unwrap()).token(token_owner)
        };
        assert_eq!(token("s", "a", KEY), token("s", "a", KEY));
        for other in
            [token("s", "b", KEY), token("t", "a", KEY), token("s", "a", TokenOwner::Unnamed)]
        {
            assert_ne!(token("s", "a", KEY), other);
        }
        assert!(TokenKey::new("short").is_none());
    }

    #[test]
    fn a_token_cannot_shed_its_owner_or_take_another() {
        let grant = tokens("s").access(&"a".parse().unwrap());
        let token = grant.token(KEY);
        assert_eq!(grant.owner_of(token.as_bytes()), Some(KEY));
        let proof = &token[KEY_ID_DIGITS..];
        for changed in [proof, &format!("{}{proof}", KeyId([2; 16])), &token[1..], "", "é"] {
            assert_eq!(grant.owner_of(changed.as_bytes()), None);
        }
    }

    #[test]
    fn the_first_releases_tokens_are_accepted() {
        let tokens = tokens("s");
        let id = "a".parse().unwrap();
        let token_owner = |grant: Grant, token: &str| grant.owner_of(token.as_bytes());
        let access = "24a903efd7db47934205b00374c617fcb7a8482b9a90eda5071c7f0745faa858";
        let traffic = "af6d5bc21240281525fb8146b736dcefc396cf42764ca960e32b9f4449bbb4e6";
        let volume = "lab~v~c82f97f595181751193aa4a38bc0470224f3b983cbda25e5cf1bb4c482fbd2dc";
        assert_eq!(token_owner(tokens.access(&id), access), Some(TokenOwner::Unnamed));
        assert_eq!(token_owner(tokens.traffic(&id), traffic), Some(TokenOwner::Unnamed));
        let said = ("lab".parse().unwrap(), "v", TokenOwner::Unnamed);
        assert_eq!(tokens.verify("forkyard volume token v1", volume), Some(said));
    }
}
