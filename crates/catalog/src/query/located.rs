//! Finds a sandbox together with its worker.

use forkyard_model::{Revision, SandboxId, WorkerName};
use serde::{Deserialize, Serialize};

use crate::{Addresses, Catalog, Rejection, Sandbox};

/// A sandbox and where its run is, or was if it is paused.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Located {
    pub sandbox: Sandbox,
    pub addresses: Addresses,
    /// The worker's lease has lapsed, so the state of the run is unknown.
    pub worker_silent: bool,
    /// A revision of the worker's assignment that includes this run.
    pub revision: Revision,
    /// The worker that made the sandbox's snapshot: for a fork, its parent's.
    pub origin: WorkerName,
    /// Whether that snapshot is in the store.
    pub durable: bool,
}

impl Catalog {
    pub fn located(&self, id: &SandboxId) -> Result<Located, Rejection> {
        let sandbox = self.sandbox(id)?;
        // The worker that a paused sandbox last ran on may have been removed.
        let worker = self.worker(&sandbox.worker);
        let snapshot = self.snapshot(sandbox.snapshot);
        let snapshot = snapshot.ok_or(Rejection::OrderClosed(sandbox.snapshot))?;
        Ok(Located {
            sandbox: sandbox.clone(),
            addresses: worker.map(|worker| worker.offer.addresses.clone()).unwrap_or_default(),
            worker_silent: worker.is_some_and(|worker| worker.silent) && !sandbox.is_paused(),
            revision: worker.map(|worker| worker.revision).unwrap_or_default(),
            origin: snapshot.origin.clone(),
            durable: snapshot.pending.is_none(),
        })
    }
}
