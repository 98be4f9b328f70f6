use std::io;
use std::path::PathBuf;

use forkyard_model::SealingKeyId;
use forkyard_snapshot_format::FormatError;

type Cause = Box<dyn std::error::Error + Send + Sync>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Trying again later may succeed.
    #[error(
        "cannot use the object store {store} (check that it is running, and its endpoint and \
         credentials)"
    )]
    Unavailable { store: String, source: Cause },
    #[error("object {object} is missing from the store")]
    Missing { object: String },
    #[error("object {object} in the store is damaged")]
    Damaged { object: String, source: FormatError },
    #[error("cannot use the folder {}", path.display())]
    Folder { path: PathBuf, source: io::Error },
    #[error("cannot prepare the object to upload")]
    Source(#[source] Cause),
    #[error(
        "the store {0} needs credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY (or, to \
         use the instance's role, leave AWS_EC2_METADATA_DISABLED and the endpoint unset)"
    )]
    NoCredentials(String),
    #[error(
        "the region encrypts with key {0}, which is missing here; add it to `sealing.keys` or, on a \
         control node, copy the `control.keys` that `forkyard certs keys` makes"
    )]
    LacksKey(SealingKeyId),
    #[error("the region does not encrypt yet; run `forkyard cluster upgrade`")]
    NotEncrypting,
}

impl Error {
    pub(crate) fn unavailable(store: impl ToString, source: impl Into<Cause>) -> Self {
        crate::stats::errors("unavailable").increment(1);
        Self::Unavailable { store: store.to_string(), source: source.into() }
    }

    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Unavailable { .. })
    }

    pub(crate) fn is_forbidden(&self) -> bool {
        let Self::Unavailable { source, .. } = self else { return false };
        matches!(source.downcast_ref(), Some(object_store::Error::PermissionDenied { .. }))
    }

    /// Whether asking again at once may help. A refusal of the credentials needs an operator.
    pub(crate) fn is_retryable(&self) -> bool {
        use object_store::Error::{PermissionDenied, Unauthenticated};
        let Self::Unavailable { source, .. } = self else { return false };
        !matches!(source.downcast_ref(), Some(PermissionDenied { .. } | Unauthenticated { .. }))
    }
}
