//! Makes, describes and ends sandboxes.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::Request;
use forkyard_agent_protocol::ports::{self, Port};
use forkyard_api_types::Time;
use forkyard_catalog::{Filter, Rejection, State as SandboxState};
use forkyard_model::limits::MAX_LIST_PAGE;
use forkyard_model::{Placement, Policy, Size, TemplateName};
use forkyard_rpc::control::{Located, Page};
use http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::lifecycle::{self, Change};
use super::{Answer, Api, Region, agent, whole_list};
use crate::api::extract::{Id, Object};
use crate::api::fields::parse_size;
use crate::api_error::ApiError;
use crate::builds::variants;
use crate::operations::{CreateOptions, NewNetwork, Started};

/// What the Python and JavaScript SDKs send for a user who names no template.
const SDK_DEFAULTS: [&str; 2] = ["code-interpreter", "ubuntu-24.04"];

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = pandastack::CreateRequest)]
pub struct CreateRequest {
    /// The default template is `base`. `code-interpreter` and `ubuntu-24.04` also stand for `base`
    /// in a region that has nothing of that name.
    template: Option<String>,
    /// The sandbox starts from the snapshot with this id or name. If this is given, `template` is
    /// ignored.
    from_snapshot: Option<String>,
    /// The sandbox may go unused for this many seconds. The default is 300.
    ttl_seconds: Option<i64>,
    /// With true, the sandbox hibernates when its TTL passes, and does not end.
    persistent: Option<bool>,
    metadata: Option<BTreeMap<String, String>>,
    /// The sandbox has this many vCPUs. This and the next two default to the template's size.
    cpu: Option<u32>,
    memory_mb: Option<u32>,
    disk_mb: Option<u32>,
    /// With true, a snapshot of another size boots from its disk, without its processes and memory.
    reboot: Option<bool>,
    /// Volumes are not supported in this API, so the list must be empty.
    volumes: Option<Vec<Value>>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = pandastack::Sandbox)]
pub struct Sandbox {
    id: String,
    template: String,
    cpu: u32,
    memory_mb: u32,
    /// The status is `running`, `paused`, `hibernated`, or `unknown` while the sandbox's worker is
    /// silent.
    status: &'static str,
    persistent: bool,
    metadata: BTreeMap<String, String>,
    created_at: Time,
    /// The start took this long on the worker. Only a create and a fork give it.
    #[serde(skip_serializing_if = "Option::is_none")]
    boot_ms: Option<u128>,
    /// The sandbox started from this snapshot. Only a create gives it.
    #[serde(skip_serializing_if = "Option::is_none")]
    from_snapshot: Option<String>,
}

impl From<Located> for Sandbox {
    fn from(Located { sandbox, worker_silent, .. }: Located) -> Self {
        let policy = sandbox.spec.policy;
        Self {
            id: sandbox.id.to_string(),
            template: sandbox.template.to_string(),
            cpu: sandbox.shape.vcpus,
            memory_mb: sandbox.shape.memory_mib,
            status: match sandbox.state {
                _ if sandbox.transit.is_some() => "running",
                SandboxState::Paused { .. } if policy.wake_on_traffic => "hibernated",
                SandboxState::Paused { .. } => "paused",
                _ if worker_silent => "unknown",
                _ => "running",
            },
            persistent: lifecycle::is_persistent(policy),
            metadata: sandbox.spec.metadata.clone(),
            created_at: Time::of(sandbox.started_at),
            boot_ms: None,
            from_snapshot: None,
        }
    }
}

impl From<Started> for Sandbox {
    fn from(Started { located, timings }: Started) -> Self {
        let boot = timings.wait + timings.restore + timings.handshake;
        Self { boot_ms: Some(boot.as_millis()), ..located.into() }
    }
}

