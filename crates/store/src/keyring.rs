//! A process's object keys, and the one cipher that every encrypted object is made of.
//!
//! An object is one or more *pieces*, each of which opens by itself: the key's id, a random nonce,
//! and the bytes under AES-256-GCM. The AES key is derived from the object's name and the piece's
//! offset, so a piece opens nowhere else, and only writes of that one piece could share a nonce.
//! Neither the key nor the nonce changes a piece's size. So a reader may mix pieces from two
//! attempts at an upload, or from before and after a change of keys.

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use forkyard_model::{Encryption, KeyClass, ObjectKey, SealingKeyId};
use forkyard_snapshot_format::FormatError;
use parking_lot::RwLock;

use crate::Error;

/// How much longer a piece is than its contents: the id, the nonce and the tag.
pub(crate) const PIECE_OVERHEAD: usize = 4 + NONCE_LEN + 16;

/// The default keyring has no key, and writes plaintext, as a region at format level 1 does.
#[derive(Default)]
pub struct Keyring(RwLock<State>);

#[derive(Default)]
struct State {
    keys: Vec<ObjectKey>,
    encryption: Option<Encryption>,
}

impl Keyring {
    pub fn new(keys: Vec<ObjectKey>, encryption: Option<Encryption>) -> Self {
        Self(RwLock::new(State { keys, encryption }))
    }

    /// Adds keys. No key is forgotten, since a running guest may still read what it encrypts.
    pub fn add(&self, keys: Vec<ObjectKey>) {
        let known = &mut self.0.write().keys;
        for key in keys {
            if !known.contains(&key) {
                known.push(key);
            }
        }
    }

    /// Adopts the region's choice of key. A region that encrypts never stops, so `None` changes
    /// nothing.
    pub fn follow(&self, encryption: Option<Encryption>) {
        let state = &mut self.0.write();
        state.encryption = encryption.or(state.encryption);
    }

    pub fn encryption(&self) -> Option<Encryption> {
        self.0.read().encryption
    }

    /// The key that this process writes with, or `None` while the region does not encrypt.
    pub(crate) fn writer(&self) -> Result<Option<Writer>, Error> {
        let writer =
            || self.writer_of(KeyClass::Data).or_else(|_| self.writer_of(KeyClass::Control));
        self.encryption().map(|_| writer()).transpose()
    }

    /// Returns the region's key of that class and never another, so that no node writes what the
    /// others cannot read.
    pub(crate) fn writer_of(&self, class: KeyClass) -> Result<Writer, Error> {
        let id = self.encryption().ok_or(Error::NotEncrypting)?.key;
        self.find(id, class).map(Writer).ok_or(Error::LacksKey(id))
    }

    pub(crate) fn check_plaintext_allowed(&self) -> Result<(), FormatError> {
        match self.encryption() {
            Some(Encryption { has_plaintext: false, .. }) => Err(FormatError::NotEncrypted),
            _ => Ok(()),
        }
    }

    pub(crate) fn decrypt(
        &self,
        class: KeyClass,
        name: &str,
        offset: u64,
        piece: &[u8],
    ) -> Result<Vec<u8>, FormatError> {
        let (&id, rest) = piece.split_first_chunk().ok_or(FormatError::Checksum)?;
        let (&nonce, body) = rest.split_first_chunk().ok_or(FormatError::Checksum)?;
        let key = self.find(SealingKeyId(id), class).ok_or(FormatError::Key(SealingKeyId(id)))?;
        let nonce = Nonce::assume_unique_for_key(nonce);
        let mut body = body.to_vec();
        let opened = cipher(&key, name, offset).open_in_place(nonce, Aad::empty(), &mut body);
        let length = opened.map_err(|_| FormatError::Checksum)?.len();
        body.truncate(length);
        Ok(body)
    }

    fn find(&self, id: SealingKeyId, class: KeyClass) -> Option<ObjectKey> {
        self.0.read().keys.iter().find(|key| (key.id, key.class) == (id, class)).cloned()
    }
}

/// Encrypts one object, all of it under one key.
#[derive(Clone)]
pub(crate) struct Writer(ObjectKey);

impl Writer {
    pub fn class(&self) -> KeyClass {
        self.0.class
    }

    /// Appends `contents` to `out` as the piece at `offset` of the object `name`.
    pub fn encrypt(&self, name: &str, offset: u64, contents: &[u8], out: &mut Vec<u8>) {
        let nonce = rand::random::<[u8; NONCE_LEN]>();
        out.reserve(contents.len() + PIECE_OVERHEAD);
        out.extend(self.0.id.0);
        out.extend(nonce);
        let start = out.len();
        out.extend_from_slice(contents);
        let cipher = cipher(&self.0, name, offset);
        let nonce = Nonce::assume_unique_for_key(nonce);
        let tag = cipher.seal_in_place_separate_tag(nonce, Aad::empty(), &mut out[start..]);
        out.extend_from_slice(tag.expect("a piece is far below GCM's limit of 64 GiB").as_ref());
    }
}

fn cipher(key: &ObjectKey, name: &str, offset: u64) -> LessSafeKey {
    let mut hasher = blake3::Hasher::new_keyed(&key.secret);
    let derived = hasher.update(&offset.to_le_bytes()).update(name.as_bytes()).finalize();
    LessSafeKey::new(UnboundKey::new(&AES_256_GCM, derived.as_bytes()).expect("a hash is 32 bytes"))
}
