//! The API that PandaStack's SDKs speak, under `/v1`. Commands and files are root's.

mod agent;
mod budget;
mod code;
mod events;
mod exec;
mod failure;
mod files;
mod forks;
mod lifecycle;
mod logs;
mod sandboxes;
mod snapshots;

use std::sync::Arc;

use axum::Router;
use axum::extract::{DefaultBodyLimit, FromRequestParts, Request, State};
use axum::middleware::{Next, from_fn_with_state, map_response};
use axum::response::Response;
use axum::routing::any;
use http::header::AUTHORIZATION;
use http::request::Parts;
use utoipa::ToSchema;
use utoipa::openapi::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::api::callers;
use crate::api::extract::MAX_BODY_BYTES;
use crate::api::{openapi, queries};
use crate::api_error::ApiError;
use crate::caller::Caller;
use crate::keyring::Keyring;
use crate::operations::Operations;
use crate::proxy::Proxy;
use budget::MemoryBudget;
use failure::Failure;

/// The SDKs ask for no second page, so a list is whole or refused.
const MAX_LISTED: usize = 20_000;

#[derive(Clone)]
struct Region {
    operations: Arc<Operations>,
    proxy: Arc<Proxy>,
    budget: MemoryBudget,
}

/// The region as the team of a request's key sees it.
struct Api(Region);

impl FromRequestParts<RouterState> for Api {
    type Rejection = ApiError;

    async fn from_request_parts(
        head: &mut Parts,
        RouterState(region): &RouterState,
    ) -> Answer<Self> {
        let operations =
            region.operations.acting_for(&Caller::from_request_parts(head, &()).await?);
        Ok(Self(Region { operations, ..region.clone() }))
    }
}

/// The router's state. It reaches every team, so handlers get only [`Api`].
#[derive(Clone)]
struct RouterState(Region);

type Answer<T> = Result<T, ApiError>;

#[derive(utoipa::OpenApi)]
#[openapi(components(schemas(Failure)))]
struct Document;

/// The routes, and their part of the OpenAPI document.
pub fn router(
    operations: Arc<Operations>,
    proxy: Arc<Proxy>,
    keyring: Arc<Keyring>,
) -> (Router, OpenApi) {
    let (router, mut document) =
        OpenApiRouter::with_openapi(<Document as utoipa::OpenApi>::openapi())
            .routes(routes!(sandboxes::create, sandboxes::list))
            .routes(routes!(sandboxes::get, sandboxes::kill))
            .routes(routes!(lifecycle::get_lifecycle, lifecycle::set_lifecycle))
            .routes(routes!(lifecycle::pause))
            .routes(routes!(lifecycle::hibernate))
            .routes(routes!(lifecycle::resume))
            .routes(routes!(lifecycle::wake))
            .routes(routes!(forks::fork))
            .routes(routes!(forks::fork_tree))
            .routes(routes!(forks::promote))
            .routes(routes!(snapshots::snapshot))
            .routes(routes!(snapshots::list_snapshots))
            .routes(routes!(snapshots::get_snapshot, snapshots::delete_snapshot))
            .routes(routes!(exec::exec))
            .routes(routes!(exec::exec_stream))
            .routes(routes!(files::read_file, files::write_file))
            .routes(routes!(files::list_folder))
            .routes(routes!(files::stat))
            .routes(routes!(code::open_session))
            .routes(routes!(code::run_code))
            .routes(routes!(code::close_session))
            .routes(routes!(logs::logs))
            .routes(routes!(sandboxes::ports))
            .split_for_parts();
    describe_what_routes_share(&mut document);
    let router = queries::refuse_unread(router, &mut document)
        .route("/v1/{*rest}", any(failure::unsupported))
        .method_not_allowed_fallback(failure::unsupported)
        .layer(from_fn_with_state(keyring, authenticate))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(map_response(failure::convert_failure));
    (
        router.with_state(RouterState(Region {
            operations,
            proxy,
            budget: MemoryBudget::default(),
        })),
        document,
    )
}

fn describe_what_routes_share(document: &mut OpenApi) {
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("bearer", bearer);
    openapi::describe_failures(document, &Failure::name());
    for (_, _, operation) in openapi::routes(document) {
        operation.operation_id =
            operation.operation_id.take().map(|name| format!("pandastack_{name}"));
        operation.tags = Some(vec!["PandaStack".into()]);
        operation.security = Some(vec![SecurityRequirement::new("bearer", [""; 0])]);
    }
}

async fn authenticate(
    State(keyring): State<Arc<Keyring>>,
    request: Request,
    next: Next,
) -> Answer<Response> {
    let key = request.headers().get(AUTHORIZATION).and_then(callers::bearer).map(<[u8]>::to_vec);
    let cure = "set PANDASTACK_API_KEY, which is sent as `Authorization: Bearer`";
    callers::admit(&keyring, key, cure, request, next).await
}

/// Collects every page of a list. `page` takes a cursor, and returns a page and the next cursor.
async fn whole_list<T, C, F>(page: impl Fn(Option<C>) -> F, paged_route: &str) -> Answer<Vec<T>>
where
    F: Future<Output = Answer<(Vec<T>, Option<C>)>>,
{
    let (mut all, mut next) = page(None).await?;
    while next.is_some() {
        if all.len() >= MAX_LISTED {
            return Err(ApiError::bad_request(format_args!(
                "the list has over {MAX_LISTED} entries; read it by pages from GET {paged_route}"
            )));
        }
        let (more, after) = page(next).await?;
        all.extend(more);
        next = after;
    }
    Ok(all)
}
