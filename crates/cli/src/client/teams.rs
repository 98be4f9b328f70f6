//! Teams, their keys and the audit log.

use anyhow::Result;
use forkyard_api_types::{AuditEvent, Key, KeyRequest, Quotas, SealingKey, Team};
use forkyard_model::{KeyId, TeamName};
use reqwest::Method;
use serde_json::{Map, Value, json};

use super::{Answer, Api};

/// Says whose audit events are wanted.
pub enum AuditScope {
    OwnTeam,
    Team(TeamName),
    Region,
}

impl Api {
    pub async fn own_team(&self) -> Result<Answer<Team>> {
        self.call(self.request(Method::GET, "/team")).await
    }

    pub async fn teams(&self) -> Result<Vec<Answer<Team>>> {
        self.call(self.request(Method::GET, "/region/teams")).await
    }

    /// Replaces a team's quotas. Those in `previous` that only a later gateway has stay as they are.
    pub async fn put_team(
        &self,
        name: &TeamName,
        quotas: Quotas,
        previous: Option<&Answer<Team>>,
    ) -> Result<Answer<Team>> {
        let body = quotas_body(quotas, previous);
        self.call(self.with_body(Method::PUT, &format!("/region/teams/{name}"), &body)).await
    }

    pub async fn delete_team(&self, name: &TeamName) -> Result<()> {
        self.send(self.request(Method::DELETE, &format!("/region/teams/{name}"))).await.map(drop)
    }

    pub async fn issue_key(&self, team: &TeamName, new: &KeyRequest) -> Result<Answer<Key>> {
        self.call(self.with_body(Method::POST, &format!("/region/teams/{team}/keys"), new)).await
    }

    pub async fn keys(&self) -> Result<Vec<Answer<Key>>> {
        self.call(self.request(Method::GET, "/region/keys")).await
    }

    pub async fn revoke_key(&self, id: KeyId) -> Result<()> {
        self.send(self.request(Method::DELETE, &format!("/region/keys/{id}"))).await.map(drop)
    }

    /// Returns the newest `count` audit events, newest first.
    pub async fn events(&self, log: AuditScope, count: usize) -> Result<Vec<Answer<AuditEvent>>> {
        let path = match log {
            AuditScope::OwnTeam => "/audit".to_owned(),
            AuditScope::Team(team) => format!("/region/teams/{team}/audit"),
            AuditScope::Region => "/region/audit".to_owned(),
        };
        let mut events = self.pages(|| self.request(Method::GET, &path), count).await?;
        events.truncate(count);
        Ok(events)
    }

    pub async fn sealing_keys(&self) -> Result<Vec<Answer<SealingKey>>> {
        self.call(self.request(Method::GET, "/region/sealing")).await
    }
}

fn quotas_body(quotas: Quotas, previous: Option<&Answer<Team>>) -> Map<String, Value> {
    let previous = previous.map(|team| team.json["quotas"].clone()).unwrap_or_default();
    [previous, json!(quotas)].iter().filter_map(Value::as_object).flat_map(Map::clone).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quota_that_only_a_later_gateway_has_is_not_lifted() {
        let team = json!({
            "name": "a", "quotas": {"sandboxes": 1, "vcpus": 2, "gpus": 3},
            "usage": {"sandboxes": 0, "vcpus": 0, "memoryMB": 0, "snapshots": 0, "storedBytes": 0},
        });
        let team: Answer<Team> = serde_json::from_value(team).unwrap();
        let body = quotas_body(Quotas { vcpus: None, ..team.fields.quotas }, Some(&team));
        assert_eq!(crate::client::without_nulls(&body), json!({"sandboxes": 1, "gpus": 3}));
    }
}
