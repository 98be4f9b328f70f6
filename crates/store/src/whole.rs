//! Encrypts the objects that are written and read whole: a header, and then all of it as one piece.

use bytes::Bytes;
use forkyard_model::KeyClass;
use forkyard_snapshot_format::FormatError;
use object_store::path::Path as Key;

use crate::keyring::{PIECE_OVERHEAD, Writer};
use crate::{Error, Keyring};

const DATA_HEADER: &[u8; 4] = b"\x02FYE";
const CONTROL_HEADER: &[u8; 4] = b"\x02FYC";

/// How much longer such an object is for being encrypted.
pub(crate) const OVERHEAD: u64 = (DATA_HEADER.len() + PIECE_OVERHEAD) as u64;

/// The class of an encrypted object's key, and its piece. `None` for any other object.
pub(crate) fn split(object: &[u8]) -> Option<(KeyClass, &[u8])> {
    match object.split_first_chunk()? {
        (DATA_HEADER, piece) => Some((KeyClass::Data, piece)),
        (CONTROL_HEADER, piece) => Some((KeyClass::Control, piece)),
        _ => None,
    }
}

impl Writer {
    pub fn encrypt_whole(&self, key: &Key, contents: &[u8]) -> Bytes {
        let mut object = match self.class() {
            KeyClass::Data => DATA_HEADER.to_vec(),
            KeyClass::Control => CONTROL_HEADER.to_vec(),
        };
        self.encrypt(key.as_ref(), 0, contents, &mut object);
        object.into()
    }
}

impl Keyring {
    /// Returns the object to store under `key`, which is encrypted if the region encrypts.
    pub(crate) fn wrap(&self, key: &Key, contents: Bytes) -> Result<Bytes, Error> {
        Ok(match self.writer()? {
            Some(writer) => writer.encrypt_whole(key, &contents),
            None => contents,
        })
    }

    /// The contents of what is stored under `key`.
    pub(crate) fn unwrap(&self, key: &Key, object: &Bytes) -> Result<Bytes, FormatError> {
        match split(object) {
            Some((class, piece)) => self.decrypt(class, key.as_ref(), 0, piece).map(Bytes::from),
            None => self.check_plaintext_allowed().map(|()| object.clone()),
        }
    }
}
