//! Creates a sandbox.

use std::collections::BTreeMap;

use axum::Json;
use forkyard_model::{OnTimeout, Policy, Size, TemplateName};
use http::{HeaderMap, StatusCode};
use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::answers::Sandbox;
use super::autosave::Autosave;
use super::network::Network;
use super::volumes::VolumeMount;
use crate::api::extract::{IDEMPOTENCY_HEADER, Object, Placed};
use crate::api::fields::{Hidden, asks, contents, kept_for, refuse_any};
use crate::api::{Answer, Api};
use crate::api_error::ApiError;
use crate::caller::API_KEY_HEADER;
use crate::operations::{CreateOptions, Idempotency};

const MAX_KEY_BYTES: usize = 255;

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct CreateRequest {
    /// A template's `name` or `name:tag`, or a kept snapshot's name or id; `base` unless given.
    #[serde(rename = "templateID")]
    template_id: Option<String>,
    /// Seconds until the sandbox is killed or paused; 300 unless given.
    timeout: Option<i64>,
    metadata: Option<BTreeMap<String, String>>,
    /// Laid over a snapshot's own.
    #[schema(value_type = Option<BTreeMap<String, String>>)]
    env_vars: Option<Hidden<BTreeMap<String, String>>>,
    /// Must be the template's.
    cpu_count: Option<u32>,
    /// Must be the template's.
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    /// Pause it when its timeout passes, rather than kill it.
    auto_pause: Option<bool>,
    /// With false, that pause keeps only the disk.
    auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    /// How long it is kept once paused; until it is killed unless given.
    paused_retention_seconds: Option<i64>,
    /// Take a checkpoint before each command, and keep this many.
    #[schema(maximum = 64)]
    checkpoints: Option<u32>,
    autosave: Option<Autosave>,
    network: Option<Network>,
    /// With false, all that `network.allowOut` leaves out is denied.
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    /// Either value is accepted. Every sandbox needs its access token.
    #[serde(rename = "secure")]
    _secure: Option<bool>,
    /// Asks nothing of the server: the SDK itself runs `mcp-gateway` in the sandbox.
    #[serde(default, rename = "mcp")]
    _mcp: Value,
    /// Its forks have them too.
    volume_mounts: Option<Vec<VolumeMount>>,
    /// Must be empty.
    iam: Option<BTreeMap<String, Value>>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct AutoResume {
    /// A request into the sandbox resumes it when it is paused.
    enabled: Option<bool>,
}

/// Create a sandbox from a template or a snapshot
#[utoipa::path(post, path = "/v2/sandboxes", request_body = CreateRequest,
    params(
        ("Forkyard-Placement" = Option<String>, Header, description = "same-host, other-host or spread"),
        ("Idempotency-Key" = Option<String>, Header, description = "A repeat finds the same sandbox"),
    ),
    responses((status = 201, description = "It is ready", body = Sandbox)),
)]
pub async fn create(
    api: Api,
    Placed(placement): Placed,
    headers: HeaderMap,
    Object(request): Object<CreateRequest>,
) -> Answer<(StatusCode, Json<Sandbox>)> {
    let policy = request.policy()?;
    let template = request.template_id.unwrap_or_else(|| TemplateName::base().to_string());
    let new = CreateOptions {
        template: template.parse().map_err(|error| {
            ApiError::bad_request(format_args!("templateID names no template or snapshot: {error}"))
        })?,
        metadata: request.metadata.unwrap_or_default(),
        env: request.env_vars.unwrap_or_default().0,
        policy,
        network: request.network.unwrap_or_default().policy(request.allow_internet_access)?,
        mounts: request
            .volume_mounts
            .into_iter()
            .flatten()
            .map(VolumeMount::parts)
            .collect::<Answer<_>>()?,
        size: Size { vcpus: request.cpu_count, memory_mib: request.memory_mb },
        lifetime: api.lifetime(request.timeout)?,
        placement,
        idempotency: idempotency(&headers)?,
    };
    let started = api.operations.create(new).await?;
    Ok((StatusCode::CREATED, Json(Sandbox::started(&api, started))))
}

/// Create a sandbox, as older SDKs do
#[utoipa::path(post, path = "/sandboxes", request_body = CreateRequest,
    params(
        ("Forkyard-Placement" = Option<String>, Header, description = "same-host, other-host or spread"),
        ("Idempotency-Key" = Option<String>, Header, description = "A repeat finds the same sandbox"),
    ),
    responses((status = 201, description = "It is ready", body = Sandbox)),
)]
pub async fn create_v1(
    api: Api,
    placed: Placed,
    headers: HeaderMap,
    request: Object<CreateRequest>,
) -> Answer<(StatusCode, Json<Sandbox>)> {
    create(api, placed, headers, request).await
}

impl CreateRequest {
    fn policy(&self) -> Answer<Policy> {
        let identities = self.iam.iter().flat_map(BTreeMap::values).any(asks);
        refuse_any([("iam", identities, "there is no workload identity")])?;
        let on_timeout = match self.auto_pause {
            Some(true) => OnTimeout::Pause(contents(self.auto_pause_memory)),
            _ => OnTimeout::Kill,
        };
        let policy = Policy {
            on_timeout,
            wake_on_traffic: self.auto_resume.as_ref().is_some_and(|it| it.enabled == Some(true)),
            retention: kept_for("pausedRetentionSeconds", self.paused_retention_seconds)?,
            idle: None,
            checkpoints: self.checkpoints.unwrap_or(0),
            private_preview: self.network.as_ref().is_some_and(Network::is_private),
            ..Policy::default()
        };
        Ok(policy.with(self.autosave.map(Autosave::setting).as_slice()))
    }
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
