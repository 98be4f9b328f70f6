//! How an encrypted layer stores each frame, and its index: a length, and then one piece.

use forkyard_model::KeyClass;
use forkyard_snapshot_format::{ENCRYPTION_BYTES, FormatError};

use crate::Keyring;
use crate::keyring::{PIECE_OVERHEAD, Writer};

const _: () = assert!(ENCRYPTION_BYTES == size_of::<u32>() + PIECE_OVERHEAD);

pub(crate) fn encrypt(writer: &Writer, name: &str, offset: u64, frame: &[u8], out: &mut Vec<u8>) {
    out.extend((frame.len() as u32).to_le_bytes());
    writer.encrypt(name, offset, frame, out);
}

pub(crate) fn decrypt(
    keyring: &Keyring,
    name: &str,
    offset: u64,
    stored: &[u8],
) -> Result<Vec<u8>, FormatError> {
    if stored_length(stored) != stored.len() {
        return Err(FormatError::Checksum);
    }
    keyring.decrypt(KeyClass::Data, name, offset, &stored[size_of::<u32>()..])
}

/// The stored length of the frame that `bytes` start with. If they are too few to tell, it is the
/// least that a frame can have.
pub(crate) fn stored_length(bytes: &[u8]) -> usize {
    ENCRYPTION_BYTES + bytes.first_chunk().map_or(0, |length| u32::from_le_bytes(*length) as usize)
}
