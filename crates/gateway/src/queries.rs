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

use crate::api_error::ApiError;

type Queryless = Arc<HashSet<(Method, String)>>;

/// The routes that `document` gives a query check their own.
pub fn refuse_unread<S>(router: Router<S>, document: &OpenApi) -> Router<S>
where
    S: Clone + Send + Sync + 'static,
{
    let mut queryless = HashSet::new();
    for (path, item) in &document.paths.paths {
        let operations = [
            (Method::GET, &item.get),
            (Method::POST, &item.post),
            (Method::PUT, &item.put),
            (Method::PATCH, &item.patch),
            (Method::DELETE, &item.delete),
        ];
        let operations =
            operations.into_iter().filter(|(_, it)| it.as_ref().is_some_and(reads_none));
        queryless.extend(operations.map(|(method, _)| (method, path.clone())));
    }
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
