//! Where each sandbox's traffic goes, and under what policy.
//!
//! This is a bounded cache in the gateway's memory, shared by the operations and the proxy. A stale
//! address is safe, because the worker checks the sandbox's id and epoch. Nothing checks a stale
//! policy, so an entry that is older than [`FRESH_FOR`] is read again before it is used. Whatever a
//! lagging follower says, an entry never goes back to an older epoch, and for [`ENDED_FOR`] it does
//! not go from ended to running. A crash loses only speed.

use std::num::NonZeroUsize;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use forkyard_catalog::{EndReason, Rejection, Sandbox, State};
use forkyard_model::{SandboxId, Spec};
use forkyard_rpc::control::{Get, Located};
use forkyard_rpc::worker::RunOutcome;
use forkyard_rpc::{ControlError, Leader};
use lru::LruCache;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use crate::workers::Workers;

const CAPACITY: NonZeroUsize = NonZeroUsize::new(100_000).unwrap();

const FRESH_FOR: Duration = Duration::from_secs(1);
/// How long an ended sandbox is remembered. There must be a limit: once control has forgotten a
/// sandbox, the same idempotency key makes the same id again.
const ENDED_FOR: Duration = Duration::from_secs(10);
/// When a refresh takes longer than this, the old entry is used, so that traffic goes on while
/// control is away.
const REFRESH_WITHIN: Duration = Duration::from_millis(250);

/// How long to wait for the leader to explain a failure. An explanation is not worth waiting out an
/// election for.
const EXPLAIN_WITHIN: Duration = Duration::from_secs(2);

/// A sandbox's record without its metadata, environment and checkpoints, which may be large.
#[derive(Debug, Clone)]
pub struct SandboxLocation(Arc<Located>);

impl SandboxLocation {
    fn to(located: &Located) -> Self {
        let mut located = located.clone();
        let sandbox = &mut located.sandbox;
        sandbox.spec = Arc::new(Spec { policy: sandbox.spec.policy, ..Spec::default() });
        sandbox.checkpoints = Vec::new();
        Self(Arc::new(located))
    }

    pub fn located(&self) -> &Located {
        &self.0
    }

    pub fn is_running(&self) -> bool {
        self.state == State::Running
    }

    /// Whether this is the same run as `earlier`, at the same address, and that run is still
    /// running.
    pub fn continues(&self, earlier: &Self) -> bool {
        self.is_running() && self.epoch == earlier.epoch && self.0.addresses == earlier.0.addresses
    }
}

impl Deref for SandboxLocation {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.0.sandbox
    }
}

#[derive(Clone)]
enum Entry {
    Live { location: SandboxLocation, read_at: Instant },
    Ended { reason: EndReason, read_at: Instant },
}

pub struct LocationCache {
    control: Leader,
    cache: Mutex<LruCache<SandboxId, Entry>>,
}

impl LocationCache {
    pub fn new(control: Leader) -> Self {
        Self { control, cache: Mutex::new(LruCache::new(CAPACITY)) }
    }

    pub fn learn(&self, located: &Located) -> SandboxLocation {
        self.insert_unless_older(SandboxLocation::to(located), Instant::now())
    }

    pub fn ended(&self, id: &SandboxId, reason: EndReason) {
        self.cache.lock().put(id.clone(), Entry::Ended { reason, read_at: Instant::now() });
    }

    pub async fn find(self: &Arc<Self>, id: &SandboxId) -> Result<SandboxLocation, ControlError> {
        let cached = self.cache.lock().get(id).cloned();
        match cached {
            Some(Entry::Ended { reason, read_at }) if read_at.elapsed() < ENDED_FOR => {
                Err(ControlError::Rejected(Rejection::Ended { id: id.clone(), reason }))
            }
            None | Some(Entry::Ended { .. }) => self.locate(id).await,
            Some(Entry::Live { location, read_at }) if read_at.elapsed() < FRESH_FOR => {
                Ok(location)
            }
            Some(Entry::Live { location, .. }) => self.refresh(location).await,
        }
    }

