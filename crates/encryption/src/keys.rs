//! The keys, and the form of a sealed value: a version byte, the key's id, a random nonce, and the
//! value under AES-256-GCM-SIV, for which a repeated nonce is no disaster.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::{PoisonError, RwLock};

use aws_lc_rs::aead::{AES_256_GCM_SIV, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use forkyard_model::{
    BuildId, DomainPattern, KeyClass, ObjectKey, Sealed, SealingKeyId, SecretRef, SnapshotId,
    TeamName,
};

use crate::Error;

pub const MAX_KEYS: usize = 64;
const MAX_FILE_BYTES: u64 = 64 << 10;
const VERSION: u8 = 1;

/// What a value is sealed for. The value opens for nothing else.
#[derive(Clone, Copy)]
pub enum Purpose<'a> {
    Variable(&'a str),
    Header(&'a DomainPattern, &'a str),
    Secret(SecretRef),
    /// The randomized placeholder of that secret.
    Placeholder(SecretRef),
    /// The command that that checkpoint came before.
    Checkpoint(SnapshotId),
    /// Why that build failed, which quotes its step.
    BuildFailure(BuildId),
}

impl Purpose<'_> {
    /// Only the last part can contain a space, so no two places read alike.
    fn bound_to(self, team: &TeamName) -> Aad<String> {
        Aad::from(match self {
            Self::Variable(name) => format!("{team} variable {name}"),
            Self::Header(domain, name) => format!("{team} header {domain} {name}"),
            Self::Secret(secret) => format!("{team} secret {secret}"),
            Self::Placeholder(secret) => format!("{team} placeholder {secret}"),
            Self::Checkpoint(snapshot) => format!("{team} checkpoint {snapshot}"),
            Self::BuildFailure(build) => format!("{team} failure {build}"),
        })
    }
}

impl fmt::Display for Purpose<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Variable(name) => write!(f, "the variable {name:.64}"),
            Self::Header(domain, name) => write!(f, "the header {name} for {domain}"),
            Self::Secret(_) => f.write_str("a secret"),
            Self::Placeholder(_) => f.write_str("a secret's placeholder"),
            Self::Checkpoint(_) => f.write_str("a checkpoint's command"),
            Self::BuildFailure(_) => f.write_str("the cause of a build's failure"),
        }
    }
}

/// The region's sealing keys. Any of them opens a value. The key that the region has chosen seals
/// or, until it has chosen, the first does.
pub struct Keys {
    keys: Vec<Key>,
    chosen: RwLock<Option<SealingKeyId>>,
}

struct Key {
    id: SealingKeyId,
    cipher: LessSafeKey,
    seed: [u8; 32],
    for_objects: [ObjectKey; 2],
}

pub(crate) fn read(file: &Path) -> io::Result<String> {
    File::open(file).and_then(|it| io::read_to_string(it.take(MAX_FILE_BYTES)))
}

/// Returns the lines that have a key, each with its number. Blank lines and comments are skipped.
pub(crate) fn key_lines(text: &str) -> Result<Vec<(usize, &str)>, Error> {
    let lines = (1..).zip(text.trim_start_matches('\u{feff}').lines().map(str::trim));
    let lines: Vec<_> = lines.filter(|(_, it)| !it.is_empty() && !it.starts_with('#')).collect();
    match lines.len() {
        1..=MAX_KEYS => Ok(lines),
        count => Err(Error::Count(count)),
    }
}

impl Keys {
    pub const FILE: &str = "sealing.keys";

    /// The text of a new file of keys.
    pub fn generate() -> String {
        hex::encode(rand::random::<[u8; 32]>()) + "\n"
    }

    /// Reads the file in the folder of a node's certificate.
    pub fn beside(certificate: &Path) -> Result<Self, Error> {
        Self::load(&certificate.with_file_name(Self::FILE))
    }

    pub fn load(file: &Path) -> Result<Self, Error> {
        Self::parse(&read(file).map_err(|source| Error::Read { file: file.into(), source })?)
    }

    /// Parses one key a line. Blank lines and comments are skipped.
    pub fn parse(text: &str) -> Result<Self, Error> {
        let key = |line: &str| {
            let mut bytes = [0; 32];
            hex::decode_to_slice(line, &mut bytes).ok()?;
            let id = *blake3::derive_key("forkyard sealing key id v1", &bytes).first_chunk()?;
            let cipher = LessSafeKey::new(UnboundKey::new(&AES_256_GCM_SIV, &bytes).ok()?);
            let seed = blake3::derive_key("forkyard region seed v1", &bytes);
            let id = SealingKeyId(id);
            let for_objects = [
                (KeyClass::Data, "forkyard data objects v1"),
                (KeyClass::Control, "forkyard control objects v1"),
            ];
            let derive = |(class, purpose)| ObjectKey {
                id,
                class,
                secret: blake3::derive_key(purpose, &bytes),
            };
            Some(Key { id, cipher, seed, for_objects: for_objects.map(derive) })
        };
        let lines = key_lines(text)?.into_iter();
        let keys = lines.map(|(number, line)| key(line).ok_or(Error::Line(number)));
        Ok(Self { keys: keys.collect::<Result<_, _>>()?, chosen: RwLock::default() })
    }

    /// The keys' ids, in the order of the file.
    pub fn ids(&self) -> impl Iterator<Item = SealingKeyId> {
        self.keys.iter().map(|key| key.id)
    }

    /// The object keys of both classes, in the order of the file.
    pub fn for_objects(&self) -> Vec<ObjectKey> {
        self.keys.iter().flat_map(|key| key.for_objects.clone()).collect()
    }

