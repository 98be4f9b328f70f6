//! How long the latest starts took, for a chart that needs no Prometheus.

use axum::Json;
use forkyard_api_types::{Time, TimedStart};

use super::Operator;
use crate::api::e2b::answers::millis;
use crate::stats;

/// List the last 1,000 creates, forks and resumes that this gateway served, oldest first
#[utoipa::path(get, path = "/region/starts",
    responses((status = 200, description = "The starts since the gateway itself started", body = Vec<TimedStart>)),
)]
pub async fn list_starts(_: Operator) -> Json<Vec<TimedStart>> {
    let described = |start: stats::Start| TimedStart {
        at: Time::of(start.at),
        kind: start.kind.as_str().into(),
        placement: start.landed.map(|placement| placement.as_str().into()),
        total_ms: millis(start.took),
        wait_ms: millis(start.timings.wait),
        restore_ms: millis(start.timings.restore),
        handshake_ms: millis(start.timings.handshake),
    };
    Json(stats::latest_starts().into_iter().map(described).collect())
}
