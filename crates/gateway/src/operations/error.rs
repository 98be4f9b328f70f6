//! The ways in which an operation fails.

use std::time::Duration;

use forkyard_catalog::{EndReason, Rejection};
use forkyard_gateway_core::{CallError, StartError};
use forkyard_model::{InvalidSpec, SandboxId, SecretName, WorkerName};
use forkyard_rpc::ControlError;
use forkyard_rpc::control::Located;

pub type Outcome<T> = Result<T, OperationError>;

#[derive(Debug, thiserror::Error)]
pub enum OperationError {
    #[error(transparent)]
    Invalid(#[from] InvalidSpec),
    #[error(transparent)]
    Seal(#[from] forkyard_encryption::Error),
    #[error(transparent)]
    CannotEncrypt(#[from] crate::sealing::CannotEncrypt),
    #[error("this region allows a timeout of at most {} seconds; ask for no more", .0.as_secs())]
    OverMaxLifetime(Duration),
    /// A call to control failed, and nothing has changed.
    #[error(transparent)]
    Control(#[from] ControlError),
    /// Control did not confirm a change, which may have been made or not.
    #[error("{0}; the request may still take effect")]
    Undecided(ControlError),
    #[error(
        "this gateway has no `store` in its config, which builds and volumes' files need; give it the workers'"
    )]
    NoStore,
    #[error("{}", forkyard_rpc::chain(.0))]
    Store(forkyard_store::Error),
    #[error("secret {0} was not found")]
    UnknownSecret(SecretName),
    #[error(
        "a header rule that names a secret needs a key with the scope `secrets`; ask an operator for \
         one, or fork a sandbox or a snapshot that has the rule"
    )]
    NamesASecret,
    #[error("sandbox {id} did not start: {reason}")]
    NotStarted { id: SandboxId, reason: String },
    #[error("that idempotency key made sandbox {id}, which has ended ({reason}); use a new key")]
    KeySpent { id: SandboxId, reason: EndReason },
    #[error(
        "cannot reach {worker}, the worker of sandbox {id} ({cause}), so its state is unknown; \
         try again when that worker is back"
    )]
    Unreachable { id: SandboxId, worker: WorkerName, cause: String },
    #[error(
        "the network policy of sandbox {id} is stored, but its worker, {worker}, has not confirmed \
         it ({cause}), so the old one may still hold; try again, or kill the sandbox"
    )]
    NotEnforced { id: SandboxId, worker: WorkerName, cause: String },
    #[error(
        "the undo of {command:?} in sandbox {id} was ordered but is not confirmed. Another would \
         take back one more command, so wait for its worker and control, and list its checkpoints"
    )]
    UndoUnconfirmed { id: SandboxId, command: String },
    #[error(
        "the snapshot of sandbox {0} is still not in the store, and may yet arrive; check its \
         worker's log and the object store"
    )]
    SlowUpload(SandboxId),
    #[error("the gateway dropped the request ({0}); list the sandboxes to see what it made")]
    Interrupted(#[from] tokio::task::JoinError),
}

impl OperationError {
    /// Why control said no, if that is what happened.
    pub fn rejection(&self) -> Option<&Rejection> {
        match self {
            Self::Control(ControlError::Rejected(rejection)) => Some(rejection),
            _ => None,
        }
    }

    pub(super) fn unreachable(Located { sandbox, .. }: &Located, cause: String) -> Self {
        Self::Unreachable { id: sandbox.id.clone(), worker: sandbox.worker.clone(), cause }
    }

    /// Converts a failure to learn how a committed change turned out, so that no client repeats it.
    pub(super) fn after_a_commit(self) -> Self {
        match self {
            Self::Control(error) => failed_write(error),
            other => other,
        }
    }
}

impl CallError for OperationError {
    fn rejection(&self) -> Option<&Rejection> {
        Self::rejection(self)
    }

    fn is_unavailable(&self) -> bool {
        matches!(self, Self::Control(ControlError::Unavailable { .. }))
    }
}

impl From<StartError<Self>> for OperationError {
    fn from(error: StartError<Self>) -> Self {
        match error {
            StartError::NotStarted { id, reason } => Self::NotStarted { id, reason },
            StartError::Unreachable { id, worker, cause } => {
                Self::Unreachable { id, worker, cause }
            }
            StartError::Control(error) => error,
        }
    }
}

impl From<forkyard_volume::Error> for OperationError {
    fn from(error: forkyard_volume::Error) -> Self {
        match error {
            forkyard_volume::Error::Control(error) => failed_write(error),
            forkyard_volume::Error::Store(error) => Self::Store(error),
        }
    }
}

impl From<Rejection> for OperationError {
    fn from(rejection: Rejection) -> Self {
        Self::Control(ControlError::Rejected(rejection))
    }
}

/// Converts the failure of a call that changes the catalog. With no answer, it may yet take effect.
pub fn failed_write(error: ControlError) -> OperationError {
    match error {
        ControlError::Unavailable { .. } => OperationError::Undecided(error),
        error => error.into(),
    }
}
