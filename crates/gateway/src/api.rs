//! The HTTP API: a folder for each dialect, beside what the dialects share.
//!
//! | Dialect | Its routes |
//! |---|---|
//! | `e2b` | What E2B's SDKs and command line call |
//! | `pandastack` | What PandaStack's SDKs call, under `/v1` |
//! | `native` | Forkyard's own routes for a team. They reuse E2B's bodies |
//! | `operator` | Forkyard's routes under `/region`. They reuse the native bodies |
//!
//! A vendor's dialect imports no other dialect. To add one, give it a folder and merge its routes
//! and its part of the OpenAPI document in [`router`].
//!
//! Each module of a dialect has a few routes, whose comments and attributes become the OpenAPI
//! document. Their bodies are in `forkyard_api_types`, except PandaStack's, and the modules here
//! convert between those and the catalog's rows. A field that asks for what Forkyard cannot do is
//! refused by name, and so is an unknown one.

mod callers;
mod e2b;
mod extract;
mod fields;
mod native;
mod openapi;
pub mod operator;
mod paging;
mod pandastack;
mod queries;

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{DefaultBodyLimit, FromRequestParts, State};
use axum::middleware::from_fn_with_state;
use axum::routing::get;
use axum::{Json, Router};
use forkyard_api_types::ErrorBody;
use forkyard_model::{Scope, TeamName};
use http::header::HOST;
use http::request::Parts;
use http::uri::Authority;
use http::{Method, StatusCode, Uri};
use utoipa::OpenApi;
use utoipa::openapi::security::{ApiKey, ApiKeyValue, SecurityScheme};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::api_error::ApiError;
use crate::caller::Caller;
use crate::keyring::Keyring;
use crate::operations::Operations;
use crate::proxy::Proxy;
use crate::tokens::TokenOwner;
use operator::Operator;

/// How long `/health` waits for control. A load balancer's probe needs a quick refusal.
const HEALTHY_WITHIN: Duration = Duration::from_secs(2);

#[derive(OpenApi)]
#[openapi(info(title = "Forkyard"), security(("apiKey" = [])))]
struct Document;

type Answer<T> = Result<T, ApiError>;

/// What the handlers work with. Extracting it from a request confines it to the team of the
/// request's key.
#[derive(Clone)]
pub struct Api {
    pub operations: Arc<Operations>,
    /// Whether answers carry tokens, commands' text and builds' logs.
    pub may_write: bool,
    pub proxy: Arc<Proxy>,
    /// What preview URLs end in. Extracting this from a request makes its `Host` the default.
    pub domain: Option<Authority>,
    pub has_tls: bool,
    pub registries: Arc<forkyard_registry::Config>,
    pub keyring: Arc<Keyring>,
}

impl FromRequestParts<Api> for Api {
    type Rejection = ApiError;

    async fn from_request_parts(head: &mut Parts, api: &Api) -> Answer<Self> {
        let caller = Caller::from_request_parts(head, api).await?;
        let host = || head.headers.get(HOST)?.as_bytes().try_into().ok();
        Ok(Self {
            operations: api.operations.acting_for(&caller),
            may_write: caller.may(Scope::Write),
            domain: api.domain.clone().or_else(host),
            ..api.clone()
        })
    }
}

impl Api {
    /// Returns the operations of `team`, for a request that has shown one of that team's tokens and
    /// no key.
    async fn as_team(&self, team: TeamName, token_owner: TokenOwner) -> Answer<Arc<Operations>> {
        self.keyring.check_token_owner(token_owner).await?;
        callers::count_request(&self.keyring, &team)?;
        Ok(self.operations.for_team(team))
    }
}

/// The routes of every dialect, and the one OpenAPI document that describes them.
pub fn router(api: Api, operator: Operator) -> Router {
    let (pandastack, pandastack_document) =
        pandastack::router(api.operations.clone(), api.proxy.clone(), api.keyring.clone());
    let (router, mut document) = OpenApiRouter::with_openapi(Document::openapi())
        .merge(e2b::router())
        .merge(native::router())
        .merge(operator::router(operator.clone()))
        .split_for_parts();
    // A probe may add a query, to get past a cache. The other keyless routes check tokens of their
    // own.
    let (keyless, its_document) =
        OpenApiRouter::new().routes(routes!(health)).merge(e2b::keyless_router()).split_for_parts();
    let router = queries::refuse_unread(router, &mut document)
        .route_layer(from_fn_with_state(operator.keyring, callers::authenticate))
        .merge(keyless);
    document.merge(its_document);
    add_what_routes_share(&mut document);
    document.merge(pandastack_document);
    let document = Json(Arc::new(document));
    router
        .route("/openapi.json", get(move || async { document }))
        .fallback(no_route)
        .method_not_allowed_fallback(wrong_method)
        .layer(DefaultBodyLimit::max(extract::MAX_BODY_BYTES))
        .with_state(api)
        .merge(pandastack)
}

fn add_what_routes_share(document: &mut utoipa::openapi::OpenApi) {
    let scheme = SecurityScheme::ApiKey(ApiKey::Header(ApiKeyValue::new("X-API-KEY")));
    document.components.get_or_insert_default().add_security_scheme("apiKey", scheme);
    openapi::describe_failures(document, "Error");
}

/// Tell whether the region takes requests
#[utoipa::path(get, path = "/health", security(()), responses(
    (status = 200, description = "A control node leads a quorum"),
    (status = 503, description = "No control node leads a quorum", body = ErrorBody),
))]
async fn health(State(api): State<Api>) -> Answer<()> {
    let answer =
        tokio::time::timeout(HEALTHY_WITHIN, api.operations.ping()).await.map_err(|_| {
            let message = "no control node leads a quorum; check that most of them are running";
            ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message)
        })?;
    Ok(answer?)
}

async fn no_route(method: Method, uri: Uri) -> ApiError {
    let message = format!(
        "{method} {} is not supported; /openapi.json lists the routes, and a request into a \
         sandbox needs the header E2b-Sandbox-Id",
        uri.path()
    );
    // The SDKs would report a 404 here as a missing sandbox, and drop the message.
    let of_a_sandbox = uri.path().trim_start_matches("/v2").starts_with("/sandboxes/");
    let status = if of_a_sandbox { StatusCode::NOT_IMPLEMENTED } else { StatusCode::NOT_FOUND };
    ApiError::new(status, message)
}

async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    let message = format!("{} does not take {method}; /openapi.json lists its methods", uri.path());
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, message)
}
