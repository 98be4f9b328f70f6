//! Lets one of this gateway's requests at a time order a run of each sandbox.
//!
//! A sandbox's entry exists only while a request has its lock or waits for it. The locks are in
//! memory, and do not exclude the requests of other gateways.

use std::collections::HashMap;
use std::sync::Arc;

use forkyard_model::SandboxId;
use parking_lot::Mutex;
use tokio::sync::{self, OwnedMutexGuard};

#[derive(Default)]
pub struct SandboxLocks(Mutex<HashMap<SandboxId, Arc<sync::Mutex<()>>>>);

pub struct SandboxGuard<'a> {
    locks: &'a SandboxLocks,
    id: SandboxId,
    locked: Option<OwnedMutexGuard<()>>,
}

impl SandboxLocks {
    pub async fn lock(&self, id: &SandboxId) -> SandboxGuard<'_> {
        // The guard is made first, so that a request which stops waiting still removes the entry.
        let mut guard = SandboxGuard { locks: self, id: id.clone(), locked: None };
        let queue = self.0.lock().entry(id.clone()).or_default().clone();
        guard.locked = Some(queue.lock_owned().await);
        guard
    }
}

impl Drop for SandboxGuard<'_> {
    fn drop(&mut self) {
        let mut queues = self.locks.0.lock();
        self.locked = None;
        if queues.get(&self.id).is_some_and(|queue| Arc::strong_count(queue) == 1) {
            queues.remove(&self.id);
        }
    }
}
