//! Finds out who sent a request, and whether its key may make it. Every dialect uses this check.

use std::sync::Arc;
use std::time::SystemTime;

use axum::extract::{FromRequestParts, MatchedPath, Request, State};
use axum::middleware::Next;
use axum::response::Response;
use forkyard_catalog::ApiKey;
use forkyard_model::{KeyRef, Scope, TeamName, UnixMillis};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Method, StatusCode};

use crate::api_error::ApiError;
use crate::caller::{API_KEY_HEADER, Caller};
use crate::keyring::{Keyring, KnownKey};

/// What a key with `read` may GET. Anything else that is not listed in `scope_for` needs `write`.
const READS: [&str; 27] = [
    "/events",
    "/sandboxes",
    "/sandboxes/{sandboxID}",
    "/sandboxes/{sandboxID}/checkpoints",
    "/sandboxes/{sandboxID}/memory",
    "/sandboxes/{sandboxID}/metrics",
    "/sandboxes/{sandboxID}/tree",
    "/sandboxes/{sandboxID}/usage",
    "/snapshots",
    "/team",
    "/teams",
    "/templates",
    "/templates/aliases/{alias}",
    "/templates/{templateID}/builds",
    "/templates/{templateID}/builds/{buildID}/status",
    "/templates/{templateID}/tags",
    "/tree",
    "/usage",
    "/v1/sandboxes",
    "/v1/sandboxes/{id}",
    "/v1/sandboxes/{id}/lifecycle",
    "/v1/snapshots",
    "/v1/snapshots/{id}",
    "/v2/sandboxes",
    "/v2/templates",
    "/v2/templates/{templateID}",
    "/volumes",
];

/// Prometheus calls this route, and can send a key only as a bearer token.
pub const TARGETS: &str = "/region/targets";
/// E2B's command line sends its key here as a bearer token.
pub const TEAMS: &str = "/teams";

/// Only `admit` makes a `Caller`, so a route that has been left outside it serves nobody.
impl<S: Sync> FromRequestParts<S> for Caller {
    type Rejection = ApiError;

    async fn from_request_parts(head: &mut Parts, _: &S) -> Result<Self, ApiError> {
        let caller = head.extensions.get().cloned();
        caller.ok_or_else(|| ApiError::new(StatusCode::UNAUTHORIZED, "no API key was checked"))
    }
}

/// The credential in an `Authorization: Bearer` header.
pub fn bearer(header: &HeaderValue) -> Option<&[u8]> {
    let (scheme, credential) = header.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| credential.trim().as_bytes())
}

/// Admits requests to the routes that take their key in `X-API-KEY`.
pub async fn authenticate(
    State(keyring): State<Arc<Keyring>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let key = key_of(request.uri().path(), request.headers()).map(<[u8]>::to_vec);
    admit(&keyring, key, "send a key in X-API-KEY", request, next).await
}

pub fn key_of<'a>(path: &str, headers: &'a HeaderMap) -> Option<&'a [u8]> {
    let bearer = headers.get(http::header::AUTHORIZATION).and_then(bearer);
    let bearer = bearer.filter(|_| [TARGETS, TEAMS].contains(&path));
    headers.get(API_KEY_HEADER).map(|key| key.as_bytes()).or(bearer)
}

fn scope_for(method: &Method, route: &str) -> Scope {
    match route.split('/').nth(1) {
        _ if route == TARGETS => Scope::Monitor,
        Some("region") => Scope::Operator,
        // Every team would start its sandboxes from what this one chose.
        _ if (method, route) == (&Method::PATCH, "/v2/templates/{templateID}") => Scope::Operator,
        Some("secrets") => Scope::Secrets,
        Some("audit") => Scope::Audit,
        _ if method.is_safe() && READS.contains(&route) => Scope::Read,
        _ => Scope::Write,
    }
}

/// Passes a request on with its [`Caller`]. `cure` says how its dialect sends a key.
pub async fn admit(
    keyring: &Keyring,
    key: Option<Vec<u8>>,
    cure: &str,
    mut request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let route = request.extensions().get::<MatchedPath>().map_or("", MatchedPath::as_str);
    // The region's format level decides which tokens are given out. No operator's route gives any.
    if !keyring.is_filled() && !route.starts_with("/region") {
        keyring.refresh().await;
    }
    let caller = identify(keyring, key, cure).await?;
    let Caller { team, key, .. } = &caller;
    let method = request.method();
    let needed = scope_for(method, route);
    let path = request.uri().path();
    // An operator must be able to undo a rate that is too low, and a busy team must not
    // blind the monitoring.
    if !(matches!(needed, Scope::Operator | Scope::Monitor) && caller.may(needed)) {
        count_request(keyring, team)?;
    }
    let allowed = caller.may(needed);
    // The request is logged before it is served, so that a client cannot avoid the log by hanging
    // up.
    if !(allowed && method.is_safe() && needed != Scope::Write) {
        let path = format_args!("{path:.200}");
        tracing::info!(target: "forkyard::audit", %team, %key, %method, %path, allowed, "asked");
    }
    if !allowed {
        let message = format_args!(
            "{method} {route} needs a key with the scope `{}`; ask an operator for one",
            needed.as_str()
        );
        return Err(ApiError::new(StatusCode::FORBIDDEN, message));
    }
    request.extensions_mut().insert(caller);
    Ok(next.run(request).await)
}

pub fn count_request(keyring: &Keyring, team: &TeamName) -> Result<(), ApiError> {
    keyring.count_request(team).map_err(|rate| {
        ApiError::too_fast(format_args!(
            "team {team} has a quota of {rate} requests a second; slow down, or ask an operator to \
             raise it"
        ))
    })
}

pub async fn identify(
    keyring: &Keyring,
    key: Option<Vec<u8>>,
    cure: &str,
) -> Result<Caller, ApiError> {
    let refused = |fault| {
        ApiError::new(
            StatusCode::UNAUTHORIZED,
            format_args!(
                "{fault}; {cure} (`forkyard key issue` makes one, and `forkyard dev` writes its own to the \
         file `env` in its folder)"
            ),
        )
    };
    let key = key.ok_or_else(|| refused("the request has no API key"))?;
    let mut known = keyring.find(&key);
    if known.is_none() {
        // Another gateway may have issued it a moment ago.
        keyring.refresh().await;
        known = keyring.find(&key);
    }
    match known {
        Some(KnownKey::Configured(key, id)) => Ok(Caller {
            team: TeamName::default(),
            key,
            token_owner: keyring.token_owner(id),
            scopes: Scope::ALL.into(),
        }),
        Some(KnownKey::Issued(key)) if key.revoked_at.is_some() => {
            Err(refused("the API key has been revoked"))
        }
        Some(KnownKey::Issued(key)) if key.expires_at <= UnixMillis::from(SystemTime::now()) => {
            Err(refused("the API key has expired"))
        }
        Some(KnownKey::Issued(ApiKey { team, id, scopes, .. })) => Ok(Caller {
            team,
            key: KeyRef::Issued(id),
            token_owner: keyring.token_owner(id),
            scopes,
        }),
        None if keyring.is_filled() => Err(refused("the API key is not one of this region's")),
        None => Err(ApiError::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "this gateway has reached no control node yet, so it cannot check the API key",
        )),
    }
}