    /// Seals with the region's key from now on. A node that lacks that key seals nothing.
    pub fn choose(&self, id: SealingKeyId) -> Result<(), Error> {
        *self.chosen.write().unwrap_or_else(PoisonError::into_inner) = Some(id);
        self.sealing_key().map(drop)
    }

    fn sealing_key(&self) -> Result<&Key, Error> {
        let chosen = *self.chosen.read().unwrap_or_else(PoisonError::into_inner);
        let id = chosen.unwrap_or(self.keys[0].id);
        self.keys.iter().find(|key| key.id == id).ok_or(Error::NotTheRegions(id))
    }

    /// Derives a secret for one purpose. It comes from the last key, so it stays the same when a
    /// new key is put first.
    pub fn derive(&self, purpose: &str) -> [u8; 32] {
        blake3::keyed_hash(&self.keys[self.keys.len() - 1].seed, purpose.as_bytes()).into()
    }

    pub fn seal(&self, team: &TeamName, place: Purpose, value: &str) -> Result<Sealed, Error> {
        let Key { id, cipher, .. } = self.sealing_key()?;
        let nonce = rand::random::<[u8; NONCE_LEN]>();
        let mut body = value.as_bytes().to_vec();
        let once = Nonce::assume_unique_for_key(nonce);
        let sealed = cipher.seal_in_place_append_tag(once, place.bound_to(team), &mut body);
        sealed.map_err(|_| Error::NotSealed(place.to_string()))?;
        Ok(Sealed([&[VERSION][..], &id.0, &nonce, &body].concat()))
    }

    pub fn open(&self, team: &TeamName, place: Purpose, sealed: &Sealed) -> Result<String, Error> {
        let damaged = || Error::Damaged(place.to_string());
        let ([VERSION, _, _, _, _, rest @ ..], Some(id)) = (&sealed.0[..], sealed.key()) else {
            return Err(damaged());
        };
        let Some(Key { cipher, .. }) = self.keys.iter().find(|key| key.id == id) else {
            return Err(Error::UnknownKey { place: place.to_string(), key: id });
        };
        let (nonce, body) = rest.split_first_chunk::<NONCE_LEN>().ok_or_else(damaged)?;
        let nonce = Nonce::assume_unique_for_key(*nonce);
        let mut body = body.to_vec();
        let value = cipher.open_in_place(nonce, place.bound_to(team), &mut body);
        String::from_utf8(value.map_err(|_| damaged())?.to_vec()).map_err(|_| damaged())
    }

    pub fn seal_env(
        &self,
        team: &TeamName,
        env: &BTreeMap<String, String>,
    ) -> Result<BTreeMap<String, Sealed>, Error> {
        let seal = |(name, value): (&String, &String)| {
            Ok((name.clone(), self.seal(team, Purpose::Variable(name), value)?))
        };
        env.iter().map(seal).collect()
    }

    pub fn open_env(
        &self,
        team: &TeamName,
        env: &BTreeMap<String, Sealed>,
    ) -> Result<BTreeMap<String, String>, Error> {
        let open = |(name, value): (&String, &Sealed)| {
            Ok((name.clone(), self.open(team, Purpose::Variable(name), value)?))
        };
        env.iter().map(open).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const A: Purpose = Purpose::Variable("A");

    #[test]
    fn a_value_opens_only_whole_in_its_own_place_and_team() {
        let keys = Keys::parse(&Keys::generate()).unwrap();
        let team = TeamName::default();
        let sealed = keys.seal(&team, A, "é").unwrap();
        assert_eq!((keys.open(&team, A, &sealed).unwrap(), sealed.plain_bytes()), ("é".into(), 2));
        assert_ne!(keys.seal(&team, A, "é").unwrap(), sealed);
        assert!(keys.open(&team, Purpose::Variable("B"), &sealed).is_err());
        assert!(keys.open(&"other".parse().unwrap(), A, &sealed).is_err());
        for at in 0..sealed.0.len() {
            let mut flipped = sealed.clone();
            let cut = Sealed(sealed.0[..at].to_vec());
            flipped.0[at] ^= 1;
            assert!(keys.open(&team, A, &flipped).is_err() && keys.open(&team, A, &cut).is_err());
        }
    }

    #[test]
    fn the_first_key_seals_and_the_older_ones_still_open() {
        let old = Keys::generate();
        let new = Keys::generate();
        let team = TeamName::default();
        let both = format!("\u{feff}# Newest first\r\n{}\r\n{old}", new.to_uppercase());
        let [old, new, both] = [old, new, both].map(|text| Keys::parse(&text).unwrap());
        let earlier = old.seal(&team, A, "1").unwrap();
        assert_eq!(both.open(&team, A, &earlier).unwrap(), "1");
        assert_eq!(new.open(&team, A, &both.seal(&team, A, "2").unwrap()).unwrap(), "2");
        assert!(both.derive("a") == old.derive("a") && old.derive("a") != old.derive("b"));
        let lacking = new.open(&team, A, &earlier).unwrap_err().to_string();
        assert!(lacking.contains(&old.ids().next().unwrap().to_string()), "{lacking}");
        let old_id = old.ids().next().unwrap();
        let new_id = new.ids().next().unwrap();
        both.choose(old_id).unwrap();
        assert_eq!(both.seal(&team, A, "3").unwrap().key(), Some(old_id));
        assert!(old.choose(new_id).is_err() && old.seal(&team, A, "4").is_err());
        assert!(matches!(Keys::parse("# none"), Err(Error::Count(0))));
        assert!(matches!(Keys::parse("\nabcd"), Err(Error::Line(2))));
    }
}
