//! What a team can learn of itself: its quotas, what it uses, and its audit log.

use axum::Json;
use axum::response::Response;
use forkyard_api_types::{AuditEvent, QuotaUsage, Quotas, Team, Time};
use forkyard_model::TeamName;
use forkyard_rpc::control::{Events, ListEvents, TeamStatus};

use crate::api::extract::Parameters;
use crate::api::paging::{self, PageQuery};
use crate::api::{Answer, Api};

pub fn describe_team(TeamStatus { team, usage }: TeamStatus) -> Team {
    Team {
        name: team.name,
        quotas: Quotas {
            sandboxes: team.quotas.sandboxes,
            vcpus: team.quotas.vcpus,
            memory_mb: team.quotas.memory_mib,
            snapshots: team.quotas.snapshots,
            stored_bytes: team.quotas.stored_bytes,
            requests_per_second: team.quotas.requests_per_second,
        },
        usage: QuotaUsage {
            sandboxes: usage.sandboxes,
            vcpus: usage.running.vcpus,
            memory_mb: usage.running.memory_mib,
            snapshots: usage.snapshots,
            stored_bytes: usage.stored_bytes,
        },
    }
}

/// Describe the key's team
#[utoipa::path(get, path = "/team",
    responses((status = 200, description = "The team's quotas, and what it uses", body = Team)),
)]
pub async fn get_team(api: Api) -> Answer<Json<Team>> {
    Ok(Json(describe_team(api.operations.team().await?)))
}

pub fn audit_query(query: &PageQuery, team: Option<TeamName>) -> Answer<ListEvents> {
    let before = query.after()?.map(|(_, number)| number);
    Ok(ListEvents { team, before, limit: query.limit()? })
}

pub fn audit_page(Events { events, has_more }: Events) -> Response {
    let next = events.last().filter(|_| has_more).map(|last| (last.at, last.number));
    let events = events.into_iter().map(|event| AuditEvent {
        at: Time::of(event.at),
        team: event.audit_action.team.map(|team| team.to_string()),
        key_id: event.key.to_string(),
        action: event.audit_action.action,
        subject: event.audit_action.subject,
        detail: event.audit_action.detail,
    });
    paging::page(events.collect(), next)
}

/// List who changed the team's things, newest first
#[utoipa::path(get, path = "/audit", params(PageQuery), responses(
    (status = 200, description = "One page of the list", body = Vec<AuditEvent>,
        headers(("X-Next-Token" = String, description = "The token of the next page, if there is one"))),
))]
pub async fn list_events(api: Api, Parameters(query): Parameters<PageQuery>) -> Answer<Response> {
    Ok(audit_page(api.operations.events(audit_query(&query, None)?).await?))
}
