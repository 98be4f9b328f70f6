//! The parts of a request, each refused in the API's own form rather than the framework's.

use std::time::Duration;

use axum::Json;
use axum::body::Bytes;
use axum::extract::{FromRequest, FromRequestParts, Path, Query, Request};
use forkyard_model::{Placement, SandboxId};
use http::StatusCode;
use http::request::Parts;
use serde::de::DeserializeOwned;

use crate::api_error::ApiError;

/// Holds the largest metadata and environment even if every character is escaped.
pub const MAX_BODY_BYTES: usize = 2 << 20;
const BODY_WITHIN: Duration = Duration::from_secs(60);

/// A JSON object, whatever the content type says, since `curl -d` calls it a form. No body is `{}`.
pub struct Object<T>(pub T);

impl<S: Sync + Send, T: DeserializeOwned> FromRequest<S> for Object<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &S) -> Result<Self, ApiError> {
        let body = tokio::time::timeout(BODY_WITHIN, Bytes::from_request(request, state)).await;
        let body = body.map_err(|_| {
            let message = format!("the body took over {BODY_WITHIN:?} to arrive; send it again");
            ApiError::new(StatusCode::REQUEST_TIMEOUT, message)
        })?;
        let body = body.map_err(|rejection| match rejection.status() {
            status @ StatusCode::PAYLOAD_TOO_LARGE => ApiError::new(
                status,
                format_args!("the body is over {MAX_BODY_BYTES} bytes; put large data in files"),
            ),
            status => ApiError::new(status, rejection.body_text()),
        })?;
        let json = match body.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&body).trim_ascii() {
            [] => b"{}",
            json @ [b'{', ..] => json,
            _ => return Err(ApiError::bad_request("the body must be a JSON object")),
        };
        let Json(value) = Json::from_bytes(json).map_err(|rejection| {
            ApiError::bad_request(format_args!("{}; see /openapi.json", rejection.body_text()))
        })?;
        Ok(Self(value))
    }
}

pub struct Parameters<T>(pub T);

impl<S: Sync, T: DeserializeOwned> FromRequestParts<S> for Parameters<T> {
    type Rejection = ApiError;

    async fn from_request_parts(head: &mut Parts, _: &S) -> Result<Self, ApiError> {
        let Query(value) = Query::try_from_uri(&head.uri).map_err(|rejection| {
            ApiError::bad_request(format_args!("{}; see /openapi.json", rejection.body_text()))
        })?;
        Ok(Self(value))
    }
}

/// The sandbox in the path. A malformed id is one more id that does not exist.
pub struct Id(pub SandboxId);

impl<S: Sync + Send> FromRequestParts<S> for Id {
    type Rejection = ApiError;

    async fn from_request_parts(head: &mut Parts, state: &S) -> Result<Self, ApiError> {
        let id = match Path::<String>::from_request_parts(head, state).await {
            Ok(Path(text)) => text.parse::<SandboxId>().map_err(|error| error.to_string()),
            Err(rejection) => Err(rejection.body_text()),
        };
        id.map(Self).map_err(|cause| {
            ApiError::new(StatusCode::NOT_FOUND, format_args!("the sandbox was not found: {cause}"))
        })
    }
}

/// What the headers of a create or a fork ask for.
pub struct Placed(pub Placement);

impl<S: Sync> FromRequestParts<S> for Placed {
    type Rejection = ApiError;

    async fn from_request_parts(head: &mut Parts, _: &S) -> Result<Self, ApiError> {
        if head.headers.contains_key("idempotency-key") {
            return Err(ApiError::bad_request(
                "Idempotency-Key is not supported; leave it out, and tag the sandbox with \
                 metadata to find it again",
            ));
        }
        Ok(Self(match head.headers.get("forkyard-placement") {
            Some(value) => String::from_utf8_lossy(value.as_bytes()).parse()?,
            None => Placement::Auto,
        }))
    }
}
