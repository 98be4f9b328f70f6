//! The keys, and the form of a sealed value: a version byte, the key's id, a random nonce, and the
//! value under AES-256-GCM-SIV, for which a repeated nonce is no disaster.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use aws_lc_rs::aead::{AES_256_GCM_SIV, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use forkyard_model::{DomainPattern, Sealed, SealingKeyId, SecretRef, TeamName};

use crate::Error;

pub const MAX_KEYS: usize = 64;
const MAX_FILE_BYTES: u64 = 64 << 10;
const VERSION: u8 = 1;

/// What a value is for. It opens for nothing else.
#[derive(Clone, Copy)]
pub enum Place<'a> {
    Variable(&'a str),
    Header(&'a DomainPattern, &'a str),
    Secret(SecretRef),
    /// The randomized placeholder of that secret.
    Placeholder(SecretRef),
}

impl Place<'_> {
    /// Only the last part can hold a space, so no two places read alike.
    fn bound_to(self, team: &TeamName) -> Aad<String> {
        Aad::from(match self {
            Self::Variable(name) => format!("{team} variable {name}"),
            Self::Header(domain, name) => format!("{team} header {domain} {name}"),
            Self::Secret(secret) => format!("{team} secret {secret}"),
            Self::Placeholder(secret) => format!("{team} placeholder {secret}"),
        })
    }
}

impl fmt::Display for Place<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Variable(name) => write!(f, "the variable {name:.64}"),
            Self::Header(domain, name) => write!(f, "the header {name} for {domain}"),
            Self::Secret(_) => f.write_str("a secret"),
            Self::Placeholder(_) => f.write_str("a secret's placeholder"),
        }
    }
}

/// The first seals, and any opens.
pub struct Keys(Vec<Key>);

struct Key {
    id: SealingKeyId,
    cipher: LessSafeKey,
    seed: [u8; 32],
}

impl Keys {
    pub const FILE: &str = "sealing.keys";

    /// The text of a new file of keys.
    pub fn generate() -> String {
        hex::encode(rand::random::<[u8; 32]>()) + "\n"
    }

    /// From the file in the folder of a node's certificate.
    pub fn beside(certificate: &Path) -> Result<Self, Error> {
        let file = certificate.with_file_name(Self::FILE);
        let text = File::open(&file).and_then(|it| io::read_to_string(it.take(MAX_FILE_BYTES)));
        Self::parse(&text.map_err(|source| Error::Read { file, source })?)
    }

    /// A key a line. Blank lines and comments are passed over.
    pub fn parse(text: &str) -> Result<Self, Error> {
        let key = |line: &str| {
            let mut bytes = [0; 32];
            hex::decode_to_slice(line, &mut bytes).ok()?;
            let id = *blake3::derive_key("forkyard sealing key id v1", &bytes).first_chunk()?;
            let cipher = LessSafeKey::new(UnboundKey::new(&AES_256_GCM_SIV, &bytes).ok()?);
            let seed = blake3::derive_key("forkyard region seed v1", &bytes);
            Some(Key { id: SealingKeyId(id), cipher, seed })
        };
        let lines = (1..).zip(text.trim_start_matches('\u{feff}').lines().map(str::trim));
        let lines = lines.filter(|(_, line)| !line.is_empty() && !line.starts_with('#'));
        let keys = lines.map(|(number, line)| key(line).ok_or(Error::Line(number)));
        let keys: Vec<_> = keys.collect::<Result<_, _>>()?;
        match keys.len() {
            1..=MAX_KEYS => Ok(Self(keys)),
            count => Err(Error::Count(count)),
        }
    }

    /// In the order of the file.
    pub fn ids(&self) -> impl Iterator<Item = SealingKeyId> {
        self.0.iter().map(|key| key.id)
    }

    /// A secret for one purpose. It comes from the last key, so putting a new one first keeps it.
    pub fn derive(&self, purpose: &str) -> [u8; 32] {
        blake3::keyed_hash(&self.0[self.0.len() - 1].seed, purpose.as_bytes()).into()
    }

