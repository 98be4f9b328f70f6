//! Listing, making, moving and removing.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::lchown;
use std::path::Path;

use walkdir::WalkDir;

use super::{Entry, FileError};
use crate::users::{Accounts, User};

const MAX_ENTRIES: usize = 100_000;

/// Lists a folder, depth first and in name order. Links below `folder` are listed but not entered.
pub fn list(folder: &Path, depth: usize, accounts: &Accounts) -> Result<Vec<Entry>, FileError> {
    let failed = FileError::of::<io::Error>("list", folder);
    fs::read_dir(folder).map_err(&failed)?;
    let walk = WalkDir::new(folder).min_depth(1).max_depth(depth).sort_by_file_name();
    // What a running command removes meanwhile is left out.
    let found = walk.into_iter().filter_map(|found| Entry::at(found.ok()?.path(), accounts).ok());
    let entries: Vec<Entry> = found.take(MAX_ENTRIES + 1).collect();
    if entries.len() > MAX_ENTRIES {
        let cause = format!("it has over {MAX_ENTRIES} entries; ask for less depth or a subfolder");
        return Err(failed(io::Error::new(ErrorKind::InvalidInput, cause)));
    }
    Ok(entries)
}

pub fn make_folder(path: &Path, owner: &User) -> Result<(), FileError> {
    make_parents(path, owner)?;
    make_owned(path, owner).map_err(FileError::of("make the directory", path))
}

pub fn make_parents(path: &Path, owner: &User) -> Result<(), FileError> {
    let missing: Vec<&Path> = path.ancestors().skip(1).take_while(|up| !up.is_dir()).collect();
    for folder in missing.into_iter().rev() {
        match make_owned(folder, owner) {
            // Another upload got there first.
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            made => made.map_err(FileError::of("make the directory", folder))?,
        }
    }
    Ok(())
}

fn make_owned(folder: &Path, owner: &User) -> io::Result<()> {
    match fs::create_dir(folder) {
        Ok(()) => lchown(folder, Some(owner.uid), Some(owner.gid)),
        Err(error) if error.kind() == ErrorKind::AlreadyExists && !folder.is_dir() => {
            Err(io::Error::new(ErrorKind::NotADirectory, "it exists and is not a directory"))
        }
        Err(error) => Err(error),
    }
}

pub fn rename(source: &Path, destination: &Path, owner: &User) -> Result<(), FileError> {
    fs::symlink_metadata(source).map_err(FileError::of("move", source))?;
    make_parents(destination, owner)?;
    fs::rename(source, destination).map_err(FileError::of("move to", destination))
}

/// Removing what is not there succeeds.
pub fn remove(path: &Path) -> Result<(), FileError> {
    let removed = match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::IsADirectory && path.file_name().is_some() => {
            fs::remove_dir_all(path)
        }
        removed => removed,
    };
    match removed {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed.map_err(FileError::of("remove", path)),
    }
}
