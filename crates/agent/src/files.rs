//! Files and folders. The agent works on them as root; the caller's user says where relative paths
//! start and who owns what is made.

mod entry;
mod metadata;
pub mod tree;
mod upload;
pub mod watch;

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use forkyard_agent_protocol::envd::{Code, RpcError};
use rustix::fs::OFlags;

pub use entry::Entry;
pub use metadata::{Metadata, check_metadata};
pub use upload::Upload;

/// Keeps a FIFO or a terminal from blocking the thread that opens it.
const WITHOUT_WAITING: i32 = OFlags::NONBLOCK.union(OFlags::NOCTTY).bits() as i32;

#[derive(Debug, thiserror::Error)]
#[error("cannot {action} '{}': {cause}", path.display())]
pub struct FileError {
    action: &'static str,
    path: PathBuf,
    cause: io::Error,
}

impl FileError {
    fn of<E: Into<io::Error>>(action: &'static str, path: &Path) -> impl Fn(E) -> Self {
        move |cause| Self { action, path: path.into(), cause: cause.into() }
    }

    pub fn is_disk_full(&self) -> bool {
        matches!(self.cause.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
    }
}

impl From<FileError> for RpcError {
    fn from(error: FileError) -> Self {
        let code = match error.cause.kind() {
            ErrorKind::NotFound => Code::NotFound,
            ErrorKind::AlreadyExists => Code::AlreadyExists,
            ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => Code::PermissionDenied,
            ErrorKind::InvalidInput
            | ErrorKind::InvalidFilename
            | ErrorKind::IsADirectory
            | ErrorKind::NotADirectory => Code::InvalidArgument,
            // The SDKs would report `resource_exhausted` as a rate limit.
            ErrorKind::StorageFull
            | ErrorKind::CrossesDevices
            | ErrorKind::DirectoryNotEmpty
            | ErrorKind::ResourceBusy => Code::FailedPrecondition,
            _ => Code::Internal,
        };
        Self::new(code, error.to_string())
    }
}

/// Runs file I/O on another thread. The disk may be streaming from object storage, and commands'
/// output must not wait for it.
pub async fn run_blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(done) => done,
        Err(error) => std::panic::resume_unwind(error.into_panic()),
    }
}

pub fn open_to_read(path: &Path) -> Result<File, FileError> {
    let file = File::options().read(true).custom_flags(WITHOUT_WAITING).open(path);
    file.and_then(regular).map_err(FileError::of("read", path))
}

pub fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into_owned()
}

fn regular(file: File) -> io::Result<File> {
    match file.metadata()?.file_type() {
        kind if kind.is_file() => Ok(file),
        kind if kind.is_dir() => Err(ErrorKind::IsADirectory.into()),
        _ => Err(io::Error::new(ErrorKind::InvalidInput, "not a regular file")),
    }
}
