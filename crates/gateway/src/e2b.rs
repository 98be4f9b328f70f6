//! The API that the E2B SDKs speak, with Forkyard's additions.

mod answers;
mod extract;
mod handlers;
mod listing;
mod requests;

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{DefaultBodyLimit, Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use axum::routing::get;
use axum::{Json, Router};
use http::{Method, StatusCode, Uri};
use utoipa::OpenApi;
use utoipa::openapi::security::{ApiKey, ApiKeyValue, SecurityScheme};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::api_error::ApiError;
use crate::keys::ApiKeys;
use crate::operations::Operations;

pub const API_KEY_HEADER: &str = "x-api-key";

/// A load balancer's probe wants a quick no.
const HEALTHY_WITHIN: Duration = Duration::from_secs(2);

#[derive(OpenApi)]
#[openapi(info(title = "Forkyard"), security(("apiKey" = [])))]
struct Document;

pub fn router(operations: Arc<Operations>, keys: ApiKeys) -> Router {
    let (router, mut document) = OpenApiRouter::with_openapi(Document::openapi())
        .routes(routes!(handlers::create, handlers::list))
        .routes(routes!(handlers::create_v1, handlers::list_v1))
        .routes(routes!(handlers::get, handlers::kill))
        .routes(routes!(handlers::set_timeout))
        .routes(routes!(handlers::connect))
        .routes(routes!(handlers::connect_v1))
        .routes(routes!(handlers::fork))
        .route_layer(from_fn_with_state(Arc::new(keys), authenticate))
        .routes(routes!(health))
        .split_for_parts();
    let scheme = SecurityScheme::ApiKey(ApiKey::Header(ApiKeyValue::new("X-API-KEY")));
    document.components.get_or_insert_default().add_security_scheme("apiKey", scheme);
    let document = Json(Arc::new(document));
    router
        .route("/openapi.json", get(move || async { document }))
        .fallback(no_route)
        .method_not_allowed_fallback(wrong_method)
        .layer(DefaultBodyLimit::max(extract::MAX_BODY_BYTES))
        .with_state(operations)
}

async fn authenticate(
    State(keys): State<Arc<ApiKeys>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let fault = match request.headers().get(API_KEY_HEADER) {
        Some(key) if keys.admit(key.as_bytes()) => return Ok(next.run(request).await),
        Some(_) => "the API key is not one of this region's",
        None => "the request has no API key",
    };
    let cure = "send one of the gateway's `api_keys` in X-API-KEY (`forkyard dev` writes its key \
                to the file `env` in its folder)";
    Err(ApiError::new(StatusCode::UNAUTHORIZED, format_args!("{fault}; {cure}")))
}

/// Tell whether the region takes requests
#[utoipa::path(get, path = "/health", security(()), responses(
    (status = 200, description = "A control node leads a quorum"),
    (status = 503, description = "None does", body = ApiError),
))]
async fn health(State(operations): State<Arc<Operations>>) -> Result<(), ApiError> {
    let answer = tokio::time::timeout(HEALTHY_WITHIN, operations.ping()).await.map_err(|_| {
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
