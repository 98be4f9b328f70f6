//! What sandboxes and teams have reserved over time, and what they keep in the store.

use axum::Json;
use forkyard_model::story::ReservedTime;
use serde::Serialize;
use utoipa::ToSchema;

use crate::api::extract::Id;
use crate::api::{Answer, Api};
use crate::operations::TeamScope;

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = UsageOverTime)]
pub struct Usage {
    /// In the answers about teams.
    #[serde(skip_serializing_if = "Option::is_none")]
    team: Option<String>,
    /// Reserved vCPUs, times the time that they were not paused.
    vcpu_seconds: f64,
    #[serde(rename = "memoryMiBSeconds")]
    memory_mib_seconds: u64,
    /// At present.
    stored_bytes: u64,
}

impl Usage {
    pub fn new(team: Option<String>, spent: ReservedTime, stored_bytes: u64) -> Self {
        let vcpu_seconds = spent.vcpu_ms as f64 / 1000.0;
        Self { team, vcpu_seconds, memory_mib_seconds: spent.mib_seconds, stored_bytes }
    }
}

/// Tell what a sandbox has used, also after it has ended
#[utoipa::path(get, path = "/sandboxes/{sandboxID}/usage", params(("sandboxID" = String, Path)),
    responses((status = 200, description = "Since its birth", body = Usage)),
)]
pub async fn of_sandbox(api: Api, Id(id): Id) -> Answer<Json<Usage>> {
    let (spent, stored_bytes) = api.operations.sandbox_usage(TeamScope::OwnTeam, id).await?;
    Ok(Json(Usage::new(None, spent, stored_bytes)))
}

/// Tell what the key's team has used
#[utoipa::path(get, path = "/usage",
    responses((status = 200, description = "Since the team was made", body = Usage)),
)]
pub async fn of_team(api: Api) -> Answer<Json<Option<Usage>>> {
    Ok(Json(of_teams(api, TeamScope::OwnTeam).await?.pop()))
}

pub async fn of_teams(api: Api, scope: TeamScope) -> Answer<Vec<Usage>> {
    let teams = api.operations.team_usage(scope).await?.into_iter();
    Ok(teams.map(|(team, spent, bytes)| Usage::new(Some(team.to_string()), spent, bytes)).collect())
}
