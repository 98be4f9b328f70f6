//! The worker's folder, which one worker at a time locks. A crash leaves all of it for the next
//! worker, which clears `scratch` if the pager has gone too. Each small file is replaced
//! atomically.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use forkyard_model::ClusterId;

use crate::error::Error;

/// The subfolder for sockets, VMMs' folders and disk layers.
pub const SCRATCH: &str = "scratch";
pub const CACHE: &str = "cache";

/// The file that names the folder's region. Its one line is the format's version, a space and the
/// id.
const CLUSTER: &str = "cluster";
const VERSION: &str = "1";
/// An empty file that marks a worker as superseded. Without it, the next start would take the name
/// back, and end the sandboxes of the name's new owner.
const SUPERSEDED: &str = "superseded";

pub struct Folder {
    path: PathBuf,
    _lock: File,
}

impl Folder {
    /// Locks the folder, and makes it the working directory.
    pub fn enter(path: &Path) -> Result<Self, Error> {
        let failed = |source| Error::Folder { path: path.to_owned(), source };
        DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(failed)?;
        let lock = File::create(path.join("lock")).map_err(failed)?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => Error::FolderInUse(path.to_owned()),
            TryLockError::Error(source) => failed(source),
        })?;
        if path.join(SUPERSEDED).exists() {
            return Err(Error::WasSuperseded(path.join(SUPERSEDED)));
        }
        std::env::set_current_dir(path).map_err(failed)?;
        Ok(Self { path: path.to_owned(), _lock: lock })
    }

    pub fn has_joined(path: &Path) -> bool {
        path.join(CLUSTER).exists()
    }

    pub fn mark_superseded(&self) {
        if let Err(error) = write_atomically(SUPERSEDED.as_ref(), &[]) {
            tracing::error!(%error, "cannot note that it has no place; do not start it again");
        }
    }

    /// Clears what an earlier pager left.
    pub fn clear_scratch(&self) -> Result<(), Error> {
        // The folders are private, because guests' memory and disks pass through them.
        let mut private = DirBuilder::new();
        private.recursive(true).mode(0o700);
        let cleared = remove_tree(SCRATCH.as_ref());
        let made =
            cleared.and_then(|()| private.create(SCRATCH)).and_then(|()| private.create(CACHE));
        made.map_err(|source| Error::Folder { path: self.path.clone(), source })
    }

    /// The region that this folder belongs to. A new folder awaits `ask_control`, and belongs to
    /// that region from then on.
    pub async fn cluster(
        &self,
        ask_control: impl Future<Output = Result<ClusterId, Error>>,
    ) -> Result<ClusterId, Error> {
        let failed = |source| Error::Folder { path: self.path.clone(), source };
        match fs::read_to_string(CLUSTER) {
            Ok(line) => parse(&line).ok_or_else(|| {
                failed(io::Error::other("its `cluster` file is damaged, or from a later release"))
            }),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let cluster = ask_control.await?;
                write_atomically(CLUSTER.as_ref(), format!("{VERSION} {cluster}\n").as_bytes())
                    .map_err(failed)?;
                Ok(cluster)
            }
            Err(error) => Err(failed(error)),
        }
    }
}

fn parse(line: &str) -> Option<ClusterId> {
    line.strip_prefix(VERSION)?.strip_prefix(' ')?.trim().parse().ok()
}

/// Removes a folder with all that is in it. A folder that does not exist is no error.
pub fn remove_tree(path: &Path) -> io::Result<()> {
    fs::remove_dir_all(path)
        .or_else(|e| if e.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(e) })
}

pub fn write_atomically(path: &Path, contents: &[u8]) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let dir = path.parent().unwrap_or(&path);
    let mut file = tempfile::NamedTempFile::new_in(dir)?;
    file.write_all(contents)?;
    file.as_file().sync_all()?;
    file.persist(&path)?;
    File::open(dir)?.sync_all()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_of_the_cluster_file_opens_and_no_other_does() {
        assert_eq!(parse("1 07070707070707070707070707070707\n"), Some(ClusterId([7; 16])));
        assert_eq!(parse("10 07070707070707070707070707070707\n"), None);
        assert_eq!(parse("1 0707\n"), None);
    }
}
