//! This gateway's copy of the region's teams and keys.
//!
//! One task, [`Keyring::follow`], keeps the copy up to date. Admitting a request therefore asks no
//! other node, and goes on while control is away. An unknown key only makes that task refresh
//! sooner, so any number of bad keys costs control a few small calls a second. The copy is in
//! memory, and a gateway that restarts fetches it again.

mod token_owners;

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use forkyard_catalog::ApiKey;
use forkyard_model::{KeyId, KeyRef, TeamName, TokenDigest};
use forkyard_rpc::Leader;
use forkyard_rpc::control::{Access, Edition, GetAccess};
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};

use crate::tokens::{TokenKey, TokenOwner};
use token_owners::Writers;
pub use token_owners::{Revocation, TokenOwners, revoked};

const REFRESH_EVERY: Duration = Duration::from_millis(500);
/// The least time between two refreshes.
const MIN_REFRESH_GAP: Duration = Duration::from_millis(25);
/// How long a request waits for a newer copy.
const REFRESH_WITHIN: Duration = Duration::from_secs(2);
/// The copy is stale when no leader has confirmed it for this long, which outlasts an election.
const STALE_AFTER: Duration = Duration::from_secs(6);

pub struct Keyring {
    /// The keys from `api_keys`. They are kept as hashes, so that a comparison does not reveal a
    /// key's length either.
    configured: Vec<(TokenDigest, KeyId)>,
    table: watch::Sender<Table>,
    refresh_wanted: Notify,
}

#[derive(Default)]
struct Table {
    edition: Option<Edition>,
    /// When the last call that control answered began.
    asked: Option<Instant>,
    /// The region's format level.
    level: u32,
    keys: HashMap<TokenDigest, ApiKey>,
    writers: Writers,
    rates: HashMap<TeamName, (NonZeroU32, DefaultDirectRateLimiter)>,
}

/// A key that the gateway knows, whether or not it still works.
pub enum KnownKey {
    /// A key from `api_keys`, and the id that its tokens name it by.
    Configured(KeyRef, KeyId),
    Issued(ApiKey),
}

impl Keyring {
    /// Returns `None` if there is no key, or if one of them could not be sent in a header.
    pub fn new(configured: &[String], tokens: &TokenKey) -> Option<Self> {
        let hash = |key: &str| {
            let usable = !key.is_empty() && key.bytes().all(|byte| matches!(byte, b' '..=b'~'));
            usable.then(|| (TokenDigest::of(key.as_bytes()), tokens.id_of_configured(key)))
        };
        let configured: Vec<_> =
            configured.iter().map(|key| hash(key.trim())).collect::<Option<_>>()?;
        let table = watch::Sender::default();
        let refresh_wanted = Notify::new();
        (!configured.is_empty()).then_some(Self { configured, table, refresh_wanted })
    }

    pub fn find(&self, key: &[u8]) -> Option<KnownKey> {
        match self.configured.iter().position(|(known, _)| known.admits(key)) {
            Some(index) => {
                Some(KnownKey::Configured(KeyRef::Config(index + 1), self.configured[index].1))
            }
            None => {
                self.table.borrow().keys.get(&TokenDigest::of(key)).cloned().map(KnownKey::Issued)
            }
        }
    }

    /// Whether any control node has answered yet.
    pub fn is_filled(&self) -> bool {
        self.table.borrow().edition.is_some()
    }

    /// Whether gateways of the first release may still be serving. They give out other tokens, and
    /// accept none that names a key.
    pub fn is_at_first_level(&self) -> bool {
        let table = self.table.borrow();
        table.edition.is_some() && table.level < 2
    }

    /// The owner to name in the tokens that `key` fetches now.
    pub fn token_owner(&self, key: KeyId) -> TokenOwner {
        if self.is_at_first_level() { TokenOwner::Unnamed } else { TokenOwner::Key(key) }
    }

    /// A gateway is ready as long as a leader has recently confirmed its copy.
    pub fn readiness(&self) -> Result<(), String> {
        let table = self.table.borrow();
        match (table.edition, table.asked) {
            (None, _) => Err("it has no keys yet, since no control node has answered".into()),
            (_, Some(asked)) if asked.elapsed() < STALE_AFTER => Ok(()),
            _ => Err("it reaches no control node that leads a quorum".into()),
        }
    }

    /// Counts one request against a team's rate. The error is the rate, which the team has used up.
    pub fn count_request(&self, team: &TeamName) -> Result<(), NonZeroU32> {
        let table = self.table.borrow();
        table.rates.get(team).map_or(Ok(()), |(rate, left)| left.check().map_err(|_| *rate))
    }

    /// Waits, for at most [`REFRESH_WITHIN`], for a copy that has all that was committed before
    /// this call.
    pub async fn refresh(&self) {
        let wanted = Some(Instant::now());
        let mut table = self.table.subscribe();
        self.refresh_wanted.notify_one();
        _ = timeout(REFRESH_WITHIN, table.wait_for(|table| table.asked >= wanted)).await;
    }

    pub async fn follow(self: Arc<Self>, control: Leader) {
        loop {
            let asked = Instant::now();
            let known = self.table.borrow().edition;
            // A follower's copy is better than none, but must not take the place of a newer one.
            if let Ok(update) = control.access(GetAccess { known, may_lag: known.is_none() }).await
            {
                self.table.send_modify(|table| {
                    update.into_iter().for_each(|access| table.replace(access));
                    table.asked = known.map(|_| asked);
                });
            }
            sleep(MIN_REFRESH_GAP).await;
            if known.is_some() {
                _ = timeout(REFRESH_EVERY - MIN_REFRESH_GAP, self.refresh_wanted.notified()).await;
            }
        }
    }
}

impl Table {
    fn replace(&mut self, Access { edition, teams, keys, level }: Access) {
        self.edition = Some(edition);
        self.level = level;
        self.writers.replace(&keys);
        self.keys = keys.into_iter().map(|key| (key.digest, key)).collect();
        let mut old = std::mem::take(&mut self.rates);
        for team in teams {
            let Some(rate) = team.quotas.requests_per_second else { continue };
            let same = old.remove(&team.name).filter(|(before, _)| *before == rate);
            let fresh = || (rate, RateLimiter::direct(Quota::per_second(rate)));
            self.rates.insert(team.name, same.unwrap_or_else(fresh));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_key_is_known() {
        let tokens = TokenKey::new("a secret that is long enough").unwrap();
        let keys = Keyring::new(&["first".into(), "second\r\n".into()], &tokens).unwrap();
        assert!(matches!(keys.find(b"second"), Some(KnownKey::Configured(KeyRef::Config(2), _))));
        assert!(keys.find(b"firs").is_none() && keys.find(b"").is_none());
        assert!(
            Keyring::new(&[], &tokens).is_none() && Keyring::new(&[" ".into()], &tokens).is_none()
        );
    }
}
