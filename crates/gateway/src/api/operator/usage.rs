//! The usage of every team, and of any team's sandbox.

use axum::Json;
use forkyard_api_types::Usage;

use crate::api::extract::Id;
use crate::api::native::usage::{describe, of_teams};
use crate::api::{Answer, Api};
use crate::operations::TeamScope;

/// Tell what a sandbox of any team has used
#[utoipa::path(get, path = "/region/sandboxes/{sandboxID}/usage",
    params(("sandboxID" = String, Path)),
    responses((status = 200, description = "The sandbox's usage since it was created", body = Usage)),
)]
pub async fn of_any_sandbox(api: Api, Id(id): Id) -> Answer<Json<Usage>> {
    let (reserved, stored_bytes) = api.operations.sandbox_usage(TeamScope::Region, id).await?;
    Ok(Json(describe(None, reserved, stored_bytes)))
}

/// Tell what every team has used
#[utoipa::path(get, path = "/region/usage",
    responses((status = 200, description = "Each team's usage since it was made", body = Vec<Usage>)),
)]
pub async fn of_every_team(api: Api) -> Answer<Json<Vec<Usage>>> {
    of_teams(api, TeamScope::Region).await.map(Json)
}
