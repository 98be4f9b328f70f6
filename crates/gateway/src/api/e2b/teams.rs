//! Tells E2B's command line which team its key belongs to.

use axum::Json;
use forkyard_api_types::Membership;
use http::HeaderMap;

use crate::api::callers::{TEAMS, key_of};
use crate::caller::Caller;

/// List the teams that the key belongs to, which are one; the key may be a bearer token
#[utoipa::path(get, path = "/teams",
    responses((status = 200, description = "The key's team", body = Vec<Membership>)),
)]
pub async fn list_teams(caller: Caller, headers: HeaderMap) -> Json<[Membership; 1]> {
    let name = caller.team.to_string();
    let api_key = String::from_utf8_lossy(key_of(TEAMS, &headers).unwrap_or_default()).into_owned();
    Json([Membership { team_id: name.clone(), name, api_key, is_default: true }])
}
