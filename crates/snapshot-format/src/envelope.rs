//! The envelope of every object that is read whole: a header, a checksum, and compression.

use std::io::Read;

use crate::FormatError;

const VERSION: u8 = 1;

/// The envelope for one kind of object.
#[derive(Debug, Clone, Copy)]
pub struct Envelope {
    letter: u8,
    what: &'static str,
    /// The limit on the size of the object, and on that of its body once expanded.
    pub max_bytes: u64,
}

impl Envelope {
    pub const MANIFEST: Self = Self { letter: b'M', what: "a manifest", max_bytes: 256 << 20 };
    pub const BACKUP: Self = Self { letter: b'B', what: "a backup", max_bytes: 256 << 20 };
    pub const STORY: Self = Self { letter: b'S', what: "a story", max_bytes: 16 << 20 };
    pub const ANCESTORS: Self =
        Self { letter: b'A', what: "a list of regions", max_bytes: 1 << 20 };

    pub fn encode(self, body: &[u8]) -> Result<Vec<u8>, FormatError> {
        if body.len() as u64 > self.max_bytes {
            return Err(FormatError::malformed(format!("it is too large for {}", self.what)));
        }
        let body = zstd::bulk::compress(body, 1).map_err(FormatError::malformed)?;
        let header = [VERSION, b'F', b'Y', self.letter];
        Ok([&header[..], blake3::hash(&body).as_bytes(), &body].concat())
    }

    pub fn decode(self, object: &[u8]) -> Result<Vec<u8>, FormatError> {
        let rest = match object.split_first_chunk() {
            Some((&[version, b'F', b'Y', letter], rest)) if letter == self.letter => {
                (version == VERSION).then_some(rest).ok_or(FormatError::Version(version))?
            }
            _ => return Err(FormatError::malformed(format!("it is not {}", self.what))),
        };
        let (_, packed) = (rest.split_first_chunk::<32>())
            .filter(|(checksum, packed)| blake3::hash(packed) == **checksum)
            .ok_or(FormatError::Checksum)?;
        let mut body = Vec::new();
        zstd::Decoder::with_buffer(packed)
            .and_then(|decoder| decoder.take(self.max_bytes).read_to_end(&mut body))
            .map_err(FormatError::malformed)?;
        Ok(body)
    }
}