/// Create a sandbox
#[utoipa::path(post, path = "/v1/sandboxes", request_body = CreateRequest,
    responses((status = 201, description = "The sandbox is ready", body = Sandbox)),
)]
pub async fn create(
    Api(Region { operations, proxy, .. }): Api,
    Object(request): Object<CreateRequest>,
) -> Answer<(StatusCode, Json<Sandbox>)> {
    let size = parse_size([
        ("cpu", request.cpu),
        ("memory_mb", request.memory_mb),
        ("disk_mb", request.disk_mb),
    ])?;
    let size = Size { may_boot: request.reboot == Some(true), ..size };
    let CreateRequest {
        template, from_snapshot, ttl_seconds, persistent, metadata, volumes, ..
    } = request;
    if volumes.is_some_and(|volumes| !volumes.is_empty()) {
        return Err(ApiError::bad_request(
            "volumes are not supported in this API; mount them through E2B's, or leave them out",
        ));
    }
    let policy =
        Policy::default().with(&lifecycle::initial_settings(&operations, Policy::default()));
    let policy = policy.with(&Change { ttl_seconds, persistent }.settings()?);
    let create = async |name: &str| {
        let new = CreateOptions {
            template: name.parse().map_err(ApiError::bad_request)?,
            metadata: metadata.clone().unwrap_or_default(),
            env: BTreeMap::new(),
            policy,
            network: NewNetwork::default(),
            mounts: Vec::new(),
            size,
            lifetime: operations.lifetime_to_start(policy),
            placement: Placement::Auto,
            idempotency: None,
        };
        Answer::Ok(variants::create(&operations, &proxy, new).await)
    };
    let base = TemplateName::base();
    let name = from_snapshot.as_deref().or(template.as_deref()).unwrap_or(base.as_str());
    let started = match create(name).await? {
        Err(error)
            if matches!(error.rejection(), Some(Rejection::UnknownTemplate { .. }))
                && from_snapshot.is_none()
                && SDK_DEFAULTS.contains(&name) =>
        {
            create(base.as_str()).await??
        }
        outcome => outcome?,
    };
    operations.begin_idling(&started.located).await;
    Ok((StatusCode::CREATED, Json(Sandbox { from_snapshot, ..started.into() })))
}

/// List sandboxes, newest first
#[utoipa::path(get, path = "/v1/sandboxes",
    responses((status = 200, description = "The whole list", body = Vec<Sandbox>)),
)]
pub async fn list(Api(region): Api) -> Answer<Json<Vec<Sandbox>>> {
    Ok(Json(matching(&region, Filter::default()).await?.into_iter().map(Into::into).collect()))
}

pub async fn matching(region: &Region, filter: Filter) -> Answer<Vec<Located>> {
    let page = |after| {
        let page = region.operations.list(Filter { after, ..filter.clone() }, MAX_LIST_PAGE);
        async { Ok(page.await.map(|Page { sandboxes, next }| (sandboxes, next))?) }
    };
    whole_list(page, "/v2/sandboxes").await
}

/// Describe a sandbox, without waking it
#[utoipa::path(get, path = "/v1/sandboxes/{id}", params(("id" = String, Path)),
    responses((status = 200, description = "The sandbox has not ended", body = Sandbox)),
)]
pub async fn get(Api(region): Api, Id(id): Id) -> Answer<Json<Sandbox>> {
    Ok(Json(region.operations.get_settled(id).await?.into()))
}

/// End a sandbox
#[utoipa::path(delete, path = "/v1/sandboxes/{id}", params(("id" = String, Path)),
    responses((status = 204, description = "The sandbox has ended, now or before")),
)]
pub async fn kill(Api(region): Api, Id(id): Id) -> Answer<StatusCode> {
    match region.operations.kill(id).await {
        // Leaving a `with` block kills, and an error there would hide the block's own.
        Err(error) if !matches!(error.rejection(), Some(Rejection::Ended { .. })) => {
            Err(error.into())
        }
        _ => Ok(StatusCode::NO_CONTENT),
    }
}

#[derive(Serialize, ToSchema)]
#[schema(as = pandastack::Ports)]
pub struct Ports {
    ports: Vec<u16>,
}

/// List the TCP ports that listen in a sandbox
#[utoipa::path(get, path = "/v1/sandboxes/{id}/ports", params(("id" = String, Path)),
    responses((status = 200, description = "The ports, each of which has a preview URL", body = Ports)),
)]
pub async fn ports(Api(region): Api, Id(id): Id) -> Answer<Json<Ports>> {
    let ports: Vec<Port> =
        agent::json(region.ask(&id, Request::get(ports::PATH), ()).await?).await?;
    Ok(Json(Ports { ports: ports.into_iter().map(|Port { port }| port).collect() }))
}
