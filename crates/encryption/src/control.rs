//! The file that gives control nodes their object keys. No other key can be derived from what is in
//! it.

use std::path::Path;

use forkyard_model::{KeyClass, ObjectKey, SealingKeyId};

use crate::keys::{key_lines, read};
use crate::{Error, Keys};

/// The keys for backups and for the lines of stories that control writes.
pub struct ControlKeys(pub Vec<ObjectKey>);

impl ControlKeys {
    pub const FILE: &str = "control.keys";

    /// Reads the file in the folder of a node's certificate. Where nodes share a folder, the
    /// sealing keys there serve instead.
    pub fn beside(certificate: &Path) -> Result<Self, Error> {
        let file = certificate.with_file_name(Self::FILE);
        match read(&file) {
            Ok(text) => Self::parse(&text),
            Err(source) if file.exists() => Err(Error::ReadControl { file, source }),
            Err(source) => match Keys::beside(certificate) {
                Ok(keys) => Ok(Self::of(&keys)),
                Err(_) => Err(Error::ReadControl { file, source }),
            },
        }
    }

    pub fn of(keys: &Keys) -> Self {
        let mut keys = keys.for_objects();
        keys.retain(|key| key.class == KeyClass::Control);
        Self(keys)
    }

    pub fn ids(&self) -> Vec<SealingKeyId> {
        self.0.iter().map(|key| key.id).collect()
    }

    /// The text of the file. A line has the sealing key's id, the derived key, and a checksum of
    /// the two. Without the checksum, a mistyped key would pass for the right one.
    pub fn text(&self) -> String {
        let line =
            |key: &ObjectKey| format!("{} {} {}\n", key.id, hex::encode(key.secret), checksum(key));
        let lines: String = self.0.iter().map(line).collect();
        format!("# Made from {} by `forkyard certs keys`\n{lines}", Keys::FILE)
    }

    fn parse(text: &str) -> Result<Self, Error> {
        let key = |line: &str| {
            let [id, secret, sum] = line.split_whitespace().collect::<Vec<_>>().try_into().ok()?;
            let id = SealingKeyId(hex::FromHex::from_hex(id).ok()?);
            let secret = hex::FromHex::from_hex(secret).ok()?;
            let key = ObjectKey { id, class: KeyClass::Control, secret };
            checksum(&key).eq_ignore_ascii_case(sum).then_some(key)
        };
        let keys = key_lines(text)?.into_iter();
        let keys = keys.map(|(number, line)| key(line).ok_or(Error::ControlLine(number)));
        keys.collect::<Result<_, _>>().map(Self)
    }
}

fn checksum(key: &ObjectKey) -> String {
    hex::encode(&blake3::keyed_hash(&key.secret, &key.id.0).as_bytes()[..4])
}

#[test]
fn the_file_has_only_controls_keys_and_shows_a_mistyped_one() {
    let sealing = "07".repeat(32);
    let keys = Keys::parse(&sealing).unwrap();
    let text = ControlKeys::of(&keys).text();
    let [data, control] = keys.for_objects().try_into().unwrap();
    assert!(!text.contains(&sealing) && !text.contains(&hex::encode(data.secret)));
    let typed = text.to_uppercase().replace('\n', "\r\n");
    assert_eq!(ControlKeys::parse(&typed).unwrap().0, std::slice::from_ref(&control));
    let mistyped = text.replace(&hex::encode(control.secret), &sealing);
    assert!(matches!(ControlKeys::parse(&mistyped), Err(Error::ControlLine(2))));
    assert!(matches!(ControlKeys::parse(&sealing), Err(Error::ControlLine(1))));
}
