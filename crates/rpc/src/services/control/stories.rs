//! What gateways ask of control about what has happened to sandboxes, and what they have used.

use forkyard_catalog::Addresses;
use forkyard_model::story::{Line, Owner, ReservedTime};
use forkyard_model::{SandboxId, TeamName, WorkerName};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct GetRecentStory {
    /// Without a team, the sandbox may be any team's.
    pub team: Option<TeamName>,
    pub id: SandboxId,
}

/// What control knows of a sandbox. Another team's sandbox looks like one that never existed.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct RecentStory {
    /// The team that asked, as its stored lines name it.
    pub asker: Option<Owner>,
    /// Whether the catalog has the sandbox, living or ended.
    pub is_known: bool,
    /// The lines that may not be in the store yet.
    pub lines: Vec<Line>,
    /// The workers where the sandbox runs or has just run, which may have unstored lines too.
    pub workers: Vec<(WorkerName, Addresses)>,
    /// The time that the sandbox has reserved so far, unless it has ended.
    pub spent: Option<ReservedTime>,
    pub stored_bytes: u64,
}

/// Asks for new story lines. The answer comes once there is a line after the number `after`, or
/// else after `POLL_WAIT`. With no number, it comes at once.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Follow {
    /// Without a team, the answer covers every team.
    pub team: Option<TeamName>,
    pub after: Option<u64>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct StoryUpdate {
    pub lines: Vec<Line>,
    /// The number to send as `after` in the next request.
    pub reached: u64,
    /// Whether control has lost some of the lines after the number that it was asked for.
    pub has_gap: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct GetUsage {
    /// Without a team, the answer covers every team.
    pub team: Option<TeamName>,
}

/// Each team, with the time that it has reserved and the bytes that it has stored.
pub type UsageByTeam = Vec<(TeamName, ReservedTime, u64)>;
