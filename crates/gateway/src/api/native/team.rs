//! What a team can learn of itself: its quotas, what it uses, and its audit log.

use std::num::NonZeroU32;

use axum::Json;
use axum::response::Response;
use forkyard_model::TeamName;
use forkyard_rpc::control::{Events, ListEvents, TeamStatus};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::api::extract::Parameters;
use crate::api::paging::{self, PageQuery};
use crate::api::time::Time;
use crate::api::{Answer, Api};

/// Each that is null is no limit.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Quotas {
    /// Running or paused.
    sandboxes: Option<u64>,
    /// Of running sandboxes.
    vcpus: Option<u64>,
    /// Of running sandboxes.
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u64>,
    /// Kept ones.
    snapshots: Option<u64>,
    stored_bytes: Option<u64>,
    /// With an API key, at each gateway.
    #[schema(value_type = Option<u32>, minimum = 1)]
    requests_per_second: Option<NonZeroU32>,
}

impl From<Quotas> for forkyard_model::Quotas {
    fn from(quotas: Quotas) -> Self {
        let Quotas { sandboxes, vcpus, memory_mb, snapshots, stored_bytes, requests_per_second } =
            quotas;
        Self {
            sandboxes,
            vcpus,
            memory_mib: memory_mb,
            snapshots,
            stored_bytes,
            requests_per_second,
        }
    }
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct Usage {
    sandboxes: u64,
    vcpus: u64,
    #[serde(rename = "memoryMB")]
    memory_mb: u64,
    snapshots: u64,
    stored_bytes: u64,
}

#[derive(Serialize, ToSchema)]
pub struct Team {
    name: String,
    quotas: Quotas,
    usage: Usage,
}

impl From<TeamStatus> for Team {
    fn from(TeamStatus { team, usage }: TeamStatus) -> Self {
        Self {
            name: team.name.to_string(),
            quotas: Quotas {
                sandboxes: team.quotas.sandboxes,
                vcpus: team.quotas.vcpus,
                memory_mb: team.quotas.memory_mib,
                snapshots: team.quotas.snapshots,
                stored_bytes: team.quotas.stored_bytes,
                requests_per_second: team.quotas.requests_per_second,
            },
            usage: Usage {
                sandboxes: usage.sandboxes,
                vcpus: usage.running.vcpus,
                memory_mb: usage.running.memory_mib,
                snapshots: usage.snapshots,
                stored_bytes: usage.stored_bytes,
            },
        }
    }
}

/// Describe the key's team
#[utoipa::path(get, path = "/team",
    responses((status = 200, description = "Its quotas and what it uses", body = Team)),
)]
pub async fn get_team(api: Api) -> Answer<Json<Team>> {
    Ok(Json(api.operations.team().await?.into()))
}

#[derive(Serialize, ToSchema)]
pub struct AuditEvent {
    at: Time,
    /// Whose things it changed; null for the region's own.
    team: Option<String>,
    /// An issued key's id, or `config-N` for one of a gateway's `api_keys`.
    #[serde(rename = "keyID")]
    key_id: String,
    /// Such as `sandbox.fork`.
    action: String,
    subject: String,
    detail: String,
}

pub fn events_asked(query: &PageQuery, team: Option<TeamName>) -> Answer<ListEvents> {
    let before = query.after()?.map(|(_, number)| number);
    Ok(ListEvents { team, before, limit: query.limit()? })
}

pub fn events_page(Events { events, has_more }: Events) -> Response {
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
    (status = 200, description = "One page", body = Vec<AuditEvent>,
        headers(("X-Next-Token" = String, description = "Present if there are more"))),
))]
pub async fn list_events(api: Api, Parameters(query): Parameters<PageQuery>) -> Answer<Response> {
    Ok(events_page(api.operations.events(events_asked(&query, None)?).await?))
}
