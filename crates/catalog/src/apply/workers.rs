use forkyard_model::{Incarnation, Revision, UnixMillis, WorkerName};

use super::Entry;
use crate::{EndReason, Offer, Rejection, Row, Worker};

impl Entry<'_> {
    pub(super) fn register(&mut self, offer: Offer, sent: Revision) {
        let name = offer.name.clone();
        if self.catalog.incarnate(&name, offer.incarnation).is_ok() {
            return;
        }
        let runs = self.catalog.index.runs_on.get(&name);
        let runs: Vec<_> = runs.filter_map(|id| self.catalog.sandbox(id).ok()).cloned().collect();
        let reason = EndReason::WorkerRestarted(name.clone());
        for sandbox in runs {
            match sandbox.revival.filter(|revival| revival.ordered > sent) {
                Some(unseen) => self.fall_back(sandbox, unseen, reason.to_string()),
                // Starting it again from its snapshot could silently roll it back.
                None => self.end(&sandbox.id, reason.clone()),
            }
        }
        self.abandon_uploads(&name, "was restarted", None);
        let worker = Worker { offer: offer.into(), silent: false, revision: self.revision };
        self.put(Row::Worker(worker));
    }

    pub(super) fn verdict(
        &mut self,
        name: &WorkerName,
        incarnation: Incarnation,
        silent: bool,
        now: UnixMillis,
    ) -> Result<(), Rejection> {
        let worker = self.catalog.incarnate(name, incarnation)?.clone();
        if worker.silent != silent {
            self.put(Row::Worker(Worker { silent, ..worker }));
        }
        if silent {
            self.abandon_uploads(name, "stopped answering", Some(now));
        }
        Ok(())
    }

    /// All but those that it lends. Children may be running from one, and it may be in the store
    /// already, so the workers judge whether it is lost.
    fn abandon_uploads(
        &mut self,
        worker: &WorkerName,
        what_happened: &str,
        now: Option<UnixMillis>,
    ) {
        let reason = format!("worker {worker} {what_happened} before it uploaded the snapshot");
        let pending = self.catalog.index.pending_on.get(worker).copied();
        let uploads = pending.filter(|id| {
            let order = self.catalog.snapshot(*id).and_then(|snapshot| snapshot.pending.as_ref());
            order.is_some_and(|order| order.publish) && !self.catalog.is_lent(*id)
        });
        for snapshot in uploads.collect::<Vec<_>>() {
            self.give_up(snapshot, &reason, now);
        }
    }
}
