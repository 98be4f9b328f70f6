//! PandaStack's states, in terms of a sandbox's policy.
//!
//! The TTL is the idle timeout, and a persistent sandbox is one that pauses when that passes. Both
//! `pause` and `hibernate` put a sandbox in the store; they differ in whether use wakes it.

use std::sync::Arc;
use std::time::SystemTime;

use axum::Json;
use forkyard_catalog::{Rejection, State as SandboxState};
use forkyard_model::{Contents, OnTimeout, Policy, SandboxId, Setting, UnixMillis};
use forkyard_rpc::control::Located;
use http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Answer, Api, Region};
use crate::api::extract::{EmptyBody, Id, Object};
use crate::api_error::ApiError;
use crate::operations::{Operations, Outcome};

pub fn is_persistent(policy: Policy) -> bool {
    policy.on_timeout != OnTimeout::Kill
}

/// Returns the settings of a new sandbox, which keeps its source's TTL and is not persistent.
pub fn initial_settings(operations: &Operations, source: Policy) -> Vec<Setting> {
    let idle = source.idle.or(Some(operations.default_lifetime()));
    vec![Setting::Idle(idle), Setting::OnTimeout(OnTimeout::Kill), Setting::WakeOnTraffic(true)]
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = pandastack::LifecycleChange)]
pub struct Change {
    /// The sandbox may go unused for this many seconds.
    pub ttl_seconds: Option<i64>,
    /// With true, the sandbox hibernates when its TTL passes, and does not end.
    pub persistent: Option<bool>,
}

impl Change {
    pub fn settings(self) -> Answer<Vec<Setting>> {
        let ttl = self.ttl_seconds.map(forkyard_model::lifetime).transpose();
        let ttl = ttl.map_err(|error| ApiError::from(error).after("ttl_seconds"))?;
        let on_timeout = self.persistent.map(|persistent| match persistent {
            true => OnTimeout::Pause(Contents::Everything),
            false => OnTimeout::Kill,
        });
        let idle = ttl.map(Some).map(Setting::Idle);
        Ok(idle.into_iter().chain(on_timeout.map(Setting::OnTimeout)).collect())
    }
}

#[derive(Serialize, ToSchema)]
#[schema(as = pandastack::Lifecycle)]
pub struct Lifecycle {
    /// For a sandbox with no idle timeout, the TTL is the time that it has left.
    ttl_seconds: u64,
    persistent: bool,
    /// The idle time may be short by a tenth of the TTL. For a paused sandbox, it counts from the
    /// pause.
    idle_seconds: u64,
}

impl From<Located> for Lifecycle {
    fn from(Located { sandbox, .. }: Located) -> Self {
        let now = UnixMillis::from(SystemTime::now());
        let policy = sandbox.spec.policy;
        let (left, paused_for) = match sandbox.state {
            SandboxState::Paused { since } => (0, Some(now.since(since).as_secs())),
            _ => (sandbox.deadline.since(now).as_secs(), None),
        };
        let ttl_seconds = policy.idle.map_or(left, |idle| idle.as_secs());
        let idle_seconds = paused_for.unwrap_or(ttl_seconds.saturating_sub(left));
        Self { ttl_seconds, persistent: is_persistent(policy), idle_seconds }
    }
}

/// Tell how long a sandbox may be idle, and what happens then
#[utoipa::path(get, path = "/v1/sandboxes/{id}/lifecycle", params(("id" = String, Path)),
    responses((status = 200, description = "The sandbox's lifecycle. Asking for it does not count as a use", body = Lifecycle)),
)]
pub async fn get_lifecycle(Api(region): Api, Id(id): Id) -> Answer<Json<Lifecycle>> {
    Ok(Json(region.operations.get(id).await?.into()))
}

/// Change how long a sandbox may be idle, or what happens then
#[utoipa::path(patch, path = "/v1/sandboxes/{id}/lifecycle", params(("id" = String, Path)),
    request_body = Change,
    responses((status = 200, description = "The sandbox's TTL counts from now", body = Lifecycle)),
)]
pub async fn set_lifecycle(
    Api(Region { operations, .. }): Api,
    Id(id): Id,
    Object(change): Object<Change>,
) -> Answer<Json<Lifecycle>> {
    let changed = operations.set_policy(id, change.settings()?).await?;
    Ok(Json(operations.restart_idling(changed).await?.into()))
}

/// Put a sandbox in the store, until it is resumed
#[utoipa::path(post, path = "/v1/sandboxes/{id}/pause", params(("id" = String, Path)),
    responses((status = 204, description = "The sandbox is durable")),
)]
pub async fn pause(Api(region): Api, Id(id): Id, _: Object<EmptyBody>) -> Answer<StatusCode> {
    pause_to_store(&region.operations, id, false).await
}

/// Put a sandbox in the store, until it is used
#[utoipa::path(post, path = "/v1/sandboxes/{id}/hibernate", params(("id" = String, Path)),
    responses((status = 204, description = "The sandbox is durable")),
)]
pub async fn hibernate(Api(region): Api, Id(id): Id, _: Object<EmptyBody>) -> Answer<StatusCode> {
    pause_to_store(&region.operations, id, true).await
}

async fn pause_to_store(
    operations: &Arc<Operations>,
    id: SandboxId,
    wakes: bool,
) -> Answer<StatusCode> {
    let before = operations.get(id.clone()).await?;
    // Waking is set first, or a request that arrived during the pause would undo the pause.
    set_waking(operations, &before, wakes).await?;
    match operations.pause(id.clone(), Contents::Everything).await {
        Err(error) if !matches!(error.rejection(), Some(Rejection::Paused(_))) => {
            let woke = before.sandbox.spec.policy.wake_on_traffic;
            if woke != wakes {
                _ = operations.set_policy(id, vec![Setting::WakeOnTraffic(woke)]).await;
            }
            Err(error.into())
        }
        _ => Ok(StatusCode::NO_CONTENT),
    }
}

/// Run a paused or hibernated sandbox again
#[utoipa::path(post, path = "/v1/sandboxes/{id}/resume", params(("id" = String, Path)),
    responses((status = 204, description = "The sandbox runs")),
)]
pub async fn resume(
    Api(Region { operations, .. }): Api,
    Id(id): Id,
    _: Object<EmptyBody>,
) -> Answer<StatusCode> {
    let policy = operations.get(id.clone()).await?.sandbox.spec.policy;
    let running = operations.wake(id, policy).await?;
    // A sandbox with an idle timeout must wake by itself the next time that it hibernates.
    set_waking(&operations, &running, policy.wake_on_traffic || policy.idle.is_some()).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Wake a sandbox, which is the same as resuming it
#[utoipa::path(post, path = "/v1/sandboxes/{id}/wake", params(("id" = String, Path)),
    responses((status = 204, description = "The sandbox runs")),
)]
pub async fn wake(api: Api, id: Id, body: Object<EmptyBody>) -> Answer<StatusCode> {
    resume(api, id, body).await
}

async fn set_waking(operations: &Arc<Operations>, now: &Located, wakes: bool) -> Outcome<()> {
    if now.sandbox.spec.policy.wake_on_traffic != wakes {
        let id = now.sandbox.id.clone();
        operations.set_policy(id, vec![Setting::WakeOnTraffic(wakes)]).await?;
    }
    Ok(())
}
