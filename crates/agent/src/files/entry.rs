use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use rustix::fs::FileType;
use serde::Serialize;

use super::metadata::{self, Metadata};
use super::{FileError, name_of};
use crate::users::Accounts;

/// The end of the year 9999, after which RFC 3339 has no dates.
const LAST_SECOND: i64 = 253_402_300_799;

/// A file as the SDKs see it. A link has the type and mode of what it leads to.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    name: String,
    r#type: &'static str,
    path: String,
    /// Proto-JSON writes 64-bit integers as strings.
    size: String,
    mode: u32,
    permissions: String,
    owner: String,
    group: String,
    modified_time: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    symlink_target: Option<String>,
    #[serde(skip_serializing_if = "Metadata::is_empty")]
    metadata: Metadata,
}

impl Entry {
    pub fn at(path: &Path, accounts: &Accounts) -> Result<Self, FileError> {
        let own = fs::symlink_metadata(path)
            .map_err(|error| match error.kind() {
                // To `exists`, there is nothing below a file.
                ErrorKind::NotADirectory => ErrorKind::NotFound.into(),
                _ => error,
            })
            .map_err(FileError::of("find", path))?;
        let followed = own.is_symlink().then(|| fs::metadata(path).ok()).flatten();
        let followed = followed.as_ref().unwrap_or(&own);
        let target =
            own.is_symlink().then(|| fs::canonicalize(path).or_else(|_| fs::read_link(path)));
        let modified =
            Duration::new(own.mtime().clamp(0, LAST_SECOND) as u64, own.mtime_nsec() as u32);
        Ok(Self {
            name: name_of(path),
            r#type: match FileType::from_raw_mode(followed.mode()) {
                FileType::Directory => "FILE_TYPE_DIRECTORY",
                FileType::Symlink => "FILE_TYPE_SYMLINK",
                _ => "FILE_TYPE_FILE",
            },
            path: path.to_string_lossy().into_owned(),
            size: own.len().to_string(),
            mode: followed.mode() & 0o777,
            permissions: permissions(own.mode()),
            owner: accounts.user_name(own.uid()),
            group: accounts.group_name(own.gid()),
            modified_time: humantime::format_rfc3339_nanos(UNIX_EPOCH + modified).to_string(),
            symlink_target: target.and_then(|path| Some(path.ok()?.to_string_lossy().into_owned())),
            metadata: metadata::read(path),
        })
    }
}

fn permissions(mode: u32) -> String {
    let kind = match FileType::from_raw_mode(mode) {
        FileType::Directory => 'd',
        FileType::Symlink => 'l',
        FileType::Fifo => 'p',
        FileType::Socket => 's',
        FileType::CharacterDevice => 'c',
        FileType::BlockDevice => 'b',
        FileType::RegularFile | FileType::Unknown => '-',
    };
    let letters = "rwxrwxrwx".chars().enumerate();
    let bits =
        letters.map(|(index, letter)| if mode & (0o400 >> index) == 0 { '-' } else { letter });
    [kind].into_iter().chain(bits).collect()
}
