//! Forks a sandbox.

use axum::Json;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use forkyard_api_types::{ChildRequest, ForkRequest, ForkResult};
use forkyard_catalog::Source;
use forkyard_model::{Contents, OnTimeout, Setting};
use futures::StreamExt;
use http::header::{ACCEPT, CONTENT_TYPE};
use http::{HeaderMap, StatusCode};

use super::answers::started_sandbox;
use super::{autosave, network};
use crate::api::extract::{Id, NoIdempotencyKey, Object, PlacementHeader};
use crate::api::fields::parse_retention;
use crate::api::{Answer, Api};
use crate::api_error::ApiError;
use crate::operations::{Forked, NewChild, NewFork};

const LINES: &str = "application/x-ndjson";

/// Fork a sandbox, which stays as it is: running or paused
#[utoipa::path(post, path = "/sandboxes/{sandboxID}/fork", request_body = ForkRequest,
    params(
        ("sandboxID" = String, Path),
        ("Forkyard-Placement" = Option<String>, Header, description = "same-host, other-host or spread"),
    ),
    responses((status = 201,
        description = "Every child, in order; or, if `Accept` says so, a line for each once it is ready",
        content((Vec<ForkResult> = "application/json"), (ForkResult = "application/x-ndjson")),
    )),
)]
pub async fn fork(
    api: Api,
    Id(parent): Id,
    placement: PlacementHeader,
    _: NoIdempotencyKey,
    headers: HeaderMap,
    Object(request): Object<ForkRequest>,
) -> Answer<Response> {
    let children = commit(&api, request, Source::Sandbox(parent), placement).await?;
    Ok(answer(api, children, &headers).await)
}

/// Checks the request, and has control commit the fork. The children are not ready yet.
pub async fn commit(
    api: &Api,
    request: ForkRequest,
    source: Source,
    PlacementHeader(placement): PlacementHeader,
) -> Answer<Forked> {
    let on_timeout = request.auto_pause.map(|pauses| match pauses {
        true => OnTimeout::Pause(Contents::Everything),
        false => OnTimeout::Kill,
    });
    let retention = parse_retention("pausedRetentionSeconds", request.paused_retention_seconds)?;
    let settings = [
        on_timeout.map(Setting::OnTimeout),
        retention.map(Some).map(Setting::Retention),
        request.checkpoints.map(Setting::Checkpoints),
        request.autosave.map(autosave::setting),
    ];
    let settings = settings.into_iter().flatten().collect();
    let child = |ChildRequest { metadata, env_vars }| NewChild {
        metadata: metadata.unwrap_or_default(),
        env: env_vars.unwrap_or_default().0,
    };
    let children = match (request.children, request.count) {
        (Some(_), Some(_)) => {
            return Err(ApiError::bad_request("give either count or children, not both"));
        }
        (Some(children), None) => children.into_iter().map(child).collect(),
        (None, count) => NewChild::identical(count.unwrap_or(1))?,
    };
    let lifetime = api.lifetime(request.timeout)?;
    let network = match (request.network, request.allow_internet_access) {
        (None, None) => None,
        (given, internet) => Some(network::replacement(given.unwrap_or_default(), internet)?),
    };
    let new = NewFork { source, children, settings, network, lifetime, placement };
    Ok(api.operations.fork(new).await?)
}

pub async fn answer(api: Api, children: Forked, headers: &HeaderMap) -> Response {
    let results = children.map(move |(index, outcome)| match outcome {
        Ok(started) => {
            ForkResult { index, sandbox: Some(started_sandbox(&api, started)), error: None }
        }
        Err(error) => {
            ForkResult { index, sandbox: None, error: Some(ApiError::from(error).into_body()) }
        }
    });
    let mut accepted = headers.get_all(ACCEPT).iter().filter_map(|value| value.to_str().ok());
    if accepted.any(|types| types.to_ascii_lowercase().contains(LINES)) {
        let lines = results.map(|result| serde_json::to_string(&result).map(|json| json + "\n"));
        let body = Body::from_stream(lines);
        return (StatusCode::CREATED, [(CONTENT_TYPE, LINES)], body).into_response();
    }
    let mut results: Vec<_> = results.collect().await;
    results.sort_by_key(|result| result.index);
    (StatusCode::CREATED, Json(results)).into_response()
}
