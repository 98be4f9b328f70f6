//! The control nodes: one log, a leader that comes and goes, and a follower that lags.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use forkyard_catalog::*;
use forkyard_model::*;
use rand::RngExt;

use crate::network::{Answer, Call, Caller, Message};
use crate::world::{Bug, World};

type Proposal = (Command, Option<(Caller, Answer)>);

#[derive(Default)]
pub struct Control {
    pub catalog: Catalog,
    log: Vec<Command>,
    /// It answers polls at times, as a leader does that has been deposed and does not know.
    follower: (usize, Catalog),
    proposals: VecDeque<Proposal>,
    tenure: Option<Tenure>,
    leaderless_until: Duration,
}

#[derive(Default)]
struct Tenure {
    began: Duration,
    leases: Leases,
    sent: BTreeMap<WorkerName, Revision>,
    listed: BTreeSet<Object>,
    found_dead: BTreeSet<Object>,
}

impl World {
    pub fn commit(&mut self, command: Command) -> Result<(), Rejection> {
        self.control.log.push(command.clone());
        let (before, index) = (self.control.catalog.clone(), self.control.log.len());
        let result = self.control.catalog.apply(Revision(index as u64), command.clone()).result;
        self.trace(format_args!("{index}: {command:?} gave {result:?}"));
        self.referee.saw_commit(&before, &command, &result, &self.control.catalog, &self.bucket);
        result
    }

    /// Some of what it had proposed survives it, and nobody is told.
    pub fn depose(&mut self, gap: Duration) {
        let survivors = self.rng.random_range(0..=self.control.proposals.len());
        for (command, _) in std::mem::take(&mut self.control.proposals).into_iter().take(survivors)
        {
            _ = self.commit(command);
        }
        (self.control.tenure, self.control.leaderless_until) = (None, self.now + gap);
    }

    fn plan<T>(&self, plan: impl FnOnce(Planner) -> T) -> Option<T> {
        let Tenure { began, leases, .. } = self.control.tenure.as_ref()?;
        let (catalog, now) = (&self.control.catalog, self.wall());
        Some(plan(Planner { catalog, leases, term_age: self.now - *began, now }))
    }

    pub fn propose(&mut self, command: Command) {
        self.control.proposals.push_back((command, None));
    }

    pub fn serve_request(&mut self, request: crate::clients::Request) {
        if let Some(command) = self.plan(|planner| request.plan(planner)).flatten() {
            self.propose(command);
        }
    }

    pub fn serve_call(&mut self, caller: Caller, call: Call) {
        let now = self.wall();
        let Control { catalog, follower, proposals, tenure: Some(tenure), .. } = &mut self.control
        else {
            return;
        };
        let (Caller { name, incarnation, .. }, age) = (caller.clone(), self.now - tenure.began);
        let answer = match call {
            Call::Register(offer, replaces) => {
                tenure.leases.renew(name.clone(), incarnation, None, age);
                let sent = tenure.sent.get(&name).copied().unwrap_or_default();
                let command = Command::Register { offer: *offer, replaces, sent, now };
                return proposals.push_back((command, Some((caller, Answer::Registered))));
            }
            Call::Report(number, command) => {
                return proposals.push_back((*command, Some((caller, Answer::Reported(number)))));
            }
            Call::Tidy { applied, in_use } => {
                let release = catalog.release(&name, incarnation, applied, &in_use);
                return proposals.extend(release.ok().flatten().map(|command| (command, None)));
            }
            Call::Renew { asked_at } => {
                let lease = tenure.leases.grant(catalog, &name, incarnation, None, None, age);
                lease.map_or(Answer::Superseded, |lease| Answer::Lease { asked_at, lease })
            }
            Call::Poll { after } => {
                let is_stale = after > Revision::default() && self.rng.random_bool(0.1);
                let source = if is_stale { &follower.1 } else { &*catalog };
                if source.worker(&name).is_none_or(|worker| worker.revision <= after) {
                    return;
                }
                let Ok(assignment) = source.assignment(&name, incarnation) else { return };
                let sent = tenure.sent.entry(name).or_default();
                *sent = assignment.revision.max(*sent);
                Answer::Assigned(assignment)
            }
        };
        self.network.send(self.now, Message::Answer(caller, answer));
    }

    pub fn lead(&mut self) {
        if self.now < self.control.leaderless_until {
            return;
        }
        let Control { catalog, tenure, .. } = &mut self.control;
        tenure.get_or_insert_with(|| Tenure {
            began: self.now,
            sent: catalog.workers().map(|it| (it.offer.name.clone(), it.revision)).collect(),
            ..Tenure::default()
        });
        while self.rng.random_bool(0.85)
            && let Some((command, reply)) = self.control.proposals.pop_front()
        {
            let result = self.commit(command);
            match reply {
                Some((_, Answer::Registered)) if result.is_err() => {}
                Some((caller, answer)) => {
                    self.network.send(self.now, Message::Answer(caller, answer))
                }
                None => {}
            }
        }
        if self.every(500) {
            self.do_duties();
        }
        if self.every(2500) {
            self.collect();
        }
        if self.rng.random_bool(0.02) {
            self.replicate();
        }
    }

    fn do_duties(&mut self) {
        let (seed, now) = (SnapshotId(self.rng.random()), self.wall());
        let duties = self.plan(|planner| {
            let Planner { catalog, leases, term_age, .. } = planner;
            let moves = planner.movers().into_iter();
            let moves = moves.filter_map(|id| planner.next_move(&id, seed.derive(&id)).ok()?);
            let mut duties = leases.verdicts(catalog, term_age, now);
            duties.extend(moves);
            let seed = seed.derive(&"expiry".parse().unwrap());
            let is_due = catalog.next_deadline().is_some_and(|deadline| deadline <= now);
            duties.extend(is_due.then_some(Command::Expire { now, seed }));
            duties
        });
        duties.into_iter().flatten().for_each(|command| self.propose(command));
    }

    /// Judges what the last call listed, and lists again.
    fn collect(&mut self) {
        let Control { catalog, tenure: Some(tenure), .. } = &mut self.control else { return };
        let is_needed = |object: &Object| match self.bug {
            Some(Bug::HoldsIgnored) => {
                catalog.snapshots().any(|s| s.objects().any(|o| o == *object))
            }
            _ => catalog.needs(*object),
        };
        let listed = std::mem::replace(&mut tenure.listed, self.bucket.objects.clone());
        let dead: BTreeSet<_> = listed.into_iter().filter(|object| !is_needed(object)).collect();
        for object in dead.intersection(&tenure.found_dead) {
            let delay = Duration::from_millis(self.rng.random_range(0..10_000));
            self.bucket.delete_at(self.now + delay, *object);
        }
        tenure.found_dead = dead;
    }

    /// The follower restarts from its rows and catches up.
    fn replicate(&mut self) {
        let Control { catalog, log, follower: (applied, replica), .. } = &mut self.control;
        *replica = replica.rows().collect();
        for command in &log[*applied..] {
            *applied += 1;
            replica.apply(Revision(*applied as u64), command.clone());
        }
        assert!(replica == catalog, "two replicas differ at entry {applied}");
    }
}
