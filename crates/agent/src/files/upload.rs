//! A file being written.
//!
//! The file is written in place, as `cp` does, so the links, modes and watchers of an existing file
//! stay. If the upload fails, a file that it made is removed, which gives a full disk its space
//! back.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{OpenOptionsExt, fchown};
use std::path::PathBuf;

use super::metadata::{self, Metadata};
use super::{FileError, WITHOUT_WAITING, regular, tree};
use crate::users::User;

pub struct Upload {
    path: PathBuf,
    file: File,
    remove_on_drop: bool,
}

impl Upload {
    pub fn begin(path: PathBuf, owner: &User, metadata: &Metadata) -> Result<Self, FileError> {
        tree::make_parents(&path, owner)?;
        let mut options = File::options();
        options.write(true).custom_flags(WITHOUT_WAITING);
        let (file, is_new) = match options.clone().create_new(true).open(&path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                (options.create(true).truncate(true).open(&path).and_then(regular), false)
            }
            made => (made, true),
        };
        let file = file.map_err(FileError::of("write", &path))?;
        let upload = Self { path, file, remove_on_drop: is_new };
        upload.set_attributes(owner, metadata).map_err(FileError::of("write", &upload.path))?;
        Ok(upload)
    }

    fn set_attributes(&self, owner: &User, metadata: &Metadata) -> io::Result<()> {
        match fchown(&self.file, Some(owner.uid), Some(owner.gid)) {
            // Files under /proc can be written but not given away.
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {}
            given => given?,
        }
        Ok(metadata::replace(&self.file, &self.path, metadata)?)
    }

    pub fn append(mut self, chunk: &[u8]) -> Result<Self, FileError> {
        self.file.write_all(chunk).map_err(FileError::of("write", &self.path))?;
        Ok(self)
    }

    pub fn keep(mut self) {
        self.remove_on_drop = false;
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if self.remove_on_drop {
            let _ = fs::remove_file(&self.path);
        }
    }
}
