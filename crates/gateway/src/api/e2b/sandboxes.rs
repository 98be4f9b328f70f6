//! Describes a sandbox, and kills one.

use std::collections::BTreeMap;

use axum::Json;
use forkyard_catalog::State;
use forkyard_model::OnTimeout;
use forkyard_rpc::control::Located;
use http::StatusCode;
use serde::Serialize;
use utoipa::ToSchema;

use super::answers::Identity;
use super::autosave::{Autosave, LastMove};
use super::network::NetworkDetail;
use super::volumes::VolumeMount;
use crate::api::extract::Id;
use crate::api::time::Time;
use crate::api::{Answer, Api};

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct SandboxDetail {
    #[serde(flatten)]
    identity: Identity,
    /// `running` or `paused`. It is `running` until a pause is durable, and while it is moved.
    state: &'static str,
    started_at: Time,
    /// When its timeout passes, or when it was paused. With no timeout, the year 9999.
    end_at: Time,
    #[serde(rename = "diskSizeMB")]
    disk_size_mb: u32,
    metadata: BTreeMap<String, String>,
    lifecycle: Lifecycle,
    /// How long it is kept once paused.
    #[schema(required)]
    paused_retention_seconds: Option<u64>,
    /// When its retention passes, if it is paused.
    #[schema(required)]
    expires_at: Option<Time>,
    /// How many checkpoints it keeps.
    checkpoints: u32,
    allow_internet_access: bool,
    network: NetworkDetail,
    volume_mounts: Vec<VolumeMount>,
    /// The sandbox that it was forked from, or whose snapshot it was created from.
    #[serde(rename = "parentID")]
    parent_id: Option<String>,
    /// Its worker's lease has lapsed, so whether it still runs is unknown.
    worker_silent: bool,
    /// Counts its runs: it rises with each resume, rollback and move.
    epoch: u64,
    autosave: Autosave,
    /// All that it did before this time is in its last automatic snapshot.
    #[schema(required)]
    saved_at: Option<Time>,
    /// Why its last automatic snapshot failed, unless one has worked since.
    #[schema(required)]
    save_error: Option<String>,
    /// The last time that it lost a run without being asked to.
    #[schema(required)]
    last_move: Option<LastMove>,
    /// Why it is paused, if nobody asked for that.
    #[schema(required)]
    paused_because: Option<String>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct Lifecycle {
    /// `kill` or `pause`.
    on_timeout: &'static str,
    auto_resume: bool,
}

impl SandboxDetail {
    pub fn listed(api: &Api, located: &Located) -> Self {
        let (sandbox, policy) = (&located.sandbox, located.sandbox.spec.policy);
        let (state, end_at, expires_at) = match (sandbox.state, sandbox.transit) {
            (State::Paused { since }, None) => {
                ("paused", since, Time::unless_never(sandbox.deadline))
            }
            (_, transit) => ("running", transit.unwrap_or(sandbox.deadline), None),
        };
        let setback = sandbox.setback.as_ref().filter(|_| sandbox.is_at_rest());
        let setback = setback.filter(|(snapshot, _)| *snapshot == sandbox.snapshot);
        let on_timeout = match policy.on_timeout {
            OnTimeout::Kill => "kill",
            OnTimeout::Pause(_) => "pause",
        };
        Self {
            identity: Identity::without_tokens(api, located),
            state,
            started_at: Time::of(sandbox.started_at),
            end_at: Time::of(end_at),
            disk_size_mb: sandbox.shape.disk_mib,
            metadata: sandbox.spec.metadata.clone(),
            lifecycle: Lifecycle { on_timeout, auto_resume: policy.wake_on_traffic },
            paused_retention_seconds: policy.retention.map(|retention| retention.as_secs()),
            expires_at,
            checkpoints: policy.checkpoints,
            allow_internet_access: sandbox.spec.network.internet,
            network: NetworkDetail::of(&sandbox.spec),
            volume_mounts: sandbox.spec.mounts.iter().map(Into::into).collect(),
            parent_id: sandbox.parent.as_ref().map(ToString::to_string),
            worker_silent: located.worker_silent,
            epoch: sandbox.epoch.0,
            autosave: Autosave::of(policy),
            saved_at: sandbox.saves.last.map(|save| Time::of(save.at)),
            save_error: sandbox.saves.failure.as_ref().map(|(_, why)| why.clone()),
            last_move: sandbox.last_move.as_ref().map(LastMove::from),
            paused_because: setback.map(|(_, why)| why.clone()),
        }
    }
}

/// Describe a sandbox
#[utoipa::path(get, path = "/sandboxes/{sandboxID}", params(("sandboxID" = String, Path)),
    responses(
        (status = 200, description = "It is running or paused", body = SandboxDetail),
        (status = 404, description = "The message says why it ended", body = crate::api_error::ApiError),
    ),
)]
pub async fn get(api: Api, Id(id): Id) -> Answer<Json<SandboxDetail>> {
    let located = api.operations.get_settled(id).await?;
    let identity = Identity::of(&api, &located);
    Ok(Json(SandboxDetail { identity, ..SandboxDetail::listed(&api, &located) }))
}

/// Kill a sandbox, running or paused
#[utoipa::path(delete, path = "/sandboxes/{sandboxID}", params(("sandboxID" = String, Path)),
    responses((status = 204, description = "It has ended")),
)]
pub async fn kill(api: Api, Id(id): Id) -> Answer<StatusCode> {
    api.operations.kill(id).await?;
    Ok(StatusCode::NO_CONTENT)
}
