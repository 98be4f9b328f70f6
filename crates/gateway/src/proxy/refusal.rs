//! What the proxy says when it has no answer from a guest.
//!
//! The SDKs match words in a 502: "was not found" means that the sandbox has ended or is paused,
//! and "port is not open" means that it runs. No other message may contain either phrase.

use std::fmt::Display;

use axum::Json;
use axum::response::{IntoResponse, Response};
use forkyard_agent_protocol::link::AGENT_PORT;
use forkyard_api_types::ErrorKind;
use forkyard_catalog::{EndReason, Rejection};
use forkyard_model::SandboxId;
use forkyard_rpc::ControlError;
use http::StatusCode;
use serde_json::json;

use super::upstream::AttemptError;
use crate::api_error::ApiError;
use crate::locations::SandboxLocation;

pub fn not_found(message: impl Display) -> ApiError {
    ApiError::new(StatusCode::BAD_GATEWAY, message).of_kind(ErrorKind::Request)
}

fn failed(message: impl Display) -> ApiError {
    ApiError::new(StatusCode::BAD_GATEWAY, message).of_kind(ErrorKind::Infrastructure)
}

pub fn lookup_failed(error: ControlError) -> ApiError {
    match error {
        ControlError::Rejected(rejection) => gone(rejection),
        error => ApiError::new(StatusCode::SERVICE_UNAVAILABLE, error),
    }
}

/// The error for a caller who has not shown that the sandbox is theirs. It leaves out why the
/// sandbox ended, since that may quote its console.
pub fn without_reason(id: &SandboxId, error: ControlError) -> ApiError {
    match error {
        ControlError::Rejected(_) => absent(id),
        error => lookup_failed(error),
    }
}

pub fn absent(id: &SandboxId) -> ApiError {
    not_found(format_args!("sandbox {id} was not found; GET /sandboxes/{id} tells its team why"))
}

pub fn gone(rejection: Rejection) -> ApiError {
    use EndReason::*;
    match rejection {
        Rejection::Ended {
            reason: Failed(_) | NotStarted(_) | WorkerRestarted(_) | WorkerRemoved(_) | NotInBackup,
            ..
        } => failed(rejection),
        _ => not_found(rejection),
    }
}

pub fn paused(location: &SandboxLocation) -> ApiError {
    if location.transit.is_some() {
        return run_replaced(location);
    }
    not_found(format_args!(
        "sandbox {} was not found running: it is paused or pausing; connect to it or resume it",
        location.id
    ))
}

pub fn run_replaced(location: &SandboxLocation) -> ApiError {
    failed(format_args!(
        "sandbox {} was rolled back, resumed or moved while the request was under way",
        location.id
    ))
}

/// The error for a failed attempt on a sandbox that, as far as control knows, still runs.
pub fn attempt_failed(location: &SandboxLocation, port: u16, failure: &AttemptError) -> ApiError {
    let id = &location.id;
    let worker = &location.worker;
    match failure {
        AttemptError::NoRun => failed(format_args!(
            "sandbox {id} was not found on its worker, {worker}: it is still starting or has just \
             ended; GET /sandboxes/{id} tells which"
        )),
        AttemptError::Unreachable(cause) | AttemptError::Broken(cause) => failed(format_args!(
            "cannot reach {worker}, the worker of sandbox {id} ({cause}); try again when it is back"
        )),
        AttemptError::PortClosed => not_found(format_args!(
            "sandbox {id} is running, but the port is not open: nothing in it listens on {port}"
        )),
        AttemptError::Busy => ApiError::new(
            StatusCode::TOO_MANY_REQUESTS,
            format_args!("sandbox {id} has as many connections as it may; close some first"),
        ),
        AttemptError::BadToken => failed(format_args!(
            "{worker} refuses this gateway's token for sandbox {id}; give every gateway the \
             `token_secret` that the sandbox was made under"
        )),
        AttemptError::NoAnswer if port == AGENT_PORT => failed(format_args!(
            "the agent in sandbox {id} did not answer, so its port is not open; the sandbox may \
             be overloaded or ending: try again, or kill it"
        )),
        AttemptError::NoAnswer => not_found(format_args!(
            "the server on port {port} of sandbox {id} hung up, or did not answer in HTTP"
        )),
    }
}

/// The answer to an expired signature. E2B's clients compare the whole body, so it has no `kind`.
pub fn expired() -> Response {
    let body = json!({"code": 401, "message": "signature is already expired"});
    marked((StatusCode::UNAUTHORIZED, Json(body)))
}

/// Marks an answer as the gateway's own. No guest can forge the mark, since the relay drops such
/// headers.
pub fn marked(answer: impl IntoResponse) -> Response {
    ([("forkyard-answered-by", "gateway")], answer).into_response()
}
