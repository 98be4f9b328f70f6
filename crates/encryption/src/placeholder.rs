//! `${e2b.secrets.NAME}` and `${e2b.secrets.v2.RANDOM}`, which stand for a secret in a header.

use std::fmt;

use forkyard_model::{SecretName, SecretRef};

const OPENING: &str = "${e2b.";
const SECRETS: &str = "secrets.";
const RANDOMIZED: &str = "v2.";

/// The text between `${e2b.secrets.` and `}`. A randomized placeholder is a credential, so this
/// type has no `Debug`.
pub struct Placeholder(String);

pub(crate) enum Piece<'a> {
    Text(&'a str),
    Secret(Placeholder),
}

impl Placeholder {
    pub fn named(name: &SecretName) -> Self {
        Self(name.to_string())
    }

    pub fn random() -> Self {
        Self(format!("{RANDOMIZED}{}", hex::encode(rand::random::<[u8; 20]>())))
    }

    pub fn is_randomized(&self) -> bool {
        self.0.starts_with(RANDOMIZED)
    }

    /// The reference by which the catalog knows this placeholder's secret.
    pub fn reference(&self) -> SecretRef {
        let mut reference = [0; 16];
        let mut hasher = blake3::Hasher::new_derive_key("forkyard secret reference v1");
        hasher.update(self.0.as_bytes()).finalize_xof().fill(&mut reference);
        SecretRef(reference)
    }

    /// Splits a header's value. The error completes "the header ...".
    pub(crate) fn split(mut value: &str) -> Result<Vec<Piece<'_>>, &'static str> {
        let mut pieces = Vec::new();
        while let Some((text, rest)) = value.split_once(OPENING) {
            let (inside, rest) = rest.split_once('}').ok_or("has a placeholder with no `}`")?;
            let name = inside.strip_prefix(SECRETS).ok_or(
                "has a placeholder that is not a secret's, and there is no workload identity",
            )?;
            let name = name.parse().map_err(|_| "has a placeholder that no secret can have")?;
            pieces.extend([Piece::Text(text), Piece::Secret(Self::named(&name))]);
            value = rest;
        }
        pieces.push(Piece::Text(value));
        Ok(pieces)
    }
}

impl fmt::Display for Placeholder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{OPENING}{SECRETS}{}}}", self.0)
    }
}