    /// Asks the leader what became of a sandbox that did not answer at its cached location. Returns
    /// `None` if no leader says in time.
    pub async fn recheck(&self, id: &SandboxId) -> Option<Result<SandboxLocation, Rejection>> {
        let asked = Instant::now();
        let answer = timeout(EXPLAIN_WITHIN, self.control.get(Get { id: id.clone() })).await;
        let answer = match answer {
            Ok(Err(ControlError::Unavailable { .. })) | Err(_) => return None,
            Ok(answer) => answer,
        };
        match self.record(answer, asked) {
            Ok(location) => Some(Ok(location)),
            Err(ControlError::Rejected(rejection)) => Some(Err(rejection)),
            Err(_) => None,
        }
    }

    /// Finds out what has become of a run that did not answer. If control still has it running, its
    /// worker may know better: the run may be starting, or have failed a moment ago. The worker
    /// has `patience` to say.
    pub async fn recheck_run(
        &self,
        location: &SandboxLocation,
        patience: Duration,
    ) -> Option<Result<SandboxLocation, Rejection>> {
        match self.recheck(&location.id).await? {
            Ok(now) if now.continues(location) => {
                let workers = Workers(self.control.clone());
                let outcome = timeout(patience, workers.await_run(now.located())).await;
                match outcome {
                    Ok(Ok(RunOutcome::Ready(_))) | Err(_) => Some(Ok(now)),
                    Ok(_) => self.recheck(&location.id).await,
                }
            }
            changed => Some(changed),
        }
    }

    async fn refresh(
        self: &Arc<Self>,
        old: SandboxLocation,
    ) -> Result<SandboxLocation, ControlError> {
        let locations = self.clone();
        let id = old.id.clone();
        let asked = Instant::now();
        // The lookup outlives this wait, or it would never get past a control node that has
        // stalled.
        let lookup = tokio::spawn(async move { locations.locate(&id).await });
        match timeout(REFRESH_WITHIN, lookup).await {
            Ok(Ok(answer @ (Ok(_) | Err(ControlError::Rejected(_))))) => answer,
            _ => {
                if let Some(Entry::Live { read_at, .. }) = self.cache.lock().peek_mut(&old.id) {
                    *read_at = asked.max(*read_at);
                }
                Ok(old)
            }
        }
    }

    async fn locate(&self, id: &SandboxId) -> Result<SandboxLocation, ControlError> {
        let asked = Instant::now();
        let answer = match self.control.locate(Get { id: id.clone() }).await {
            // A follower may not have applied the sandbox's creation yet.
            Err(ControlError::Rejected(Rejection::UnknownSandbox(_))) => {
                self.control.get(Get { id: id.clone() }).await
            }
            answer => answer,
        };
        self.record(answer, asked)
    }

    fn record(
        &self,
        answer: Result<Located, ControlError>,
        asked: Instant,
    ) -> Result<SandboxLocation, ControlError> {
        if let Err(ControlError::Rejected(Rejection::Ended { id, reason })) = &answer {
            self.ended(id, reason.clone());
        }
        answer.map(|located| self.insert_unless_older(SandboxLocation::to(&located), asked))
    }

    /// Caches `location` unless the cache has a newer one, and returns the newer of the two.
    fn insert_unless_older(&self, location: SandboxLocation, read_at: Instant) -> SandboxLocation {
        let mut cache = self.cache.lock();
        match cache.peek(&location.id) {
            Some(Entry::Ended { read_at, .. }) if read_at.elapsed() < ENDED_FOR => {}
            Some(Entry::Live { location: known, read_at: known_at })
                if (known.started_at, known.epoch, *known_at)
                    > (location.started_at, location.epoch, read_at) =>
            {
                return known.clone();
            }
            _ => drop(
                cache.put(location.id.clone(), Entry::Live { location: location.clone(), read_at }),
            ),
        }
        location
    }
}
