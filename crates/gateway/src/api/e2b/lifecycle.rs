//! Timeouts, pause, resume and retention.

use std::time::Duration;

use axum::Json;
use forkyard_api_types::{
    ConnectRequest, ErrorBody, PauseRequest, RetentionRequest, Sandbox, TimeoutRequest,
};
use forkyard_model::Setting;
use http::StatusCode;

use super::answers::summary;
use super::guest_metrics;
use crate::api::extract::{Id, Object, PlacementHeader};
use crate::api::fields::{contents, parse_retention, parse_size};
use crate::api::{Answer, Api};

/// Set a running sandbox's timeout, sooner or later than before
#[utoipa::path(post, path = "/sandboxes/{sandboxID}/timeout", request_body = TimeoutRequest,
    params(("sandboxID" = String, Path)),
    responses((status = 204, description = "The timeout is set")),
)]
pub async fn set_timeout(
    api: Api,
    Id(id): Id,
    Object(TimeoutRequest { timeout }): Object<TimeoutRequest>,
) -> Answer<StatusCode> {
    let lifetime = if timeout == 0 { Duration::ZERO } else { api.lifetime(Some(timeout))? };
    api.operations.set_timeout(id, lifetime).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Move a sandbox to object storage, and free its worker
#[utoipa::path(post, path = "/sandboxes/{sandboxID}/pause", request_body = PauseRequest,
    params(("sandboxID" = String, Path)),
    responses(
        (status = 204, description = "The sandbox is durable"),
        (status = 409, description = "The sandbox was paused already", body = ErrorBody),
    ),
)]
pub async fn pause(
    api: Api,
    Id(id): Id,
    Object(request): Object<PauseRequest>,
) -> Answer<StatusCode> {
    if request.require_healthy_guest == Some(true) {
        guest_metrics::read(&api, &id).await.map_err(|error| match error.status() {
            StatusCode::NOT_FOUND => error,
            _ => error.after("it was not paused, since requireHealthyGuest is set"),
        })?;
    }
    api.operations.pause(id, contents(request.memory)).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Get a sandbox's token, resuming it or lengthening its life if need be
#[utoipa::path(post, path = "/v2/sandboxes/{sandboxID}/connect", request_body = ConnectRequest,
    params(
        ("sandboxID" = String, Path),
        ("Forkyard-Placement" = Option<String>, Header, description = "same-host or other-host, if it is paused"),
    ),
    responses(
        (status = 200, description = "The sandbox was running", body = Sandbox),
        (status = 201, description = "The sandbox has been resumed", body = Sandbox),
    ),
)]
pub async fn connect(
    api: Api,
    Id(id): Id,
    PlacementHeader(placement): PlacementHeader,
    Object(request): Object<ConnectRequest>,
) -> Answer<(StatusCode, Json<Sandbox>)> {
    let lifetime = api.lifetime(request.timeout)?;
    let size = parse_size([
        ("cpuCount", request.cpu_count),
        ("memoryMB", request.memory_mb),
        ("diskSizeMB", request.disk_size_mb),
    ])?;
    let contents = contents(request.memory);
    let (located, resumed) = api.operations.resume(id, lifetime, contents, size, placement).await?;
    let status = if resumed { StatusCode::CREATED } else { StatusCode::OK };
    Ok((status, Json(Sandbox { summary: summary(&api, &located), timings: None })))
}

/// Connect to a sandbox, as older SDKs do
#[utoipa::path(post, path = "/sandboxes/{sandboxID}/connect", request_body = ConnectRequest,
    params(
        ("sandboxID" = String, Path),
        ("Forkyard-Placement" = Option<String>, Header, description = "same-host or other-host, if it is paused"),
    ),
    responses(
        (status = 200, description = "The sandbox was running", body = Sandbox),
        (status = 201, description = "The sandbox has been resumed", body = Sandbox),
    ),
)]
pub async fn connect_v1(
    api: Api,
    id: Id,
    placement: PlacementHeader,
    request: Object<ConnectRequest>,
) -> Answer<(StatusCode, Json<Sandbox>)> {
    connect(api, id, placement, request).await
}

/// Set how long a sandbox is kept once paused
#[utoipa::path(put, path = "/sandboxes/{sandboxID}/paused-retention",
    request_body = RetentionRequest,
    params(("sandboxID" = String, Path)),
    responses((status = 204, description = "The retention is set")),
)]
pub async fn set_retention(
    api: Api,
    Id(id): Id,
    Object(request): Object<RetentionRequest>,
) -> Answer<StatusCode> {
    let retention = parse_retention("pausedRetentionSeconds", request.paused_retention_seconds)?;
    api.operations.set_policy(id, vec![Setting::Retention(retention)]).await?;
    Ok(StatusCode::NO_CONTENT)
}
