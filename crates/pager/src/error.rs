use std::io;

use forkyard_sys::SystemError;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    System(#[from] SystemError),
    #[error(transparent)]
    Store(#[from] forkyard_store::Error),
    #[error(transparent)]
    Location(#[from] forkyard_store::InvalidLocation),
    #[error(transparent)]
    Certificate(#[from] forkyard_tls::Error),
    /// The contents of a layer or a VM are gone for good.
    #[error("{0}")]
    Lost(String),
    #[error(
        "the disk of its worker's host is full, and the guest is waiting to write; free some space"
    )]
    DiskFull,
    /// The worker broke the order of calls.
    #[error("the pager cannot do that: {0}")]
    Misuse(&'static str),
}

impl Error {
    /// Whether the store may answer if it is asked again.
    pub(crate) fn is_transient(&self) -> bool {
        matches!(self, Self::Store(error) if error.is_transient())
    }

    pub(crate) fn is_lack_of_space(&self) -> bool {
        use io::ErrorKind::{QuotaExceeded, StorageFull};
        matches!(self, Self::System(error) if matches!(error.kind(), StorageFull | QuotaExceeded))
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(error: tokio::task::JoinError) -> Self {
        SystemError::new("finish a task in the pager", error).into()
    }
}

impl From<Error> for tonic::Status {
    fn from(error: Error) -> Self {
        Self::internal(forkyard_rpc::chain(&error))
    }
}
