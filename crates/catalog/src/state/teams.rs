//! Teams, their keys and their secrets, and which team a sandbox belongs to. The rows are stored,
//! so a field keeps its name and meaning for good.

use std::collections::{BTreeMap, BTreeSet};

use forkyard_model::story::Owner;
use forkyard_model::{
    KeyId, Network, Quotas, Revision, SandboxId, Scope, Sealed, SecretId, SecretName, SecretRef,
    TeamName, TokenDigest, UnixMillis,
};
use serde::{Deserialize, Serialize};

use crate::{Catalog, Rejection};

/// The prefix that tells a secret's id from a name.
pub const SECRET_ID_PREFIX: &str = "sec_";

/// `Team::default()` is the team that every region has, as that team is until it is given quotas.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Team {
    pub name: TeamName,
    pub quotas: Quotas,
    /// Events before this one are of an earlier team of the same name.
    pub first_event: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ApiKey {
    pub id: KeyId,
    pub team: TeamName,
    /// A hash of the key. The key itself is stored nowhere.
    pub digest: TokenDigest,
    pub label: String,
    pub scopes: BTreeSet<Scope>,
    pub created_at: UnixMillis,
    /// When the key stops working, which may be `NEVER`.
    pub expires_at: UnixMillis,
    pub revoked_at: Option<UnixMillis>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Secret {
    pub team: TeamName,
    pub name: SecretName,
    pub id: SecretId,
    pub reference: SecretRef,
    /// The secret's placeholder, if that is randomized.
    pub placeholder: Option<Sealed>,
    pub value: Sealed,
    /// The version counts from 1. Only the newest version is kept.
    pub version: u32,
    pub metadata: BTreeMap<String, String>,
    pub created_at: UnixMillis,
    pub updated_at: UnixMillis,
}

impl Secret {
    pub fn is_called(&self, name_or_id: &SecretName) -> bool {
        match name_or_id.as_str().strip_prefix(SECRET_ID_PREFIX) {
            Some(id) => id.parse() == Ok(self.id),
            None => self.name == *name_or_id,
        }
    }
}

impl Catalog {
    pub fn team(&self, name: &TeamName) -> Result<Team, Rejection> {
        let builtin = || Some(Team::default()).filter(|team| team.name == *name);
        let team = self.teams.get(name).cloned().or_else(builtin);
        team.ok_or_else(|| Rejection::UnknownTeam(name.clone()))
    }

    pub fn owner(&self, name: &TeamName) -> Result<Owner, Rejection> {
        self.team(name).map(|team| Owner { team: team.name, first_event: team.first_event })
    }

    pub fn teams(&self) -> impl Iterator<Item = Team> {
        let builtin = Some(Team::default()).filter(|team| !self.teams.contains_key(&team.name));
        builtin.into_iter().chain(self.teams.values().cloned())
    }

    pub fn keys(&self) -> impl Iterator<Item = &ApiKey> {
        self.keys.values()
    }

    /// The last entry that changed a team or a key.
    pub fn access_revision(&self) -> Revision {
        self.access.unwrap_or_default()
    }

    /// Checks that a sandbox belongs to `team`. Any other team is told that the sandbox never
    /// existed. A sandbox's team never changes.
    pub fn check_owner(&self, team: &TeamName, id: &SandboxId) -> Result<(), Rejection> {
        let living = self.sandbox(id).ok().map(|sandbox| &sandbox.team);
        match living.or_else(|| self.ended.get(id).map(|ended| &ended.team)) {
            Some(owner) if owner == team => Ok(()),
            _ => Err(Rejection::UnknownSandbox(id.clone())),
        }
    }

    pub fn secrets(&self, team: &TeamName) -> impl Iterator<Item = &Secret> + use<'_> {
        let all = (team.clone(), SecretRef([0; 16]))..=(team.clone(), SecretRef([0xff; 16]));
        self.secrets.range(all).map(|(_, secret)| &**secret)
    }

    /// The values of a team's secrets that a network policy names.
    pub(crate) fn secrets_for(
        &self,
        team: &TeamName,
        network: &Network,
    ) -> BTreeMap<SecretRef, Sealed> {
        let value = |it| Some((it, self.secrets.get(&(team.clone(), it))?.value.clone()));
        network.secrets().into_iter().filter_map(value).collect()
    }
}