    pub fn seal(&self, team: &TeamName, place: Place, value: &str) -> Result<Sealed, Error> {
        let (Key { id, cipher, .. }, nonce) = (&self.0[0], rand::random::<[u8; NONCE_LEN]>());
        let mut body = value.as_bytes().to_vec();
        let once = Nonce::assume_unique_for_key(nonce);
        let sealed = cipher.seal_in_place_append_tag(once, place.bound_to(team), &mut body);
        sealed.map_err(|_| Error::NotSealed(place.to_string()))?;
        Ok(Sealed([&[VERSION][..], &id.0, &nonce, &body].concat()))
    }

    pub fn open(&self, team: &TeamName, place: Place, sealed: &Sealed) -> Result<String, Error> {
        let damaged = || Error::Damaged(place.to_string());
        let ([VERSION, _, _, _, _, rest @ ..], Some(id)) = (&sealed.0[..], sealed.key()) else {
            return Err(damaged());
        };
        let Some(Key { cipher, .. }) = self.0.iter().find(|key| key.id == id) else {
            return Err(Error::UnknownKey { place: place.to_string(), key: id });
        };
        let (nonce, body) = rest.split_first_chunk::<NONCE_LEN>().ok_or_else(damaged)?;
        let (nonce, mut body) = (Nonce::assume_unique_for_key(*nonce), body.to_vec());
        let value = cipher.open_in_place(nonce, place.bound_to(team), &mut body);
        String::from_utf8(value.map_err(|_| damaged())?.to_vec()).map_err(|_| damaged())
    }

    pub fn seal_env(
        &self,
        team: &TeamName,
        env: &BTreeMap<String, String>,
    ) -> Result<BTreeMap<String, Sealed>, Error> {
        let seal = |(name, value): (&String, &String)| {
            Ok((name.clone(), self.seal(team, Place::Variable(name), value)?))
        };
        env.iter().map(seal).collect()
    }

    pub fn open_env(
        &self,
        team: &TeamName,
        env: &BTreeMap<String, Sealed>,
    ) -> Result<BTreeMap<String, String>, Error> {
        let open = |(name, value): (&String, &Sealed)| {
            Ok((name.clone(), self.open(team, Place::Variable(name), value)?))
        };
        env.iter().map(open).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const A: Place = Place::Variable("A");

    #[test]
    fn a_value_opens_only_whole_in_its_own_place_and_team() {
        let (keys, team) = (Keys::parse(&Keys::generate()).unwrap(), TeamName::default());
        let sealed = keys.seal(&team, A, "é").unwrap();
        assert_eq!((keys.open(&team, A, &sealed).unwrap(), sealed.plain_bytes()), ("é".into(), 2));
        assert_ne!(keys.seal(&team, A, "é").unwrap(), sealed);
        assert!(keys.open(&team, Place::Variable("B"), &sealed).is_err());
        assert!(keys.open(&"other".parse().unwrap(), A, &sealed).is_err());
        for at in 0..sealed.0.len() {
            let (mut flipped, cut) = (sealed.clone(), Sealed(sealed.0[..at].to_vec()));
            flipped.0[at] ^= 1;
            assert!(keys.open(&team, A, &flipped).is_err() && keys.open(&team, A, &cut).is_err());
        }
    }

    #[test]
    fn the_first_key_seals_and_the_older_ones_still_open() {
        let (old, new, team) = (Keys::generate(), Keys::generate(), TeamName::default());
        let both = format!("\u{feff}# Newest first\r\n{}\r\n{old}", new.to_uppercase());
        let [old, new, both] = [old, new, both].map(|text| Keys::parse(&text).unwrap());
        let earlier = old.seal(&team, A, "1").unwrap();
        assert_eq!(both.open(&team, A, &earlier).unwrap(), "1");
        assert_eq!(new.open(&team, A, &both.seal(&team, A, "2").unwrap()).unwrap(), "2");
        assert!(both.derive("a") == old.derive("a") && old.derive("a") != old.derive("b"));
        let lacking = new.open(&team, A, &earlier).unwrap_err().to_string();
        assert!(lacking.contains(&old.ids().next().unwrap().to_string()), "{lacking}");
        assert!(matches!(Keys::parse("# none"), Err(Error::Count(0))));
        assert!(matches!(Keys::parse("\nabcd"), Err(Error::Line(2))));
    }
}
