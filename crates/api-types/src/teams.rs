//! Teams, their quotas and their audit logs.

use std::num::NonZeroU32;

use forkyard_model::TeamName;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Time;
use crate::compatibility::lenient;

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Team {
    #[schema(value_type = String)]
    pub name: TeamName,
    #[serde(deserialize_with = "lenient")]
    pub quotas: Quotas,
    pub usage: QuotaUsage,
}

/// A quota that is null sets no limit.
#[derive(Clone, Copy, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Quotas {
    /// The team may have this many sandboxes, running or paused.
    pub sandboxes: Option<u64>,
    /// The team's running sandboxes may have this many vCPUs in all.
    pub vcpus: Option<u64>,
    /// The team's running sandboxes may have this much memory in all.
    #[serde(rename = "memoryMB")]
    pub memory_mb: Option<u64>,
    /// The team may keep this many snapshots.
    pub snapshots: Option<u64>,
    pub stored_bytes: Option<u64>,
    /// The team's API keys may make this many requests a second at each gateway.
    #[schema(value_type = Option<u32>, minimum = 1)]
    pub requests_per_second: Option<NonZeroU32>,
}

/// Shows how much of each quota the team uses now.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = Usage)]
pub struct QuotaUsage {
    pub sandboxes: u64,
    pub vcpus: u64,
    #[serde(rename = "memoryMB")]
    pub memory_mb: u64,
    pub snapshots: u64,
    pub stored_bytes: u64,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Membership {
    /// A team's id is its name.
    #[serde(rename = "teamID")]
    pub team_id: String,
    pub name: String,
    /// The request came with this key.
    pub api_key: String,
    pub is_default: bool,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct AuditEvent {
    pub at: Time,
    /// The action changed something of this team's. The team is null for a change to the region
    /// itself.
    pub team: Option<String>,
    /// The id of the issued key that acted, or `config-N` for one of a gateway's `api_keys`.
    #[serde(rename = "keyID")]
    pub key_id: String,
    /// The action has a name such as `sandbox.fork`.
    pub action: String,
    pub subject: String,
    pub detail: String,
}
