use forkyard_model::{Incarnation, WorkerName};

use super::Entry;
use crate::{EndReason, Offer, Rejection, Row, Worker};

impl Entry<'_> {
    pub(super) fn register(&mut self, offer: Offer) {
        let name = offer.name.clone();
        if self.catalog.incarnate(&name, offer.incarnation).is_ok() {
            return;
        }
        // Starting these again from their snapshots would silently roll them back.
        let runs: Vec<_> = self.catalog.runs_on.get(&name).cloned().collect();
        for id in &runs {
            self.end(id, EndReason::WorkerRestarted(name.clone()));
        }
        self.abandon_all(&name, "was restarted");
        self.put(Row::Worker(Worker { offer, silent: false, revision: self.revision }));
    }

    pub(super) fn verdict(
        &mut self,
        name: &WorkerName,
        incarnation: Incarnation,
        silent: bool,
    ) -> Result<(), Rejection> {
        let worker = self.catalog.incarnate(name, incarnation)?.clone();
        if worker.silent != silent {
            self.put(Row::Worker(Worker { silent, ..worker }));
        }
        if silent {
            self.abandon_all(name, "stopped answering");
        }
        Ok(())
    }

    fn abandon_all(&mut self, worker: &WorkerName, what_happened: &str) {
        let reason = format!("worker {worker} {what_happened} before it uploaded the snapshot");
        let pending: Vec<_> = self.catalog.pending_on.get(worker).copied().collect();
        for snapshot in pending {
            self.abandon(snapshot, &reason);
        }
    }
}
