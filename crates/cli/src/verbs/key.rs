//! `key`: API keys.

use std::time::SystemTime;

use anyhow::Result;
use forkyard_api_types::KeyRequest;
use forkyard_model::{KeyId, Scope, TeamName};
use serde_json::json;

use crate::client::signed_seconds;
use crate::options::{Shared, seconds};
use crate::terminal::table::{since, table, until};

#[derive(clap::Subcommand)]
pub enum Key {
    /// Make a key for a team, and print it. It cannot be shown again
    Issue {
        team: TeamName,
        /// What it may do: read, write, secrets, audit, operator or monitor [default: write,secrets]
        #[arg(long, value_name = "SCOPES", value_delimiter = ',')]
        scope: Option<Vec<Scope>>,
        /// How long it works: seconds, or a time such as 90d [default: until it is revoked]
        #[arg(long, value_name = "TIME", value_parser = seconds)]
        ttl: Option<u64>,
        /// What it is for
        #[arg(long)]
        label: Option<String>,
        #[command(flatten)]
        shared: Shared,
    },
    /// List the keys that have been issued
    Ls {
        /// Only this team's
        team: Option<TeamName>,
        #[command(flatten)]
        shared: Shared,
    },
    /// Stop a key from working
    Revoke {
        /// Its id, as `key ls` shows it
        #[arg(value_name = "ID")]
        id: String,
        #[command(flatten)]
        shared: Shared,
    },
}

impl Key {
    pub async fn run(self) -> Result<()> {
        match self {
            Self::Issue { team, scope, ttl, label, shared } => {
                let scopes = scope.map(|all| all.iter().map(|it| it.as_str().into()).collect());
                let new = KeyRequest { label, scopes, ttl_seconds: ttl.map(signed_seconds) };
                let key = shared.api()?.issue_key(&team, &new).await?;
                shared
                    .report(&key, || format!("{}\n", key.fields.key.as_deref().unwrap_or_default()))
            }
            Self::Ls { team, shared } => {
                let mut keys = shared.api()?.keys().await?;
                let now = SystemTime::now();
                keys.retain(|key| team.as_ref().is_none_or(|team| *team == key.fields.team));
                let rows = keys.iter().map(|key| &key.fields).map(|key| {
                    let left = match key.revoked_at {
                        Some(_) => "revoked".to_owned(),
                        None => until(key.expires_at, now),
                    };
                    let age = since(key.created_at, now);
                    let scopes = key.scopes.join(",");
                    [key.key_id.clone(), key.team.to_string(), scopes, age, left, key.label.clone()]
                });
                shared.report(&keys, || {
                    table(["ID", "TEAM", "SCOPES", "AGE", "EXPIRES IN", "LABEL"], rows)
                })
            }
            Self::Revoke { id, shared } => {
                // What was given is not quoted, since it may be the key itself.
                let wrong =
                    |_| anyhow::anyhow!("that is not a key's id; `forkyard key ls` shows them");
                let id: KeyId = id.trim().parse().map_err(wrong)?;
                shared.api()?.revoke_key(id).await?;
                shared.report(&json!({"keyID": id}), String::new)
            }
        }
    }
}
