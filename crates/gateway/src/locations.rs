//! Where each sandbox's traffic goes, and under what policy.
//!
//! A bounded cache in the gateway's memory, shared by the operations and the proxy. A stale address
//! is safe, because the worker checks the id and the epoch. Nothing checks a stale policy, so an
//! entry that is older than [`FRESH_FOR`] is read again before it is used. Whatever a lagging
//! follower says, an entry does not go back to an older epoch, nor for [`ENDED_FOR`] from ended to
//! running. A crash loses only speed.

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
/// Not for ever: once control has forgotten a sandbox, its idempotency key makes its id again.
const ENDED_FOR: Duration = Duration::from_secs(10);
/// Past this the old entry serves, so that traffic goes on while control is away.
const REFRESH_WITHIN: Duration = Duration::from_millis(250);

/// An explanation is not worth waiting out an election for.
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

    /// Whether this leads to the same run as `earlier`, at the same address, and it still runs.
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

    /// Asks the leader what became of a sandbox whose route has failed.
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

    /// Waits until the run is ready or never will be. `None` if its worker does not say.
    pub async fn await_run(&self, location: &SandboxLocation) -> Option<RunOutcome> {
        Workers(self.control.clone()).await_run(location.located()).await.ok()
    }

    async fn refresh(
        self: &Arc<Self>,
        old: SandboxLocation,
    ) -> Result<SandboxLocation, ControlError> {
        let (locations, id, asked) = (self.clone(), old.id.clone(), Instant::now());
        // It outlives the wait, or it would never get past a node that has stalled.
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
            // A follower may not have applied the sandbox's birth yet.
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

    /// Returns the later of `location` and what is cached.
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
