//! Serves the resources that a guest says it uses. The guest is asked at each request, and no
//! history is kept.

use std::time::{Duration, SystemTime};

use axum::Json;
use axum::body::to_bytes;
use forkyard_agent_protocol::metrics::{self, Metrics};
use forkyard_api_types::{SandboxMetric, Time};
use forkyard_catalog::State;
use forkyard_model::{SandboxId, Shape, UnixMillis};
use http::StatusCode;
use serde::Deserialize;
use utoipa::IntoParams;

use crate::api::extract::{Id, Parameters};
use crate::api::{Answer, Api};
use crate::api_error::ApiError;

const MAX_READING_BYTES: usize = 4096;
const READING_WITHIN: Duration = Duration::from_secs(10);
/// A client that means "until now" rounds its clock down, and sends that a moment ago.
const END_SLACK_SECONDS: u64 = 2;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Range {
    /// The range begins at this time, in seconds since 1970, and includes it.
    start: Option<u64>,
    /// The range ends at this time, in seconds since 1970, and includes it.
    end: Option<u64>,
}

/// Read a sandbox's use of processors, memory and disk
#[utoipa::path(get, path = "/sandboxes/{sandboxID}/metrics",
    params(("sandboxID" = String, Path), Range),
    responses((status = 200, body = Vec<SandboxMetric>,
        description = "One reading, or none if it is paused or the range leaves out the present")),
)]
pub async fn get_metrics(
    api: Api,
    Id(id): Id,
    Parameters(range): Parameters<Range>,
) -> Answer<Json<Vec<SandboxMetric>>> {
    let start = range.start.unwrap_or(0);
    let end = range.end.unwrap_or(u64::MAX);
    if start > end {
        return Err(ApiError::bad_request("start is after end; swap them"));
    }
    let now = UnixMillis::from(SystemTime::now()).0 / 1000;
    if now < start || now > end.saturating_add(END_SLACK_SECONDS) {
        api.operations.get(id).await?;
        return Ok(Json(Vec::new()));
    }
    let reading = read(&api, &id).await?;
    let row = reading.map(|(reported, shape)| bounded_metric(shape, reported, now.min(end)));
    Ok(Json(row.into_iter().collect()))
}

/// Returns `None` if the sandbox is not running. A reading neither wakes the sandbox nor counts as
/// a use.
pub async fn read(api: &Api, id: &SandboxId) -> Answer<Option<(Metrics, Shape)>> {
    let located = api.operations.get(id.clone()).await?;
    if located.sandbox.state != State::Running {
        return Ok(None);
    }
    let ask = async {
        let response = api.proxy.observe(&located, metrics::PATH).await?;
        let body = to_bytes(response.into_body(), MAX_READING_BYTES).await.ok()?;
        serde_json::from_slice(&body).ok()
    };
    if let Ok(Some(reported)) = tokio::time::timeout(READING_WITHIN, ask).await {
        return Ok(Some((reported, located.sandbox.shape)));
    }
    if api.operations.get(id.clone()).await?.sandbox.state != State::Running {
        return Ok(None);
    }
    Err(no_usable_answer(id))
}

pub fn no_usable_answer(id: &SandboxId) -> ApiError {
    let message = format_args!(
        "the agent in sandbox {id} gave no usable answer; the sandbox may be starting or \
         overloaded: try again, or kill it"
    );
    ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message)
}

/// A guest may report anything, so each figure is capped at what its sandbox has.
fn bounded_metric(shape: Shape, reported: Metrics, second: u64) -> SandboxMetric {
    let mem_total = reported.mem_total.min(shape.memory_bytes());
    let disk_total = reported.disk_total.min(shape.disk_bytes());
    SandboxMetric {
        timestamp: Time::of(UnixMillis(second * 1000)),
        timestamp_unix: second,
        cpu_count: shape.vcpus,
        cpu_used_pct: reported.cpu_used_pct.clamp(0.0, 100.0),
        mem_used: reported.mem_used.min(mem_total),
        mem_total,
        mem_cache: reported.mem_cache.min(mem_total),
        disk_used: reported.disk_used.min(disk_total),
        disk_total,
    }
}
