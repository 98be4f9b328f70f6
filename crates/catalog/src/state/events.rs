//! The rows of the audit log. They are stored, so a field keeps its name and meaning for good.

use forkyard_model::{KeyRef, TeamName, UnixMillis};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    /// The event's place in the region's log, from 1.
    pub number: u64,
    pub at: UnixMillis,
    pub key: KeyRef,
    #[serde(rename = "deed")]
    pub audit_action: AuditAction,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct AuditAction {
    /// The team whose things the action changed. An action on the whole region has no team.
    pub team: Option<TeamName>,
    pub action: String,
    pub subject: String,
    pub detail: String,
}
