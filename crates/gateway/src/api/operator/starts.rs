//! How long the latest starts took, for a chart that needs no Prometheus.

use std::time::Duration;

use axum::Json;
use forkyard_model::Placement;
use serde::Serialize;
use utoipa::ToSchema;

use super::Operator;
use crate::api::time::Time;
use crate::stats;

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct TimedStart {
    /// When it was ready.
    at: Time,
    /// `create`, `fork` or `resume`.
    kind: &'static str,
    /// `same-host` or `other-host`, by where it landed. Null for a create.
    placement: Option<&'static str>,
    /// From the request. What the three phases leave is the commit, and the hops between nodes.
    total_ms: f64,
    wait_ms: f64,
    restore_ms: f64,
    handshake_ms: f64,
}

/// List the last 1,000 creates, forks and resumes that this gateway saw through, oldest first
#[utoipa::path(get, path = "/region/starts",
    responses((status = 200, description = "Since the gateway's start", body = Vec<TimedStart>)),
)]
pub async fn list_starts(_: Operator) -> Json<Vec<TimedStart>> {
    let millis = |time: Duration| time.as_micros() as f64 / 1000.;
    let described = |start: stats::Start| TimedStart {
        at: Time::of(start.at),
        kind: start.kind.as_str(),
        placement: start.landed.map(Placement::as_str),
        total_ms: millis(start.took),
        wait_ms: millis(start.timings.wait),
        restore_ms: millis(start.timings.restore),
        handshake_ms: millis(start.timings.handshake),
    };
    Json(stats::latest_starts().into_iter().map(described).collect())
}
