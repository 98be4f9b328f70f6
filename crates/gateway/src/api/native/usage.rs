//! What sandboxes and teams have reserved over time, and what they keep in the store.

use axum::Json;
use forkyard_api_types::Usage;
use forkyard_model::story::ReservedTime;

use crate::api::extract::Id;
use crate::api::{Answer, Api};
use crate::operations::TeamScope;

pub fn describe(team: Option<String>, reserved: ReservedTime, stored_bytes: u64) -> Usage {
    let vcpu_seconds = reserved.vcpu_ms as f64 / 1000.0;
    Usage { team, vcpu_seconds, memory_mib_seconds: reserved.mib_seconds, stored_bytes }
}

/// Tell what a sandbox has used, also after it has ended
#[utoipa::path(get, path = "/sandboxes/{sandboxID}/usage", params(("sandboxID" = String, Path)),
    responses((status = 200, description = "The sandbox's usage since it was created", body = Usage)),
)]
pub async fn of_sandbox(api: Api, Id(id): Id) -> Answer<Json<Usage>> {
    let (reserved, stored_bytes) = api.operations.sandbox_usage(TeamScope::OwnTeam, id).await?;
    Ok(Json(describe(None, reserved, stored_bytes)))
}

/// Tell what the key's team has used
#[utoipa::path(get, path = "/usage",
    responses((status = 200, description = "The team's usage since it was made", body = Usage)),
)]
pub async fn of_team(api: Api) -> Answer<Json<Option<Usage>>> {
    Ok(Json(of_teams(api, TeamScope::OwnTeam).await?.pop()))
}

pub async fn of_teams(api: Api, scope: TeamScope) -> Answer<Vec<Usage>> {
    let teams = api.operations.team_usage(scope).await?.into_iter();
    Ok(teams
        .map(|(team, reserved, bytes)| describe(Some(team.to_string()), reserved, bytes))
        .collect())
}
