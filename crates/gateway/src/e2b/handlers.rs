//! One function a route. Their comments and attributes are the OpenAPI document.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::{AppendHeaders, IntoResponse, Response};
use forkyard_model::limits::MAX_LIST_PAGE;
use http::StatusCode;

use super::answers::{ForkResult, Sandbox, SandboxDetail};
use super::extract::{Id, Object, Parameters, Placed};
use super::listing::{ListQuery, next_token};
use super::requests::{ConnectRequest, CreateRequest, ForkRequest, TimeoutRequest, lifetime};
use crate::api_error::ApiError;
use crate::operations::{Operations, Size, Started};

const DEFAULT_PAGE: usize = 100;

type Api = State<Arc<Operations>>;
type Answer<T> = Result<T, ApiError>;

/// Create a sandbox from a template
#[utoipa::path(post, path = "/v2/sandboxes", request_body = CreateRequest,
    params(("Forkyard-Placement" = Option<String>, Header, description = "same-host, other-host or spread")),
    responses(
        (status = 201, description = "It is ready", body = Sandbox),
        (status = "default", description = "A failure", body = ApiError),
    ),
)]
pub async fn create(
    State(api): Api,
    Placed(placement): Placed,
    Object(request): Object<CreateRequest>,
) -> Answer<(StatusCode, Json<Sandbox>)> {
    let started = api.clone().create(request.into_new(placement)?).await?;
    Ok((StatusCode::CREATED, Json(ready(&api, started))))
}

/// Create a sandbox, as older SDKs do
#[utoipa::path(post, path = "/sandboxes", request_body = CreateRequest,
    params(("Forkyard-Placement" = Option<String>, Header, description = "same-host, other-host or spread")),
    responses(
        (status = 201, description = "It is ready", body = Sandbox),
        (status = "default", description = "A failure", body = ApiError),
    ),
)]
pub async fn create_v1(
    api: Api,
    placed: Placed,
    request: Object<CreateRequest>,
) -> Answer<(StatusCode, Json<Sandbox>)> {
    create(api, placed, request).await
}

/// Fork a running sandbox
#[utoipa::path(post, path = "/sandboxes/{sandboxID}/fork", request_body = ForkRequest,
    params(
        ("sandboxID" = String, Path),
        ("Forkyard-Placement" = Option<String>, Header, description = "same-host, other-host or spread"),
    ),
    responses(
        (status = 201, description = "Each child is ready or has failed", body = Vec<ForkResult>),
        (status = "default", description = "A failure", body = ApiError),
    ),
)]
pub async fn fork(
    State(api): Api,
    Id(parent): Id,
    Placed(placement): Placed,
    Object(ForkRequest { count, timeout }): Object<ForkRequest>,
) -> Answer<(StatusCode, Json<Vec<ForkResult>>)> {
    let forked = api.clone().fork(parent, count.unwrap_or(1), lifetime(timeout)?, placement);
    let children = forked.await?.into_iter().map(|child| match child {
        Ok(started) => ForkResult::Sandbox(ready(&api, started)),
        Err(error) => ForkResult::Error(error.into()),
    });
    Ok((StatusCode::CREATED, Json(children.collect())))
}

fn ready(api: &Operations, Started { located, timings }: Started) -> Sandbox {
    Sandbox::of(&located, api.token_of(&located.sandbox.id), Some(timings))
}

/// List sandboxes, 100 to a page unless `limit` is given
#[utoipa::path(get, path = "/v2/sandboxes", params(ListQuery), responses(
    (status = 200, description = "One page", body = Vec<SandboxDetail>,
        headers(("X-Next-Token" = String, description = "Present if there are more"))),
    (status = "default", description = "A failure", body = ApiError),
))]
pub async fn list(State(api): Api, Parameters(query): Parameters<ListQuery>) -> Answer<Response> {
    page(&api, &query, DEFAULT_PAGE).await
}

