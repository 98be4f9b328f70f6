//! The keys that can fetch tokens, and whether a token's key still works.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::SystemTime;

use forkyard_catalog::ApiKey;
use forkyard_model::{KeyId, Scope, TeamName, UnixMillis};
use http::StatusCode;
use tokio_util::sync::CancellationToken;

use super::Keyring;
use crate::api_error::ApiError;
use crate::tokens::TokenOwner;

/// A signal that fires when an API key is revoked. It ends the requests that the key's tokens have
/// open.
pub type Revocation = CancellationToken;

/// The issued keys that have the scope `write` and have not been revoked.
#[derive(Default)]
pub(super) struct Writers {
    by_id: HashMap<KeyId, (UnixMillis, Revocation)>,
    /// Each team's keys, newest first, without those that had expired at the last update.
    by_team: Arc<HashMap<TeamName, Vec<KeyId>>>,
}

/// Everyone who may own a token. A signed URL does not say whose token signed it, so each owner
/// must be tried.
#[derive(Clone)]
pub struct TokenOwners {
    configured: Vec<KeyId>,
    issued: Arc<HashMap<TeamName, Vec<KeyId>>>,
}

impl Writers {
    pub fn replace(&mut self, keys: &[ApiKey]) {
        let writes = |key: &&ApiKey| key.revoked_at.is_none() && key.scopes.contains(&Scope::Write);
        let mut keys: Vec<_> = keys.iter().filter(writes).collect();
        keys.sort_by_key(|key| Reverse(key.created_at));
        let mut gone = std::mem::take(&mut self.by_id);
        let now = SystemTime::now().into();
        let mut by_team = HashMap::<_, Vec<_>>::new();
        for key in keys {
            let revocation = gone.remove(&key.id).map(|(_, it)| it).unwrap_or_default();
            self.by_id.insert(key.id, (key.expires_at, revocation));
            if key.expires_at > now {
                by_team.entry(key.team.clone()).or_default().push(key.id);
            }
        }
        self.by_team = by_team.into();
        gone.into_values().for_each(|(_, revocation)| revocation.cancel());
    }
}

impl TokenOwners {
    pub fn of(&self, team: &TeamName) -> impl Iterator<Item = TokenOwner> {
        let configured = (*team == TeamName::default()).then_some(&self.configured);
        unnamed_and(configured.into_iter().chain(self.issued.get(team)))
    }

    pub fn all(&self) -> impl Iterator<Item = TokenOwner> {
        unnamed_and([&self.configured].into_iter().chain(self.issued.values()))
    }
}

fn unnamed_and<'a>(keys: impl Iterator<Item = &'a Vec<KeyId>>) -> impl Iterator<Item = TokenOwner> {
    [TokenOwner::Unnamed].into_iter().chain(keys.flatten().copied().map(TokenOwner::Key))
}

impl Keyring {
    pub fn token_owners(&self) -> TokenOwners {
        let configured = self.configured.iter().map(|(_, id)| *id).collect();
        TokenOwners { configured, issued: self.table.borrow().writers.by_team.clone() }
    }

    /// Refuses a token whose key no longer works. Only an issued key can be revoked, so any other
    /// owner gives `None`.
    pub async fn check_token_owner(
        &self,
        token_owner: TokenOwner,
    ) -> Result<Option<Revocation>, ApiError> {
        let id = match token_owner {
            TokenOwner::Key(id) if self.configured.iter().all(|(_, known)| *known != id) => id,
            _ => return Ok(None),
        };
        let find = || self.table.borrow().writers.by_id.get(&id).cloned();
        if find().is_none() {
            // Another gateway may have issued the key a moment ago.
            self.refresh().await;
        }
        match find() {
            Some((end, revocation)) if end > SystemTime::now().into() => Ok(Some(revocation)),
            None if !self.is_filled() => Err(ApiError::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "this gateway has reached no control node yet, so it cannot check the token",
            )),
            _ => Err(revoked()),
        }
    }
}

pub fn revoked() -> ApiError {
    ApiError::new(
        StatusCode::UNAUTHORIZED,
        "the API key that fetched this token has been revoked or has expired; fetch another with a \
         key that works, as the SDKs' connect does",
    )
}
