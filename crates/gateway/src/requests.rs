//! Gives each request its id, and the span that all the work for it is part of.

use axum::extract::{MatchedPath, Request};
use axum::middleware::Next;
use axum::response::Response;
use forkyard_rpc::trace::Span;

const ID_HEADER: &str = "x-request-id";

pub async fn identify(request: Request, next: Next) -> Response {
    let client = request.headers().get("traceparent");
    let client = client.and_then(|header| header.to_str().ok()?.parse().ok());
    let method = request.method().clone();
    let mut span = Span::root(client, "proxy").with("http.request.method", &method);
    let mut response = span.over(next.run(request)).await;

    if let Some(route) = response.extensions().get::<MatchedPath>() {
        span.rename(format!("{method} {}", route.as_str()));
    }
    if response.status().is_server_error() {
        span.fail(response.status());
    }
    let span = span.with("http.response.status_code", response.status().as_u16());
    // A preview's server may have ids of its own.
    if let Some(id) = span.trace().and_then(|trace| trace.request.to_string().parse().ok()) {
        response.headers_mut().entry(ID_HEADER).or_insert(id);
    }
    response
}

/// Copies the matched route to the response, for [`identify`] to name the span by. The route is
/// known only inside the API's router, so this layer goes there.
pub async fn name(request: Request, next: Next) -> Response {
    let route = request.extensions().get::<MatchedPath>().cloned();
    let mut response = next.run(request).await;
    route.into_iter().for_each(|route| _ = response.extensions_mut().insert(route));
    response
}
