//! Teams and their quotas, and the audit log of them all.

use axum::Json;
use axum::response::Response;
use forkyard_api_types::{AuditEvent, Quotas, Team};
use forkyard_model::TeamName;
use forkyard_rpc::control::{DeleteTeam, PutTeam};
use http::StatusCode;

use super::{Answer, Operator, PathParameter, failed};
use crate::api::extract::{Object, Parameters};
use crate::api::native::team::{audit_page, audit_query, describe_team};
use crate::api::paging::PageQuery;

/// List the teams
#[utoipa::path(get, path = "/region/teams",
    responses((status = 200, description = "Every team, with its quotas and what it uses", body = Vec<Team>)),
)]
pub async fn list_teams(Operator { control, .. }: Operator) -> Answer<Json<Vec<Team>>> {
    Ok(Json(control.teams(()).await.map_err(failed)?.into_iter().map(describe_team).collect()))
}

/// Make a team, or replace its quotas; nothing that it has already is ended
#[utoipa::path(put, path = "/region/teams/{team}", request_body = Quotas,
    params(("team" = String, Path)),
    responses((status = 200, description = "The team as it is now", body = Team)),
)]
pub async fn put_team(
    Operator { control, keyring, .. }: Operator,
    PathParameter(name): PathParameter<TeamName>,
    Object(quotas): Object<Quotas>,
) -> Answer<Json<Team>> {
    let quotas = forkyard_model::Quotas {
        sandboxes: quotas.sandboxes,
        vcpus: quotas.vcpus,
        memory_mib: quotas.memory_mb,
        snapshots: quotas.snapshots,
        stored_bytes: quotas.stored_bytes,
        requests_per_second: quotas.requests_per_second,
    };
    let team = control.put_team(PutTeam { name, quotas }).await.map_err(failed)?;
    keyring.refresh().await;
    Ok(Json(describe_team(team)))
}

/// Delete a team that has no sandbox or snapshot, with its keys and secrets
#[utoipa::path(delete, path = "/region/teams/{team}", params(("team" = String, Path)),
    responses((status = 204, description = "The team is deleted")),
)]
pub async fn delete_team(
    Operator { control, keyring, .. }: Operator,
    PathParameter(name): PathParameter<TeamName>,
) -> Answer<StatusCode> {
    control.team(name.clone()).await.map_err(failed)?;
    control.delete_team(DeleteTeam { name }).await.map_err(failed)?;
    keyring.refresh().await;
    Ok(StatusCode::NO_CONTENT)
}

/// List who changed what in the whole region, newest first
#[utoipa::path(get, path = "/region/audit", params(PageQuery), responses(
    (status = 200, description = "One page of the list", body = Vec<AuditEvent>,
        headers(("X-Next-Token" = String, description = "The token of the next page, if there is one"))),
))]
pub async fn list_all_events(
    Operator { control, .. }: Operator,
    Parameters(query): Parameters<PageQuery>,
) -> Answer<Response> {
    Ok(audit_page(control.events(audit_query(&query, None)?).await.map_err(failed)?))
}

/// List who changed one team's things, newest first
#[utoipa::path(get, path = "/region/teams/{team}/audit", params(("team" = String, Path), PageQuery),
    responses((status = 200, description = "One page of the list", body = Vec<AuditEvent>,
        headers(("X-Next-Token" = String, description = "The token of the next page, if there is one")))),
)]
pub async fn list_team_events(
    Operator { control, .. }: Operator,
    PathParameter(team): PathParameter<TeamName>,
    Parameters(query): Parameters<PageQuery>,
) -> Answer<Response> {
    Ok(audit_page(control.events(audit_query(&query, Some(team))?).await.map_err(failed)?))
}
