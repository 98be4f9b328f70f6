//! The gateway's metrics.

use std::time::Duration;

use axum::extract::{MatchedPath, Request};
use axum::middleware::Next;
use axum::response::Response;
use forkyard_model::Placement;
use http::{Method, StatusCode};
use metrics::{Unit, counter, describe_counter, describe_histogram, histogram};

const FORK: &str = "forkyard_fork_duration_seconds";
const CREATE: &str = "forkyard_create_duration_seconds";
const PAUSE: &str = "forkyard_pause_duration_seconds";
const RESUME: &str = "forkyard_resume_duration_seconds";
const REQUESTS: &str = "forkyard_gateway_requests_total";

pub fn describe() {
    describe_histogram!(FORK, Unit::Seconds, "From a fork's request until each child is ready");
    describe_histogram!(CREATE, Unit::Seconds, "From a create's request until it is ready");
    describe_histogram!(PAUSE, Unit::Seconds, "From a pause's request until it is durable");
    describe_histogram!(RESUME, Unit::Seconds, "From a resume's request until it is ready");
    describe_counter!(REQUESTS, "Requests answered, by method, route template and status");
}

pub fn forked(landed: Placement, took: Duration) {
    histogram!(FORK, "placement" => landed.as_str()).record(took.as_secs_f64());
}

pub fn created(took: Duration) {
    histogram!(CREATE).record(took.as_secs_f64());
}

pub fn paused(took: Duration) {
    histogram!(PAUSE).record(took.as_secs_f64());
}

pub fn resumed(took: Duration) {
    histogram!(RESUME).record(took.as_secs_f64());
}

pub fn answered(method: &Method, route: &str, status: StatusCode) {
    // A client may invent methods, and a label's values are bounded.
    let known = ["GET", "POST", "PUT", "DELETE"].into_iter().find(|name| method == *name);
    let (method, route) = (known.unwrap_or("other"), route.to_owned());
    // And a guest may invent statuses.
    let status = status.canonical_reason().map_or("other", |_| status.as_str()).to_owned();
    counter!(REQUESTS, "method" => method, "route" => route, "status" => status).increment(1);
}

/// Counts the requests of a dialect's router.
pub async fn api(request: Request, next: Next) -> Response {
    let method = request.method().clone();
    let route = request.extensions().get::<MatchedPath>().cloned();
    let response = next.run(request).await;
    answered(&method, route.as_ref().map_or("unknown", MatchedPath::as_str), response.status());
    response
}