/// List sandboxes, 1000 to a page unless `limit` is given
#[utoipa::path(get, path = "/sandboxes", params(ListQuery), responses(
    (status = 200, description = "One page", body = Vec<SandboxDetail>,
        headers(("X-Next-Token" = String, description = "Present if there are more"))),
    (status = "default", description = "A failure", body = ApiError),
))]
pub async fn list_v1(
    State(api): Api,
    Parameters(query): Parameters<ListQuery>,
) -> Answer<Response> {
    page(&api, &query, MAX_LIST_PAGE).await
}

async fn page(api: &Operations, query: &ListQuery, default_limit: usize) -> Answer<Response> {
    let limit = query.limit(default_limit)?;
    let (sandboxes, next) = match query.filter()? {
        Some(filter) => api.list(filter, limit).await.map(|page| (page.sandboxes, page.next))?,
        None => (Vec::new(), None),
    };
    let sandboxes: Vec<_> = sandboxes.iter().map(|one| SandboxDetail::of(one, None)).collect();
    let next = next.map(|cursor| ("x-next-token", next_token(&cursor)));
    Ok((AppendHeaders(next), Json(sandboxes)).into_response())
}

/// Describe a sandbox
#[utoipa::path(get, path = "/sandboxes/{sandboxID}", params(("sandboxID" = String, Path)), responses(
    (status = 200, description = "It is running", body = SandboxDetail),
    (status = "default", description = "A failure; a 404 says why it ended", body = ApiError),
))]
pub async fn get(State(api): Api, Id(id): Id) -> Answer<Json<SandboxDetail>> {
    let token = api.token_of(&id);
    Ok(Json(SandboxDetail::of(&api.get(id).await?, Some(token))))
}

/// Kill a sandbox
#[utoipa::path(delete, path = "/sandboxes/{sandboxID}", params(("sandboxID" = String, Path)), responses(
    (status = 204, description = "It has ended"),
    (status = "default", description = "A failure", body = ApiError),
))]
pub async fn kill(State(api): Api, Id(id): Id) -> Answer<StatusCode> {
    api.kill(id).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Set when a sandbox ends, sooner or later than before
#[utoipa::path(post, path = "/sandboxes/{sandboxID}/timeout", request_body = TimeoutRequest,
    params(("sandboxID" = String, Path)),
    responses(
        (status = 204, description = "It is set"),
        (status = "default", description = "A failure", body = ApiError),
    ),
)]
pub async fn set_timeout(
    State(api): Api,
    Id(id): Id,
    Object(TimeoutRequest { timeout }): Object<TimeoutRequest>,
) -> Answer<StatusCode> {
    api.set_timeout(id, lifetime(Some(timeout))?, false).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Get a running sandbox's token, and lengthen its life if need be
#[utoipa::path(post, path = "/v2/sandboxes/{sandboxID}/connect", request_body = ConnectRequest,
    params(("sandboxID" = String, Path)),
    responses(
        (status = 200, description = "It is running", body = Sandbox),
        (status = "default", description = "A failure", body = ApiError),
    ),
)]
pub async fn connect(
    State(api): Api,
    Id(id): Id,
    Object(request): Object<ConnectRequest>,
) -> Answer<Json<Sandbox>> {
    let (lifetime, token) = (lifetime(request.timeout)?, api.token_of(&id));
    if request.size() != Size::default() {
        request.size().check(api.get(id.clone()).await?.sandbox.shape)?;
    }
    Ok(Json(Sandbox::of(&api.set_timeout(id, lifetime, true).await?, token, None)))
}

/// Connect to a sandbox, as older SDKs do
#[utoipa::path(post, path = "/sandboxes/{sandboxID}/connect", request_body = ConnectRequest,
    params(("sandboxID" = String, Path)),
    responses(
        (status = 200, description = "It is running", body = Sandbox),
        (status = "default", description = "A failure", body = ApiError),
    ),
)]
pub async fn connect_v1(
    api: Api,
    id: Id,
    request: Object<ConnectRequest>,
) -> Answer<Json<Sandbox>> {
    connect(api, id, request).await
}
