//! The one form that every failure takes over HTTP.

use std::fmt::Display;

use axum::Json;
use axum::response::{IntoResponse, Response};
use forkyard_catalog::Rejection;
use forkyard_model::InvalidSpec;
use forkyard_rpc::ControlError;
use http::{HeaderValue, StatusCode};
use serde::Serialize;
use utoipa::ToSchema;

use crate::operations::OperationError;

/// A message may quote the request, which may be far longer than is worth reading.
const MAX_MESSAGE_CHARS: usize = 4000;

#[derive(Debug, Serialize, ToSchema)]
#[schema(as = Error)]
pub struct ApiError {
    /// The HTTP status.
    code: u16,
    /// The cause, and what to do about it.
    message: String,
    #[serde(skip)]
    may_have_had_effect: bool,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        let message = message.to_string().chars().take(MAX_MESSAGE_CHARS).collect();
        Self { code: status.as_u16(), message, may_have_had_effect: false }
    }

    pub fn bad_request(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    /// The SDKs repeat even a POST after a 502 or 503, unless they are told not to.
    pub fn not_to_be_repeated(self) -> Self {
        Self { may_have_had_effect: true, ..self }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let mut response = (status, Json(&self)).into_response();
        if self.may_have_had_effect {
            response.headers_mut().insert("should-retry", HeaderValue::from_static("false"));
        }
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
        match &error {
            OperationError::Invalid(_) | OperationError::OtherSize { .. } => {
                Self::bad_request(error)
            }
            OperationError::Control(ControlError::Rejected(rejection)) => {
                Self::new(status_of(rejection), error)
            }
            OperationError::Control(_) => Self::new(StatusCode::SERVICE_UNAVAILABLE, error),
            OperationError::Undecided(_) => {
                Self::new(StatusCode::SERVICE_UNAVAILABLE, error).not_to_be_repeated()
            }
            OperationError::NotStarted { .. } | OperationError::Interrupted(_) => {
                Self::new(StatusCode::INTERNAL_SERVER_ERROR, error).not_to_be_repeated()
            }
        }
    }
}

fn status_of(rejection: &Rejection) -> StatusCode {
    use Rejection::*;
    match rejection {
        UnknownSandbox(_) | Ended { .. } | UnknownTemplate { .. } => StatusCode::NOT_FOUND,
        NoCapacity(_) | Overtaken(_) | WorkerSilent(_) => StatusCode::SERVICE_UNAVAILABLE,
        ForkWidth(_) | Invalid(_) => StatusCode::BAD_REQUEST,
        Superseded(_) | StaleEpoch(_) | OrderClosed(_) | NotDurable(_) | IdTaken(_) => {
            StatusCode::CONFLICT
        }
    }
}
