//! Finds the sandbox that signed a URL which does not name it, by trying each one's tokens.
//!
//! The gateway keeps the sandboxes' ids in memory, and lists them again only when none fits. Anyone
//! can send a bad signature, so the work is bounded: there is one search at a time, a short queue,
//! and a cooldown after each listing. A signature that has been found before skips all of that. A
//! crash loses only speed.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use forkyard_catalog::Filter;
use forkyard_model::limits::MAX_LIST_PAGE;
use forkyard_model::{SandboxId, TeamName, UnixMillis};
use http::StatusCode;
use lru::LruCache;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep_until};

use super::signature::Signature;
use crate::api_error::ApiError;
use crate::keyring::{Keyring, TokenOwners};
use crate::operations::{OperationError, Operations, Outcome};
use crate::tokens::{TokenKey, TokenOwner};

/// How many sandboxes are searched, newest first.
const MAX_SANDBOXES: usize = 100_000;
/// How many tokens one search tries. A sandbox has a token for each of its team's keys.
const MAX_TOKENS: usize = 1_000_000;
const MAX_WAITING: usize = 256;
const MAX_CACHED_SIGNERS: NonZeroUsize = NonZeroUsize::new(10_000).unwrap();

/// The shortest wait after a listing. After a slow listing, the wait is [`COOLDOWN_FACTOR`] times
/// what the listing took.
const MIN_COOLDOWN: Duration = Duration::from_millis(100);
const COOLDOWN_FACTOR: u32 = 4;
/// How often every sandbox is listed. In between, only new sandboxes are listed, and those that
/// have ended stay in the set.
const LIST_ALL_EVERY: Duration = Duration::from_secs(60);
/// How far back a listing of new sandboxes reaches, since a sandbox may commit after one whose
/// start time is later.
const OVERLAP_MILLIS: u64 = 10_000;

type Ids = BTreeMap<TeamName, BTreeSet<SandboxId>>;
type Signer = (SandboxId, TokenOwner);

pub struct SignerSearch {
    operations: Arc<Operations>,
    keys: Arc<Keyring>,
    found: Mutex<LruCache<[u8; 32], Signer>>,
    queue: Arc<Semaphore>,
    listing: Arc<tokio::sync::Mutex<Listing>>,
}

#[derive(Default)]
struct Listing {
    ids: Arc<Ids>,
    newest: UnixMillis,
    /// When the last successful listing began. `began_whole` counts only listings of every sandbox.
    began: Option<Instant>,
    began_whole: Option<Instant>,
    cooldown_until: Option<Instant>,
}

impl SignerSearch {
    pub fn new(operations: Arc<Operations>, keys: Arc<Keyring>) -> Self {
        let found = LruCache::new(MAX_CACHED_SIGNERS).into();
        let queue = Semaphore::new(MAX_WAITING).into();
        Self { operations, keys, found, queue, listing: Arc::default() }
    }

    pub async fn signer_of(&self, signature: Signature) -> Result<Option<Signer>, ApiError> {
        let Some(digest) = signature.digest else { return Ok(None) };
        let known = self.found.lock().get(&digest).cloned();
        if let Some((id, token_owner)) = known {
            let token = self.operations.tokens().access(&id).token(token_owner);
            return Ok(signature.was_made_with(&token).then_some((id, token_owner)));
        }
        let permit = self.queue.clone().try_acquire_owned().map_err(|_| {
            ApiError::new(
                StatusCode::TOO_MANY_REQUESTS,
                "too many signed URLs are waiting for their sandbox to be found; try again, or \
                 name it in the header E2b-Sandbox-Id",
            )
        })?;
        let listing = self.listing.clone();
        let operations = self.operations.clone();
        let keys = self.keys.clone();
        let arrived = Instant::now();
        // The search has a task of its own, so that a client cannot escape the bounds by hanging
        // up.
        let search = tokio::spawn(async move {
            let _permit = permit;
            listing.lock().await.search(&operations, &keys, &signature, arrived).await
        });
        let signer = search.await.map_err(OperationError::from)??;
        Ok(signer.inspect(|it| drop(self.found.lock().put(digest, it.clone()))))
    }
}

impl Listing {
    async fn search(
        &mut self,
        operations: &Operations,
        keys: &Keyring,
        signature: &Signature,
        arrived: Instant,
    ) -> Outcome<Option<Signer>> {
        loop {
            let ids = self.ids.clone();
            let token_owners = keys.token_owners();
            let tokens = operations.tokens().clone();
            let signature = signature.clone();
            let signer =
                tokio::task::spawn_blocking(move || find(&ids, &token_owners, &tokens, &signature));
            let signer = signer.await?;
            if signer.is_some() || self.began >= Some(arrived) {
                return Ok(signer);
            }
            sleep_until(self.cooldown_until.unwrap_or(arrived)).await;
            let began = Instant::now();
            let listed = self.list(operations, began).await;
            let cooldown =
                if listed.is_ok() { began.elapsed() * COOLDOWN_FACTOR } else { MIN_COOLDOWN };
            self.cooldown_until = Some(Instant::now() + cooldown.max(MIN_COOLDOWN));
            listed?;
            // The signer's key may be as new as its sandbox.
            keys.refresh().await;
        }
    }

    async fn list(&mut self, operations: &Operations, began: Instant) -> Outcome<()> {
        let whole = self.began_whole.is_none_or(|last| began - last > LIST_ALL_EVERY);
        let since = UnixMillis(self.newest.0.saturating_sub(OVERLAP_MILLIS));
        let mut filter = Filter { started_after: (!whole).then_some(since), ..Filter::default() };
        let mut ids = Ids::new();
        let mut count = 0;
        let mut newest = self.newest;
        loop {
            let page = operations.list_any(filter.clone(), MAX_LIST_PAGE).await?;
            for located in page.sandboxes {
                newest = newest.max(located.sandbox.started_at);
                ids.entry(located.sandbox.team).or_default().insert(located.sandbox.id);
                count += 1;
            }
            filter.after = page.next;
            if filter.after.is_none() || count >= MAX_SANDBOXES {
                break;
            }
        }
        if whole {
            self.ids = ids.into();
            self.began_whole = Some(began);
        } else {
            let known = Arc::make_mut(&mut self.ids);
            ids.into_iter().for_each(|(team, ids)| known.entry(team).or_default().extend(ids));
        }
        self.newest = newest;
        self.began = Some(began);
        Ok(())
    }
}

/// Tries every team's first key, then every team's second, and so on. So [`MAX_TOKENS`] leaves out
/// only the last keys of a team that has too many, and does not affect other teams.
fn find(
    ids: &Ids,
    token_owners: &TokenOwners,
    tokens: &TokenKey,
    signature: &Signature,
) -> Option<Signer> {
    let mut teams = VecDeque::from_iter(ids.iter().map(|(team, ids)| (ids, token_owners.of(team))));
    let mut tried = 0;
    while tried < MAX_TOKENS {
        let (ids, mut token_owners) = teams.pop_front()?;
        let Some(token_owner) = token_owners.next() else { continue };
        if let Some(id) =
            ids.iter().find(|id| signature.was_made_with(&tokens.access(id).token(token_owner)))
        {
            return Some((id.clone(), token_owner));
        }
        tried += ids.len();
        teams.push_back((ids, token_owners));
    }
    None
}
