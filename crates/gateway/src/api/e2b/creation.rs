//! Creates a sandbox.

use std::collections::BTreeMap;

use axum::Json;
use forkyard_api_types::{CreateRequest, Sandbox};
use forkyard_model::{OnTimeout, Policy, Size, TemplateName};
use http::{HeaderMap, StatusCode};

use super::answers::started_sandbox;
use super::{autosave, network, volumes};
use crate::api::extract::{IDEMPOTENCY_HEADER, Object, PlacementHeader};
use crate::api::fields::{contents, is_set, parse_retention, parse_size, refuse_any};
use crate::api::{Answer, Api};
use crate::api_error::ApiError;
use crate::builds::variants;
use crate::caller::API_KEY_HEADER;
use crate::operations::{CreateOptions, Idempotency};

const MAX_KEY_BYTES: usize = 255;

/// Create a sandbox from a template or a snapshot
#[utoipa::path(post, path = "/v2/sandboxes", request_body = CreateRequest,
    params(
        ("Forkyard-Placement" = Option<String>, Header, description = "same-host, other-host or spread"),
        ("Idempotency-Key" = Option<String>, Header, description = "A repeat finds the same sandbox"),
    ),
    responses((status = 201, description = "The sandbox is ready", body = Sandbox)),
)]
pub async fn create(
    api: Api,
    PlacementHeader(placement): PlacementHeader,
    headers: HeaderMap,
    Object(request): Object<CreateRequest>,
) -> Answer<(StatusCode, Json<Sandbox>)> {
    let policy = policy(&request)?;
    let size = parse_size([
        ("cpuCount", request.cpu_count),
        ("memoryMB", request.memory_mb),
        ("diskSizeMB", request.disk_size_mb),
    ])?;
    let template = request.template_id.unwrap_or_else(|| TemplateName::base().to_string());
    let new = CreateOptions {
        template: template.parse().map_err(|error| {
            ApiError::bad_request(format_args!("templateID names no template or snapshot: {error}"))
        })?,
        metadata: request.metadata.unwrap_or_default(),
        env: request.env_vars.unwrap_or_default().0,
        policy,
        network: network::policy(
            request.network.unwrap_or_default(),
            request.allow_internet_access,
        )?,
        mounts: request
            .volume_mounts
            .into_iter()
            .flatten()
            .map(volumes::parse_mount)
            .collect::<Answer<_>>()?,
        size: Size { may_boot: request.reboot == Some(true), ..size },
        lifetime: api.lifetime(request.timeout)?,
        placement,
        idempotency: idempotency(&headers)?,
    };
    let started = variants::create(&api.operations, &api.proxy, new).await?;
    Ok((StatusCode::CREATED, Json(started_sandbox(&api, started))))
}

/// Create a sandbox, as older SDKs do
#[utoipa::path(post, path = "/sandboxes", request_body = CreateRequest,
    params(
        ("Forkyard-Placement" = Option<String>, Header, description = "same-host, other-host or spread"),
        ("Idempotency-Key" = Option<String>, Header, description = "A repeat finds the same sandbox"),
    ),
    responses((status = 201, description = "The sandbox is ready", body = Sandbox)),
)]
pub async fn create_v1(
    api: Api,
    placement: PlacementHeader,
    headers: HeaderMap,
    request: Object<CreateRequest>,
) -> Answer<(StatusCode, Json<Sandbox>)> {
    create(api, placement, headers, request).await
}

fn policy(request: &CreateRequest) -> Answer<Policy> {
    let identities = request.iam.iter().flat_map(BTreeMap::values).any(is_set);
    refuse_any([("iam", identities, "there is no workload identity")])?;
    let on_timeout = match request.auto_pause {
        Some(true) => OnTimeout::Pause(contents(request.auto_pause_memory)),
        _ => OnTimeout::Kill,
    };
    let policy = Policy {
        on_timeout,
        wake_on_traffic: request.auto_resume.as_ref().is_some_and(|it| it.enabled == Some(true)),
        retention: parse_retention("pausedRetentionSeconds", request.paused_retention_seconds)?,
        idle: None,
        checkpoints: request.checkpoints.unwrap_or(0),
        private_preview: request.network.as_ref().is_some_and(network::is_private),
        ..Policy::default()
    };
    Ok(policy.with(request.autosave.map(autosave::setting).as_slice()))
}

fn idempotency(headers: &HeaderMap) -> Answer<Option<Idempotency>> {
    let bytes = |name| headers.get(name).map(|value| value.as_bytes().to_vec());
    match bytes(IDEMPOTENCY_HEADER) {
        None => Ok(None),
        Some(key) if (1..=MAX_KEY_BYTES).contains(&key.len()) => {
            Ok(Some(Idempotency { api_key: bytes(API_KEY_HEADER).unwrap_or_default(), key }))
        }
        Some(key) => Err(ApiError::bad_request(format_args!(
            "Idempotency-Key has {} bytes; use 1 to {MAX_KEY_BYTES}, such as a UUID",
            key.len()
        ))),
    }
}
