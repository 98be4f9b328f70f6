//! The one form that every failure takes over HTTP. The API, the proxy and builds all use it.

use std::fmt::Display;

use axum::Json;
use axum::response::{IntoResponse, Response};
use forkyard_api_types::{ErrorBody, ErrorKind};
use forkyard_catalog::{FsError, Rejection};
use forkyard_model::InvalidSpec;
use forkyard_rpc::ControlError;
use http::{HeaderValue, StatusCode};

use crate::operations::OperationError;

/// The limit on a message, which may quote a request that is far longer than is worth reading.
const MAX_MESSAGE_CHARS: usize = 4000;

#[derive(Debug)]
pub struct ApiError {
    body: ErrorBody,
    retry: RetryHint,
}

/// What the answer's headers tell a client that repeats requests by itself.
#[derive(Debug, Clone, Copy)]
enum RetryHint {
    Unspecified,
    AfterOneSecond,
    Never,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        let message = message.to_string().chars().take(MAX_MESSAGE_CHARS).collect();
        let callers = status.is_client_error() || status == StatusCode::NOT_IMPLEMENTED;
        let kind = if callers { ErrorKind::Request } else { ErrorKind::Infrastructure };
        let body = ErrorBody { code: status.as_u16(), message, kind, error_code: None };
        Self { body, retry: RetryHint::Unspecified }
    }

    /// Overrides the kind, where a status that was chosen to suit the SDKs implies the wrong one.
    pub fn of_kind(mut self, kind: ErrorKind) -> Self {
        self.body.kind = kind;
        self
    }

    /// Adds E2B's name for the failure.
    fn with_error_code(mut self, error_code: &str) -> Self {
        self.body.error_code = Some(error_code.into());
        self
    }

    /// Puts what the failure led to in front of its cause.
    pub fn after(mut self, outcome: &str) -> Self {
        self.body.message = format!("{outcome}: {}", self.body.message);
        self
    }

    pub fn into_body(self) -> ErrorBody {
        self.body
    }

    pub fn message(&self) -> &str {
        &self.body.message
    }

    pub fn status(&self) -> StatusCode {
        StatusCode::from_u16(self.body.code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)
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
        let mut response = (self.status(), Json(self.body)).into_response();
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
            OverQuota(_) => with(StatusCode::TOO_MANY_REQUESTS)
                .not_to_be_repeated()
                .with_error_code("quota_exceeded"),
            KeyReused => with(StatusCode::CONFLICT).with_error_code("idempotency_request_mismatch"),
            NoCapacity(_) | NoSuitableWorker(_) | Overtaken(_) => {
                with(StatusCode::SERVICE_UNAVAILABLE)
                    .of_kind(ErrorKind::Capacity)
                    .with_error_code("sandbox_capacity_unavailable")
            }
            WorkerSilent(_) | Pausing(_) | NoVariant(_) => with(StatusCode::SERVICE_UNAVAILABLE),
            NotCaptured(_) | Superseded(_) | StaleEpoch(_) | OrderClosed(_) | IdTaken(_)
            | Collected(_) => with(StatusCode::INTERNAL_SERVER_ERROR).not_to_be_repeated(),
        }
    }
}
