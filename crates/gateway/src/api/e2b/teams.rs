//! Tells E2B's command line which team its key belongs to.

use axum::Json;
use http::HeaderMap;
use serde::Serialize;
use utoipa::ToSchema;

use crate::api::callers::{TEAMS, key_of};
use crate::caller::Caller;

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Membership {
    /// Its name.
    #[serde(rename = "teamID")]
    team_id: String,
    name: String,
    /// The one that the request came with.
    api_key: String,
    is_default: bool,
}

/// List the teams that the key belongs to, which are one; the key may be a bearer token
#[utoipa::path(get, path = "/teams",
    responses((status = 200, description = "The key's team", body = Vec<Membership>)),
)]
pub async fn list_teams(caller: Caller, headers: HeaderMap) -> Json<[Membership; 1]> {
    let name = caller.team.to_string();
    let api_key = String::from_utf8_lossy(key_of(TEAMS, &headers).unwrap_or_default()).into_owned();
    Json([Membership { team_id: name.clone(), name, api_key, is_default: true }])
}
