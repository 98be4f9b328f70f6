//! Describes a sandbox, and kills one.

use axum::Json;
use forkyard_api_types::{ErrorBody, Lifecycle, SandboxDetail, Time};
use forkyard_catalog::State;
use forkyard_model::OnTimeout;
use forkyard_rpc::control::Located;
use http::StatusCode;

use super::answers::{summary, summary_without_tokens};
use super::{autosave, network, volumes};
use crate::api::extract::Id;
use crate::api::{Answer, Api};

pub fn detail_without_tokens(api: &Api, located: &Located) -> SandboxDetail {
    let sandbox = &located.sandbox;
    let policy = sandbox.spec.policy;
    let (state, end_at, expires_at) = match (sandbox.state, sandbox.transit) {
        (State::Paused { since }, None) => ("paused", since, Time::unless_never(sandbox.deadline)),
        (_, transit) => ("running", transit.unwrap_or(sandbox.deadline), None),
    };
    let last_failure = sandbox.last_failure.as_ref().filter(|_| sandbox.is_at_rest());
    let last_failure = last_failure.filter(|(snapshot, _)| *snapshot == sandbox.snapshot);
    let on_timeout = match policy.on_timeout {
        OnTimeout::Kill => "kill",
        OnTimeout::Pause(_) => "pause",
    };
    SandboxDetail {
        summary: summary_without_tokens(api, located),
        state: state.into(),
        started_at: Time::of(sandbox.started_at),
        end_at: Time::of(end_at),
        disk_size_mb: sandbox.shape.disk_mib,
        metadata: sandbox.spec.metadata.clone(),
        lifecycle: Lifecycle { on_timeout: on_timeout.into(), auto_resume: policy.wake_on_traffic },
        paused_retention_seconds: policy.retention.map(|retention| retention.as_secs()),
        expires_at,
        checkpoints: policy.checkpoints,
        allow_internet_access: sandbox.spec.network.internet,
        network: network::describe(&sandbox.spec),
        volume_mounts: sandbox.spec.mounts.iter().map(volumes::describe_mount).collect(),
        parent_id: sandbox.parent.as_ref().map(ToString::to_string),
        worker_silent: located.worker_silent,
        epoch: sandbox.epoch.0,
        autosave: autosave::describe(policy),
        saved_at: sandbox.saves.last.map(|save| Time::of(save.at)),
        save_error: sandbox.saves.failure.as_ref().map(|(_, why)| why.clone()),
        last_move: sandbox.last_move.as_ref().map(autosave::describe_move),
        paused_because: last_failure.map(|(_, why)| why.clone()),
    }
}

/// Describe a sandbox
#[utoipa::path(get, path = "/sandboxes/{sandboxID}", params(("sandboxID" = String, Path)),
    responses(
        (status = 200, description = "The sandbox is running or paused", body = SandboxDetail),
        (status = 404, description = "The sandbox was not found. If it has ended, the message says why", body = ErrorBody),
    ),
)]
pub async fn get(api: Api, Id(id): Id) -> Answer<Json<SandboxDetail>> {
    let located = api.operations.get_settled(id).await?;
    let summary = summary(&api, &located);
    Ok(Json(SandboxDetail { summary, ..detail_without_tokens(&api, &located) }))
}

/// Kill a sandbox, running or paused
#[utoipa::path(delete, path = "/sandboxes/{sandboxID}", params(("sandboxID" = String, Path)),
    responses((status = 204, description = "The sandbox has ended")),
)]
pub async fn kill(api: Api, Id(id): Id) -> Answer<StatusCode> {
    api.operations.kill(id).await?;
    Ok(StatusCode::NO_CONTENT)
}
