//! Applies one command. Each handler checks everything before it writes anything.

mod ancestors;
mod audit;
mod backups;
mod blob_claims;
mod build_cache;
mod builds;
mod captures;
mod checkpoints;
mod create_and_fork;
mod deadlines;
mod encryption;
mod end;
mod holds;
mod kept_snapshots;
mod moves;
mod network;
mod next_run;
mod region_templates;
mod restore;
mod secrets;
mod snapshot_uploads;
mod stories;
mod teams;
mod variants;
mod volumes;
mod workers;

use std::collections::{BTreeMap, BTreeSet};

use forkyard_model::story::Line;
use forkyard_model::{Revision, SnapshotId, WorkerName};

use crate::{Catalog, Change, Command, Key, Proposal, Rejection, Row, Sandbox, Snapshot, Worker};
pub use builds::BUILD_LEASE;
use create_and_fork::StartOptions;
pub use deadlines::TRANSIT_LIMIT;
use next_run::NextRun;
use stories::EntryContext;
pub use stories::first_line_of;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Applied {
    pub result: Result<(), Rejection>,
    /// The rows that the command put or deleted, in order. A rejected command changes none.
    pub changes: Vec<Change>,
    /// The lines that the command adds to the stories of sandboxes.
    pub story: Vec<Line>,
}

impl Catalog {
    /// Applies the proposal that the log has at `revision`. A bare command has no actor or trace.
    pub fn apply(&mut self, revision: Revision, proposal: impl Into<Proposal>) -> Applied {
        let proposal = proposal.into();
        let mut entry = Entry {
            catalog: self,
            revision,
            context: EntryContext::of(&proposal),
            changes: Vec::new(),
            story: Vec::new(),
            reassigned: BTreeSet::new(),
        };
        let result = match proposal.audit {
            Some(attribution) => entry.run_audited(attribution, proposal.command),
            None => entry.run(proposal.command),
        };
        if !entry.changes.is_empty() {
            entry.forget_oldest();
        }
        for name in std::mem::take(&mut entry.reassigned) {
            if let Some(worker) = entry.catalog.worker(&name).cloned() {
                entry.put(Row::Worker(Worker { revision, ..worker }));
            }
        }
        Applied { result, changes: entry.changes, story: entry.story }
    }
}

/// The catalog while one log entry is being applied.
struct Entry<'a> {
    catalog: &'a mut Catalog,
    revision: Revision,
    context: EntryContext,
    changes: Vec<Change>,
    story: Vec<Line>,
    /// The workers whose assignments this entry changes.
    reassigned: BTreeSet<WorkerName>,
}

