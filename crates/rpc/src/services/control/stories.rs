//! What gateways ask of control about what has happened to sandboxes, and what they have used.

use forkyard_catalog::Addresses;
use forkyard_model::story::{Line, Owner, ReservedTime};
use forkyard_model::{SandboxId, TeamName, WorkerName};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct GetRecentStory {
    /// Without it, the sandbox may be any team's.
    pub team: Option<TeamName>,
    pub id: SandboxId,
}

/// What control knows of a sandbox. Of another team's, it is what it knows of one that never was.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct RecentStory {
    /// The team that asked, as its stored lines name it.
    pub asker: Option<Owner>,
    /// Whether the catalog has it, living or ended.
    pub is_known: bool,
    /// Those that may not be in the store yet.
    pub lines: Vec<Line>,
    /// Where it runs or has just run, which may have such lines too.
    pub workers: Vec<(WorkerName, Addresses)>,
    /// Unless it has ended.
    pub spent: Option<ReservedTime>,
    pub stored_bytes: u64,
}

/// Answered once there is a line after that number, or after `POLL_WAIT`. With no number, at once.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Follow {
    /// Without it, every team's.
    pub team: Option<TeamName>,
    pub after: Option<u64>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct StoryUpdate {
    pub lines: Vec<Line>,
    /// What to ask after next.
    pub reached: u64,
    /// Control no longer has all that came after the number that it was asked for.
    pub has_gap: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct GetUsage {
    /// Without it, every team's.
    pub team: Option<TeamName>,
}

/// Each team, with the bytes that it has stored.
pub type UsageByTeam = Vec<(TeamName, ReservedTime, u64)>;
