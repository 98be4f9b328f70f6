//! Registers, drains and removes workers, and records the leader's verdicts on their leases.

use forkyard_model::story::Kind;
use forkyard_model::{Contents, Incarnation, Revision, UnixMillis, WorkerName};

use super::Entry;
use crate::{EndReason, Key, Offer, Rejection, Row, Sandbox, Snapshot, Worker};

impl Entry<'_> {
    pub(super) fn register(
        &mut self,
        offer: Offer,
        replaces: Option<Incarnation>,
        sent: Revision,
        now: UnixMillis,
    ) -> Result<(), Rejection> {
        let name = offer.name.clone();
        let level = self.catalog.level();
        if offer.level < level {
            return Err(Rejection::Invalid(format!(
                "the region is at format level {level}, and worker {name} knows only {}; upgrade it",
                offer.level
            )));
        }
        let known = self.catalog.worker(&name).cloned();
        let is_adopting =
            known.as_ref().is_some_and(|it| it.offer.incarnation == offer.incarnation);
        // Without this check, a delayed registration could take the place of the one after it.
        if !is_adopting && known.as_ref().map(|worker| worker.offer.incarnation) != replaces {
            return Err(Rejection::Overtaken(name));
        }
        // The worker's previous offer may describe snapshots that a restored backup has brought
        // since.
        known.iter().map(|it| &*it.offer).chain([&offer]).for_each(|it| self.record_hardware(it));
        if let Some(known) = known.clone().filter(|_| is_adopting) {
            self.adopt(known, offer);
            return Ok(());
        }
        let reason = EndReason::WorkerRestarted(name.clone());
        for sandbox in self.runs_on(&name) {
            match sandbox.run_origin.filter(|run_origin| run_origin.ordered > sent) {
                Some(unseen) => self.fall_back(sandbox, unseen, reason.to_string()),
                None => self.handle_lost_run(sandbox, reason.clone(), now),
            }
        }
        self.abandon_uploads(&name, "was restarted", now);
        self.reassign_borrowers(&name);
        self.put(Row::Worker(Worker {
            offer: offer.into(),
            silent: false,
            revision: self.revision,
            registered: self.revision,
            judged: self.revision,
            draining: known.and_then(|worker| worker.draining),
        }));
        Ok(())
    }

    /// Gives snapshots that record only a worker's kind the hardware which that kind stands for, so
    /// that they are not stranded when the last host of the kind is updated.
    pub(super) fn record_hardware(&mut self, offer: &Offer) {
        let with_memory = self.catalog.snapshots().filter(|it| it.contents == Contents::Everything);
        let described = with_memory.filter_map(|snapshot| {
            Some(Snapshot { compat: offer.describe(&snapshot.compat)?, ..snapshot.clone() })
        });
        for snapshot in described.collect::<Vec<_>>() {
            if self.catalog.index.builds.contains(&snapshot.id) {
                self.reassign_suited(&snapshot);
            }
            self.put_snapshot(snapshot);
        }
    }

    /// Registers a worker that has kept its runs. An upgrade or a new config may have changed its
    /// offer.
    fn adopt(&mut self, known: Worker, offer: Offer) {
        if known.offer.compat != offer.compat || known.offer.capabilities != offer.capabilities {
            for sandbox in self.runs_on(&offer.name) {
                let earlier = sandbox.started_under.as_deref().filter(|it| it.0 == sandbox.epoch);
                let compat = match self.catalog.snapshot(sandbox.snapshot) {
                    Some(ancestor) if offer.capabilities.is_some() => {
                        let compat = known.offer.running(&sandbox, ancestor);
                        offer.describe(&compat).unwrap_or(compat)
                    }
                    _ => earlier.map_or(&known.offer.compat, |(_, compat)| compat).clone(),
                };
                let started_under = Some((sandbox.epoch, compat).into());
                self.store(Sandbox { started_under, ..sandbox });
            }
        }
        if *known.offer != offer {
            self.reassign(&offer.name);
            self.reassign_borrowers(&offer.name);
            self.put(Row::Worker(Worker { offer: offer.into(), ..known }));
        }
    }

    /// Tells the workers that borrow from `lender`, because their orders have the lender's address.
    fn reassign_borrowers(&mut self, lender: &WorkerName) {
        let lent = self.catalog.index.pending_on.get(lender);
        let users_of = lent.flat_map(|snapshot| self.catalog.users_of(*snapshot));
        self.reassigned.extend(users_of.map(|user| user.worker.clone()));
    }

    pub(super) fn verdict(
        &mut self,
        name: &WorkerName,
        incarnation: Incarnation,
        silent: bool,
        now: UnixMillis,
    ) -> Result<(), Rejection> {
        let worker = self.catalog.current_worker(name, incarnation)?.clone();
        if worker.silent != silent {
            self.put(Row::Worker(Worker { silent, judged: self.revision, ..worker }));
            for mut sandbox in self.runs_on(name) {
                let (kind, text) = match silent {
                    true => (Kind::WorkerSilent, "its worker's lease has lapsed"),
                    false => (Kind::WorkerBack, "its worker has a lease again"),
                };
                self.add_story_line(&sandbox, kind, text.to_owned());
                let doubted = silent && sandbox.was_recently_moved(now);
                if let Some(run_origin) =
                    sandbox.run_origin.as_mut().filter(|it| it.doubted != doubted)
                {
                    run_origin.doubted = doubted;
                    self.store(sandbox);
                }
            }
        }
        if silent {
            self.abandon_uploads(name, "stopped answering", now);
        }
        Ok(())
    }

    pub(super) fn write_off(
        &mut self,
        name: &WorkerName,
        judged: Revision,
        now: UnixMillis,
    ) -> Result<(), Rejection> {
        if !self.catalog.worker(name).is_some_and(|it| it.silent && it.judged == judged) {
            return Err(Rejection::Overtaken(name.clone()));
        }
        for sandbox in self.runs_on(name) {
            if let Some(save) = sandbox.fails_over_to() {
                self.return_to_save(
                    sandbox,
                    save,
                    true,
                    format!("its worker, {name}, was lost"),
                    now,
                );
            }
        }
        Ok(())
    }

    pub(super) fn remove_worker(
        &mut self,
        name: &WorkerName,
        judged: Revision,
        now: UnixMillis,
    ) -> Result<(), Rejection> {
        let Some(worker) = self.catalog.worker(name) else { return Ok(()) };
        if worker.judged != judged {
            return Err(Rejection::Overtaken(name.clone()));
        }
        self.catalog.check_removable(worker, worker.silent)?;
        for sandbox in self.runs_on(name) {
            self.handle_lost_run(sandbox, EndReason::WorkerRemoved(name.clone()), now);
        }
        self.abandon_uploads(name, "was removed", now);
        let holds: Vec<_> = self.catalog.index.holds_of.get(name).copied().collect();
        self.drop_holds(name, holds, &[]);
        self.delete(Key::Worker(name.clone()));
        Ok(())
    }

    pub(super) fn drain(
        &mut self,
        name: &WorkerName,
        draining: bool,
        now: UnixMillis,
    ) -> Result<(), Rejection> {
        let worker = self.catalog.known_worker(name)?.clone();
        if worker.draining.is_some() != draining {
            self.put(Row::Worker(Worker { draining: draining.then_some(now), ..worker }));
        }
        Ok(())
    }

    fn runs_on(&self, worker: &WorkerName) -> Vec<Sandbox> {
        let runs = self.catalog.index.runs_on.get(worker);
        runs.filter_map(|id| self.catalog.sandbox(id).ok()).cloned().collect()
    }

    /// Closes a worker's upload orders, except for the snapshots that it lends. Children may be
    /// running from a lent snapshot, and it may be in the store already, so the workers judge
    /// whether it is lost.
    fn abandon_uploads(&mut self, worker: &WorkerName, what_happened: &str, now: UnixMillis) {
        let reason = format!("worker {worker} {what_happened} before it uploaded the snapshot");
        let uploads = self.catalog.uploads_of(worker).filter(|id| !self.catalog.is_lent(*id));
        for snapshot in uploads.collect::<Vec<_>>() {
            self.close_order(snapshot, &reason, now);
        }
    }
}
