//! The one form that every failure takes over HTTP. The API, the proxy and builds all use it.

use std::fmt::Display;

use axum::Json;
use axum::response::{IntoResponse, Response};
use forkyard_catalog::{FsError, Rejection};
use forkyard_model::InvalidSpec;
use forkyard_rpc::ControlError;
use http::{HeaderValue, StatusCode};
use serde::Serialize;
use utoipa::ToSchema;

use crate::operations::OperationError;

/// The limit on a message, which may quote a request that is far longer than is worth reading.
const MAX_MESSAGE_CHARS: usize = 4000;

#[derive(Debug, Serialize, ToSchema)]
#[schema(as = Error)]
pub struct ApiError {
    /// The HTTP status.
    code: u16,
    /// The cause, and what to do about it.
    message: String,
    kind: Kind,
    /// E2B's name for the failure, where it has one.
    #[serde(skip_serializing_if = "Option::is_none")]
    error_code: Option<&'static str>,
    #[serde(skip)]
    retry: RetryHint,
}

/// What the answer's headers tell a client that repeats requests by itself.
#[derive(Debug, Clone, Copy)]
enum RetryHint {
    Unspecified,
    AfterOneSecond,
    Never,
}

/// Whose failure it is. A command's own failure is never an HTTP error.
#[derive(Debug, Clone, Copy, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = ErrorKind)]
pub enum Kind {
    /// The caller's mistake.
    Request,
    /// The region is full.
    Capacity,
    /// Forkyard or its host failed, so another try may work.
    Infrastructure,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        let message = message.to_string().chars().take(MAX_MESSAGE_CHARS).collect();
        let callers = status.is_client_error() || status == StatusCode::NOT_IMPLEMENTED;
        let kind = if callers { Kind::Request } else { Kind::Infrastructure };
        Self {
            code: status.as_u16(),
            message,
            kind,
            error_code: None,
            retry: RetryHint::Unspecified,
        }
    }

    /// Overrides the kind, where a status that was chosen to suit the SDKs implies the wrong one.
    pub fn of_kind(self, kind: Kind) -> Self {
        Self { kind, ..self }
    }

    /// Puts what the failure led to in front of its cause.
    pub fn after(self, outcome: &str) -> Self {
        Self { message: format!("{outcome}: {}", self.message), ..self }
    }

    pub fn message(&self) -> &str {
        &self.message
    }

    pub fn status(&self) -> StatusCode {
        StatusCode::from_u16(self.code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)
    }

    pub fn unsupported(field: &str, reason: &str) -> Self {
        Self::bad_request(format_args!("{field} is not supported: {reason}; leave it out"))
    }

    pub fn bad_request(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn too_fast(message: impl Display) -> Self {
        Self {
            retry: RetryHint::AfterOneSecond,
            ..Self::new(StatusCode::TOO_MANY_REQUESTS, message)
        }
    }

    /// Tells the SDKs not to retry. Otherwise they repeat even a POST after a 502 or 503.
    pub fn not_to_be_repeated(self) -> Self {
        Self { retry: RetryHint::Never, ..self }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status(), Json(&self)).into_response();
        let (name, value) = match self.retry {
            RetryHint::Unspecified => return response,
            RetryHint::AfterOneSecond => ("retry-after", "1"),
            RetryHint::Never => ("should-retry", "false"),
        };
        response.headers_mut().insert(name, HeaderValue::from_static(value));
        response
    }
}

impl From<InvalidSpec> for ApiError {
    fn from(error: InvalidSpec) -> Self {
        Self::bad_request(error)
    }
}

impl From<OperationError> for ApiError {
    fn from(error: OperationError) -> Self {
        use OperationError::*;
        match &error {
            Invalid(_) | OverMaxLifetime(_) | Seal(forkyard_encryption::Error::Rule(_)) => {
                Self::bad_request(error)
            }
            Seal(_) => Self::new(StatusCode::INTERNAL_SERVER_ERROR, error),
            NoStore => Self::new(StatusCode::NOT_IMPLEMENTED, error),
            Store(forkyard_store::Error::Source(cause)) => Self::bad_request(format_args!(
                "cannot read the upload: {}",
                forkyard_rpc::chain(&**cause)
            )),
            Store(cause) if cause.is_transient() => {
                Self::new(StatusCode::SERVICE_UNAVAILABLE, error)
            }
            Store(_) => Self::new(StatusCode::INTERNAL_SERVER_ERROR, error),
            UnknownSecret(_) => Self::new(StatusCode::NOT_FOUND, error),
            NamesASecret => Self::new(StatusCode::FORBIDDEN, error),
            KeySpent { .. } => Self::new(StatusCode::CONFLICT, error),
            Control(ControlError::Rejected(rejection)) => Self::rejected(rejection),
            Control(_) | NotEnforced { .. } => Self::new(StatusCode::SERVICE_UNAVAILABLE, error),
            Undecided(_)
            | Unreachable { .. }
            | UndoUnconfirmed { .. }
            | SlowUpload(_)
            | CannotEncrypt(_) => {
                Self::new(StatusCode::SERVICE_UNAVAILABLE, error).not_to_be_repeated()
            }
            NotStarted { .. } | Interrupted(_) => {
                Self::new(StatusCode::INTERNAL_SERVER_ERROR, error).not_to_be_repeated()
            }
        }
    }
}

impl ApiError {
    /// The SDKs take any 409 from a pause to mean that the sandbox is safely paused, so nothing
    /// else that a pause can meet has that status.
    fn rejected(rejection: &Rejection) -> Self {
        use Rejection::*;
        let with = |status| Self::new(status, rejection);
        match rejection {
            UnknownSandbox(_)
            | Ended { .. }
            | UnknownTemplate { .. }
            | UnknownSnapshot(_)
            | UnknownTeam(_)
            | UnknownKey(_)
            | UnknownWorker(_) => with(StatusCode::NOT_FOUND),
            NotFound(_) | Path(FsError::Missing) => with(StatusCode::NOT_FOUND),
            Path(FsError::Exists | FsError::Stale | FsError::NotEmpty) => {
                with(StatusCode::CONFLICT)
            }
            ForkWidth(_) | Invalid(_) | Path(_) => with(StatusCode::BAD_REQUEST),
            Paused(_) | NoCheckpoint(_) | NotDurable(_) | Conflict(_) => with(StatusCode::CONFLICT),
            OverQuota(_) => Self {
                error_code: Some("quota_exceeded"),
                ..with(StatusCode::TOO_MANY_REQUESTS).not_to_be_repeated()
            },
            KeyReused => Self {
                error_code: Some("idempotency_request_mismatch"),
                ..with(StatusCode::CONFLICT)
            },
            NoCapacity(_) | Overtaken(_) => Self {
                error_code: Some("sandbox_capacity_unavailable"),
                ..with(StatusCode::SERVICE_UNAVAILABLE).of_kind(Kind::Capacity)
            },
            WorkerSilent(_) | Pausing(_) => with(StatusCode::SERVICE_UNAVAILABLE),
            NotCaptured(_) | Superseded(_) | StaleEpoch(_) | OrderClosed(_) | IdTaken(_)
            | Collected(_) => with(StatusCode::INTERNAL_SERVER_ERROR).not_to_be_repeated(),
        }
    }
}
