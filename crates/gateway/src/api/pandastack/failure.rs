//! PandaStack's form for a failure, and the refusal of what Forkyard does not have.

use std::fmt::Display;

use axum::Json;
use axum::response::{IntoResponse, Response};
use http::header::RETRY_AFTER;
use http::{HeaderValue, Method, StatusCode, Uri};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::api_error::ApiError;

/// The longest `ApiError` fits in this.
const MAX_ERROR_BYTES: usize = 64 << 10;
const FULL_FOR_SECONDS: &str = "5";

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = pandastack::Error)]
pub struct Failure {
    /// The message gives the cause, and what to do about it.
    #[serde(alias = "message")]
    error: String,
    /// The kind is `request`, `capacity` or `infrastructure`.
    kind: String,
}

/// Converts a failure from E2B's form, which the shared handlers and extractors produce, to
/// PandaStack's.
pub async fn convert_failure(response: Response) -> Response {
    let status = response.status();
    if status.is_success() {
        return response;
    }
    let too_fast = response.headers().get(RETRY_AFTER).cloned();
    let body = axum::body::to_bytes(response.into_body(), MAX_ERROR_BYTES).await;
    let failure = serde_json::from_slice(&body.unwrap_or_default());
    let failure =
        failure.unwrap_or(Failure { error: status.to_string(), kind: "infrastructure".into() });
    // With this header the Python SDK repeats a create, so it is sent only when nothing was made.
    let full = (failure.kind == "capacity").then_some(HeaderValue::from_static(FULL_FOR_SECONDS));
    let again = full.or(too_fast).map(|seconds| [(RETRY_AFTER, seconds)]);
    (status, again, Json(failure)).into_response()
}

/// Answers 501 and never 404, which the SDKs would take for a missing sandbox or file.
pub async fn unsupported(method: Method, uri: Uri) -> ApiError {
    let words: Vec<_> = uri.path().split('/').skip(2).collect();
    let message = match words[..] {
        ["templates" | "volumes", ..] => {
            format!("{} are not supported in this API; use E2B's, or the command line", words[0])
        }
        ["me", ..] => "accounts and tokens are not supported; an operator makes keys with \
                       `forkyard key issue`"
            .to_owned(),
        [what @ ("apps" | "databases" | "functions" | "schedules"), ..] => {
            format!("{what} are not supported; a region runs only sandboxes")
        }
        _ => format!("{method} {} is not supported; /openapi.json lists the routes", uri.path()),
    };
    ApiError::new(StatusCode::NOT_IMPLEMENTED, message)
}

pub fn malformed(cause: impl Display) -> ApiError {
    let message = format_args!(
        "the sandbox's answer was cut short, too long or malformed ({cause}); check that it runs, \
         and try again"
    );
    ApiError::new(StatusCode::BAD_GATEWAY, message)
}
