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

/// The first reason why a VM can no longer be served. Its worker waits for one, and ends the run.
#[derive(Clone, Default)]
pub(crate) struct FailureSignal(tokio::sync::watch::Sender<Option<String>>);

impl FailureSignal {
    pub fn raise(&self, error: &Error) {
        self.0.send_modify(|reason| {
            reason.get_or_insert_with(|| forkyard_rpc::chain(error));
        });
    }

    pub fn check(&self) -> Result<(), Error> {
        self.0.borrow().clone().map_or(Ok(()), |reason| Err(Error::Lost(reason)))
    }

    pub async fn raised(&self) -> String {
        let mut reason = self.0.subscribe();
        let reason = reason.wait_for(Option::is_some).await;
        reason.ok().and_then(|reason| reason.clone()).unwrap_or_default()
    }
}
