//! Refuses a query on a route that reads none, so that `?dryRun=true` never passes for heeded.

use std::collections::HashSet;
use std::sync::Arc;

use axum::Router;
use axum::extract::{MatchedPath, Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use http::Method;
use utoipa::openapi::path::{Operation, ParameterIn};
use utoipa::openapi::{OpenApi, RefOr};

use crate::api::openapi;
use crate::api_error::ApiError;

type Queryless = Arc<HashSet<(Method, String)>>;

/// The routes that `document` gives a query check their own.
pub fn refuse_unread<S>(router: Router<S>, document: &mut OpenApi) -> Router<S>
where
    S: Clone + Send + Sync + 'static,
{
    let routes = openapi::routes(document).filter(|(_, _, operation)| reads_none(operation));
    let queryless: HashSet<_> = routes.map(|(method, path, _)| (method, path.to_owned())).collect();
    router.route_layer(from_fn_with_state(Arc::new(queryless), check))
}

fn reads_none(operation: &Operation) -> bool {
    let mut parameters = operation.parameters.iter().flatten();
    parameters.all(|it| matches!(it, RefOr::T(it) if it.parameter_in != ParameterIn::Query))
}

async fn check(
    State(queryless): State<Queryless>,
    route: MatchedPath,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    if let Some(query) = request.uri().query().filter(|query| !query.is_empty())
        && queryless.contains(&(request.method().clone(), route.as_str().to_owned()))
    {
        return Err(ApiError::bad_request(format_args!(
            "{} takes no query, so {query:?} is not supported; see /openapi.json",
            route.as_str()
        )));
    }
    Ok(next.run(request).await)
}
