//! The rows of the audit log. They are stored, so a field keeps its name and meaning for good.

use forkyard_model::{KeyRef, TeamName, UnixMillis};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    /// Its place in the region's log, from 1.
    pub number: u64,
    pub at: UnixMillis,
    pub key: KeyRef,
    #[serde(rename = "deed")]
    pub audit_action: AuditAction,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct AuditAction {
    /// Whose things it changed. What concerns the whole region has none.
    pub team: Option<TeamName>,
    pub action: String,
    pub subject: String,
    pub detail: String,
}