impl Entry<'_> {
    fn run(&mut self, command: Command) -> Result<(), Rejection> {
        match command {
            Command::Found { cluster } => {
                if self.catalog.cluster().is_none() {
                    self.put(Row::Cluster(cluster));
                }
                Ok(())
            }
            Command::Register { offer, replaces, sent, now } => {
                self.register(offer, replaces, sent, now)
            }
            Command::WriteOff { worker, judged, now } => self.write_off(&worker, judged, now),
            Command::RemoveWorker { worker, judged, now } => {
                self.remove_worker(&worker, judged, now)
            }
            Command::Drain { worker, draining, now } => self.drain(&worker, draining, now),
            Command::Save { id, snapshot, now } => self.save(&id, snapshot, now),
            Command::Evacuate { id, epoch, snapshot, now } => {
                self.evacuate(&id, epoch, snapshot, now)
            }
            Command::Land { id, epoch, worker, now } => self.land(&id, epoch, worker, now),
            Command::HoldSnapshot { worker, incarnation, snapshot } => {
                self.hold_snapshot(&worker, incarnation, snapshot)
            }
            Command::Release { worker, incarnation, snapshots, except } => {
                self.catalog.current_worker(&worker, incarnation)?;
                self.drop_holds(&worker, snapshots, &except);
                Ok(())
            }
            Command::Verdict { worker, incarnation, silent, now } => {
                self.verdict(&worker, incarnation, silent, now)
            }
            Command::AddTemplate {
                name,
                worker,
                incarnation,
                snapshot,
                shape,
                layers,
                edition,
            } => self.add_template(name, (&worker, incarnation), snapshot, shape, layers, edition),
            Command::Create { child, template, spec, size, made_by, now, deadline } => {
                self.create(child, &template, &spec, size, StartOptions { made_by, now, deadline })
            }
            Command::Fork { source, snapshot, children, now, deadline } => self.fork(
                &source,
                snapshot,
                &children,
                StartOptions { made_by: None, now, deadline },
            ),
            Command::Replace { id, epoch, worker, now } => self.replace(&id, epoch, worker, now),
            Command::MarkUnconfirmed { id, epoch } => self.set_unconfirmed(&id, epoch, true),
            Command::ConfirmRun { id, epoch } => self.set_unconfirmed(&id, epoch, false),
            Command::Pause { id, snapshot, contents, now } => {
                self.pause(&id, snapshot, contents, now)
            }
            Command::Resume { id, epoch, request, worker, contents, shape, now, deadline } => {
                self.resume(NextRun { id, epoch, request, worker, now, deadline }, contents, shape)
            }
            Command::Keep { id, snapshot, contents, name, now, expires_at } => {
                self.keep(&id, snapshot, contents, name, now, expires_at)
            }
            Command::DeleteSnapshot { team, name } => self.delete_snapshot(&team, &name),
            Command::TakeCheckpoint { id, checkpoint } => self.take_checkpoint(&id, checkpoint, 0),
            Command::Checkpoint { id, change } => self.change_checkpoints(&id, change),
            Command::Rollback { id, epoch, request, to, worker, now, deadline } => {
                self.rollback(NextRun { id, epoch, request, worker, now, deadline }, to)
            }
            Command::Publish { snapshot, incarnation, layers, now } => {
                self.publish(snapshot, incarnation, layers, now)
            }
            Command::Abandon { snapshot, incarnation, reason, now } => {
                self.abandon(snapshot, incarnation, &reason, now)
            }
            Command::SetDeadline { id, deadline, only_later } => {
                self.set_deadline(&id, deadline, only_later)
            }
            Command::SetPolicy { id, settings } => self.set_policy(&id, &settings),
            Command::SetNetwork { id, request, network } => self.set_network(&id, request, network),
            Command::SetToken { id, token } => self.set_token(&id, token),
            Command::End { id, epoch, reason, now } => self.end_on_request(&id, epoch, reason, now),
            Command::EndFamily { root, request } => self.end_family(&root, request),
            Command::Expire { now, seed } => {
                self.expire(now, seed);
                Ok(())
            }
            Command::Backup { id, now } => self.backup(id, now),
            Command::DeleteBackup { id } => {
                self.delete_backup(id);
                Ok(())
            }
            Command::Restore { backup, rows, now } => self.restore(backup, rows, now),
            Command::Recovery { step, now } => self.recover(step, now),
            Command::Retire { region } => self.retire(region),
            Command::RaiseLevel { level } => self.raise_level(level),
            Command::ChooseKey { key, replaces } => self.choose_key(key, replaces),
            Command::PutTeam { name, quotas } => self.put_team(name, quotas),
            Command::DeleteTeam { name } => self.delete_team(&name),
            Command::IssueKey { key } => self.issue_key(key),
            Command::RevokeKey { id, now } => self.revoke_key(id, now),
            Command::PutSecret { secret } => self.put_secret(secret),
            Command::DeleteSecret { team, id } => {
                self.delete_secret(&team, id);
                Ok(())
            }
            Command::Template { team, change, now } => self.change_template(&team, change, now),
            Command::Volume { requester, volume, change, now } => {
                self.change_volume(&requester, volume, change, now)
            }
            Command::ClaimBlob { requester, id, now } => {
                self.claim_blob(self.catalog.team_of(&requester)?, id, now)
            }
            Command::DropBlob { requester, id } => {
                self.drop_claim(&self.catalog.team_of(&requester)?, id);
                Ok(())
            }
            Command::SetControl { id, address } => {
                if self.catalog.controls().get(&id) != Some(&address) {
                    self.put(Row::Control(id, address));
                }
                Ok(())
            }
        }
    }

    fn raise_level(&mut self, level: u32) -> Result<(), Rejection> {
        if let Some(Worker { offer, .. }) = self.catalog.workers().find(|w| w.offer.level < level) {
            return Err(Rejection::Invalid(format!(
                "worker {} knows only format level {}; upgrade or remove it first",
                offer.name, offer.level
            )));
        }
        if level > self.catalog.level() {
            self.put(Row::Level(level));
            self.reassigned.extend(self.catalog.workers().map(|it| it.offer.name.clone()));
            self.bump_access_revision();
            self.apply_default_policies();
        }
        Ok(())
    }

    fn put(&mut self, row: Row) {
        self.catalog.put(row.clone());
        self.changes.push(Change::Put(row));
    }

    fn put_snapshot(&mut self, snapshot: Snapshot) {
        self.put(Row::Snapshot(snapshot.into()));
    }

    fn delete(&mut self, key: Key) {
        self.catalog.delete(&key);
        self.changes.push(Change::Delete(key));
    }

    fn reassign(&mut self, worker: &WorkerName) {
        self.reassigned.insert(worker.clone());
    }

    /// Writes a sandbox's row, tells the workers whose runs that changes, and releases the
    /// snapshots that the old row used.
    fn store(&mut self, mut new: Sandbox) {
        // A run at a new size may be reverted or lost before it has a snapshot of that size.
        if new.is_paused() {
            new.shape = self.catalog.snapshot(new.snapshot).map_or(new.shape, |it| it.shape);
        }
        let old = self.catalog.sandbox(&new.id).ok().cloned();
        let order =
            |it: &Sandbox| (it.epoch, it.state, it.spec.policy.failover, it.egress_revision);
        if old.as_ref().is_none_or(|old| order(old) != order(&new)) {
            let runs = old.iter().chain([&new]).filter(|sandbox| !sandbox.is_paused());
            self.reassigned.extend(runs.map(|sandbox| sandbox.worker.clone()));
        } else if old.as_ref() == Some(&new) {
            return;
        }
        self.record_change(old.as_ref(), &mut new);
        self.put(Row::Sandbox(new.into()));
        old.iter().flat_map(Sandbox::used_snapshots).for_each(|snapshot| self.release(snapshot));
    }

    /// Forgets a snapshot, unless a sandbox, a template, a user or another snapshot has a use for
    /// it.
    fn release(&mut self, id: SnapshotId) {
        let mut next = Some(id);
        while let Some(snapshot) = next.and_then(|id| self.catalog.snapshot(id)) {
            let index = &self.catalog.index;
            let id = snapshot.id;
            let is_used = index.used_by.has(&id) || index.borrowed_by.has(&id);
            if snapshot.kept.is_some()
                || is_used
                || index.builds.contains(&id)
                || index.pins.contains_key(&id)
            {
                return;
            }
            next = snapshot.pending.as_ref().and_then(|order| order.borrows);
            if snapshot.pending.is_some() {
                self.reassigned.insert(snapshot.origin.clone());
            }
            self.delete(Key::Snapshot(id));
        }
    }

    /// For each of `workers`, finds the build that the worker can start beside its present runs and
    /// the earlier ones in the list. The leader planned on an older catalog, so the room that it
    /// relied on is checked again.
    fn find_room<'s, 'w>(
        &self,
        builds: &'s [Snapshot],
        workers: impl IntoIterator<Item = &'w WorkerName>,
        replacing: Option<&Sandbox>,
    ) -> Result<Vec<&'s Snapshot>, Rejection> {
        let mut reserved = BTreeMap::new();
        if let Some(old) = replacing.filter(|old| !old.is_paused()) {
            reserved.insert(&old.worker, self.catalog.reserved_on(&old.worker).minus(old.shape));
        }
        let mut fit = |name: &'w WorkerName| {
            let offer = &self.catalog.worker(name).filter(|worker| !worker.silent)?.offer;
            let build = offer.choose(builds)?;
            let used = reserved.entry(name).or_insert_with(|| self.catalog.reserved_on(name));
            *used = used.plus(build.shape);
            used.fits_in(offer.capacity).then_some(build)
        };
        let overtaken = |name: &WorkerName| Rejection::Overtaken(name.clone());
        workers.into_iter().map(|name| fit(name).ok_or_else(|| overtaken(name))).collect()
    }
}
