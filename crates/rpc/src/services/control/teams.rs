//! What gateways ask of control about teams, keys, secrets and the audit log.

use std::collections::BTreeMap;

pub use forkyard_catalog::{ApiKey, Secret};
use forkyard_catalog::{Event, Team, Usage};
use forkyard_model::{ClusterId, Quotas, Revision, SealingKeyId, SecretId, SecretName, UnixMillis};
pub use forkyard_model::{KeyId, TeamName};
use serde::{Deserialize, Serialize};

/// All that a gateway needs in order to admit requests by itself.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Access {
    pub edition: Edition,
    pub teams: Vec<Team>,
    pub keys: Vec<ApiKey>,
    /// The region's format level. A node that knows only level 1 leaves it at zero.
    #[serde(default)]
    pub level: u32,
}

/// The version of an [`Access`]. It changes whenever a team, a key or the format level does.
pub type Edition = (Option<ClusterId>, Revision);

/// Asks for the [`Access`], and is answered with `None` if `known` is the edition that control has.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct GetAccess {
    pub known: Option<Edition>,
    /// If set, any node answers from its own catalog, with no quorum.
    pub may_lag: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TeamStatus {
    pub team: Team,
    pub usage: Usage,
}

pub type TeamStatuses = Vec<TeamStatus>;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PutTeam {
    pub name: TeamName,
    pub quotas: Quotas,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct DeleteTeam {
    pub name: TeamName,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ListEvents {
    /// Without a team, the list has the events of every team and of the operators.
    pub team: Option<TeamName>,
    /// The number of the last event of the page before.
    pub before: Option<u64>,
    pub limit: usize,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Events {
    /// Newest first.
    pub events: Vec<Event>,
    pub has_more: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ListSecrets {
    pub team: TeamName,
    /// Selects the secret with this name or id.
    pub called: Option<SecretName>,
    pub after: Option<(UnixMillis, SecretId)>,
    pub limit: usize,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SecretPage {
    /// Newest first.
    pub secrets: Vec<Secret>,
    pub next: Option<(UnixMillis, SecretId)>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct DeleteSecret {
    pub team: TeamName,
    pub id: SecretId,
}

/// How many values are sealed under each key.
pub type SealedCounts = BTreeMap<SealingKeyId, u64>;
