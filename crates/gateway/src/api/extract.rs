//! Extracts the parts of a request in any dialect, and refuses a bad one with an [`ApiError`].

use std::fmt::Display;
use std::str::FromStr;
use std::time::Duration;

use axum::Json;
use axum::body::Bytes;
use axum::extract::{FromRequest, FromRequestParts, Path, Query, Request};
use forkyard_model::{Placement, SandboxId, SecretName, SnapshotName};
use http::StatusCode;
use http::request::Parts;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::api_error::ApiError;

pub const IDEMPOTENCY_HEADER: &str = "idempotency-key";
/// The limit on a body. The largest metadata and environment fit, even if every character is
/// escaped.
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
                format_args!(
                    "the body is over {MAX_BODY_BYTES} bytes; put large data in files, and split \
                     a wide fork into several"
                ),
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

/// The body of a route that takes no fields. A client that sends one means something else.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct EmptyBody {}

/// Refuses an `Idempotency-Key` on a route that acts again each time, so that a client does not
/// think that a repeat is safe.
pub struct NoIdempotencyKey;

impl<S: Sync> FromRequestParts<S> for NoIdempotencyKey {
    type Rejection = ApiError;

    async fn from_request_parts(head: &mut Parts, _: &S) -> Result<Self, ApiError> {
        match head.headers.contains_key(IDEMPOTENCY_HEADER) {
            true => Err(ApiError::unsupported("Idempotency-Key", "only create takes one")),
            false => Ok(Self),
        }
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

/// The id of the sandbox in the path. A malformed id gets a 404, like any id that does not exist.
pub struct Id(pub SandboxId);

impl<S: Sync + Send> FromRequestParts<S> for Id {
    type Rejection = ApiError;

    async fn from_request_parts(head: &mut Parts, state: &S) -> Result<Self, ApiError> {
        in_path("sandbox", head, state).await.map(Self)
    }
}

/// The name or id of the snapshot in the path.
pub struct SnapshotInPath(pub SnapshotName);

impl<S: Sync + Send> FromRequestParts<S> for SnapshotInPath {
    type Rejection = ApiError;

    async fn from_request_parts(head: &mut Parts, state: &S) -> Result<Self, ApiError> {
        in_path("snapshot", head, state).await.map(Self)
    }
}

/// The name or id of the secret in the path.
pub struct SecretInPath(pub SecretName);

impl<S: Sync + Send> FromRequestParts<S> for SecretInPath {
    type Rejection = ApiError;

    async fn from_request_parts(head: &mut Parts, state: &S) -> Result<Self, ApiError> {
        in_path("secret", head, state).await.map(Self)
    }
}

/// The parameters of the path. A malformed one gets a 404, like any name that does not exist.
pub struct PathParameters<T>(pub T);

impl<S: Sync + Send, T: DeserializeOwned + Send> FromRequestParts<S> for PathParameters<T> {
    type Rejection = ApiError;

    async fn from_request_parts(head: &mut Parts, state: &S) -> Result<Self, ApiError> {
        let named = Path::from_request_parts(head, state).await.map(|Path(named)| Self(named));
        named.map_err(|why| {
            ApiError::new(
                StatusCode::NOT_FOUND,
                format_args!("it was not found: {}", why.body_text()),
            )
        })
    }
}

async fn in_path<T: FromStr<Err: Display>>(
    what: &str,
    head: &mut Parts,
    state: &(impl Sync + Send),
) -> Result<T, ApiError> {
    let name = match Path::<String>::from_request_parts(head, state).await {
        Ok(Path(text)) => text.parse::<T>().map_err(|error| error.to_string()),
        Err(rejection) => Err(rejection.body_text()),
    };
    name.map_err(|cause| {
        ApiError::new(StatusCode::NOT_FOUND, format_args!("the {what} was not found: {cause}"))
    })
}

/// Where a request asks its sandboxes to run.
pub struct PlacementHeader(pub Placement);

impl<S: Sync> FromRequestParts<S> for PlacementHeader {
    type Rejection = ApiError;

    async fn from_request_parts(head: &mut Parts, _: &S) -> Result<Self, ApiError> {
        Ok(Self(match head.headers.get("forkyard-placement") {
            Some(value) => String::from_utf8_lossy(value.as_bytes()).parse()?,
            None => Placement::Auto,
        }))
    }
}
