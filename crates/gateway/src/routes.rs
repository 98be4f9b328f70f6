//! Where each sandbox's traffic goes.
//!
//! A bounded cache in the gateway's memory, shared by the operations and the proxy. A stale route is
//! safe, because the worker checks the id and the epoch. An entry never goes back: not to an older
//! epoch, and not from ended to running, whatever a lagging follower says. A crash loses only speed.

use std::num::NonZeroUsize;
use std::time::Duration;

use forkyard_catalog::{EndReason, Rejection};
use forkyard_model::{Epoch, SandboxId, WorkerName};
use forkyard_rpc::control::{Get, Located};
use forkyard_rpc::{ControlError, Leader};
use lru::LruCache;
use parking_lot::Mutex;

const CAPACITY: NonZeroUsize = NonZeroUsize::new(100_000).unwrap();

/// An explanation is not worth waiting out an election for.
const EXPLAIN_WITHIN: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Route {
    pub worker: WorkerName,
    /// The worker's proxy, as `host:port`.
    pub address: String,
    pub epoch: Epoch,
}

pub struct Routes {
    control: Leader,
    cache: Mutex<LruCache<SandboxId, Result<Route, EndReason>>>,
}

impl Routes {
    pub fn new(control: Leader) -> Self {
        Self { control, cache: Mutex::new(LruCache::new(CAPACITY)) }
    }

    pub fn learn(&self, Located { sandbox, addresses, .. }: &Located) -> Route {
        let route = Route {
            worker: sandbox.worker.clone(),
            address: addresses.proxy.clone(),
            epoch: sandbox.epoch,
        };
        let mut cache = self.cache.lock();
        let known = cache.peek(&sandbox.id);
        if known.is_none_or(|known| known.as_ref().is_ok_and(|known| known.epoch <= route.epoch)) {
            cache.put(sandbox.id.clone(), Ok(route.clone()));
        }
        route
    }

    pub fn ended(&self, id: &SandboxId, reason: EndReason) {
        self.cache.lock().put(id.clone(), Err(reason));
    }

    pub async fn find(&self, id: &SandboxId) -> Result<Route, ControlError> {
        let cached = self.cache.lock().get(id).cloned();
        if let Some(known) = cached {
            let ended = |reason| Rejection::Ended { id: id.clone(), reason };
            return known.map_err(ended).map_err(ControlError::Rejected);
        }
        let answer = match self.control.locate(Get { id: id.clone() }).await {
            // A follower may not have applied the sandbox's birth yet.
            Err(ControlError::Rejected(Rejection::UnknownSandbox(_))) => {
                self.control.get(Get { id: id.clone() }).await
            }
            answer => answer,
        };
        self.note(answer)
    }

    /// Drops a route that has failed, and asks the leader what became of the sandbox.
    pub async fn doubt(&self, id: &SandboxId, failed: &Route) -> Option<Result<Route, Rejection>> {
        {
            let mut cache = self.cache.lock();
            if cache.peek(id).is_some_and(|known| known.as_ref() == Ok(failed)) {
                cache.pop(id);
            }
        }
        let answer = self.control.get(Get { id: id.clone() });
        match self.note(tokio::time::timeout(EXPLAIN_WITHIN, answer).await.ok()?) {
            Ok(route) => Some(Ok(route)),
            Err(ControlError::Rejected(rejection)) => Some(Err(rejection)),
            Err(_) => None,
        }
    }

    fn note(&self, answer: Result<Located, ControlError>) -> Result<Route, ControlError> {
        if let Err(ControlError::Rejected(Rejection::Ended { id, reason })) = &answer {
            self.ended(id, reason.clone());
        }
        answer.map(|located| self.learn(&located))
    }
}
