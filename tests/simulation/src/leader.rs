//! The control nodes: one log, a leader that comes and goes, and a follower that lags.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use forkyard_catalog::*;
use forkyard_model::*;
use rand::RngExt;

use crate::clients::Request;
use crate::network::{Answer, Call, CallId, Caller, Message, Reply};
use crate::world::{Bug, World};

/// The model's leader is slow, so that proposals overtake each other's plans. Past this backlog it
/// keeps up, or else the repeats of unanswered calls would swamp it for good.
const MAX_BACKLOG: usize = 40;

type Proposal = (Command, Option<ReplyTo>);

/// Who is told once a proposal is committed.
enum ReplyTo {
    Worker(Caller, Answer),
    Gateway(CallId, Vec<SandboxId>),
}

#[derive(Default)]
pub struct Control {
    pub catalog: Catalog,
    log: Vec<Command>,
    /// How many entries the follower has applied, and its catalog. It answers polls at times, as a
    /// leader does that has been deposed and does not know it.
    follower: (usize, Catalog),
    proposals: VecDeque<Proposal>,
    term: Option<Term>,
    leaderless_until: Duration,
}

/// What a leader keeps in memory, and its successor starts without.
#[derive(Default)]
struct Term {
    began: Duration,
    leases: Leases,
    sent: BTreeMap<WorkerName, Revision>,
    listed: BTreeSet<Object>,
    found_dead: BTreeSet<Object>,
}

impl World {
    pub fn commit(&mut self, command: Command) -> Result<(), Rejection> {
        self.control.log.push(command.clone());
        let before = self.control.catalog.clone();
        let index = self.control.log.len();
        let result = self.control.catalog.apply(Revision(index as u64), command.clone()).result;
        self.trace(format_args!("{index}: {command:?} gave {result:?}"));
        self.referee.saw_commit(&before, &command, &result, &self.control.catalog, &self.bucket);
        result
    }

    /// Leaves the region without a leader for `gap`. Some of the old leader's proposals are committed
    /// all the same, and their callers are not told.
    pub fn depose(&mut self, gap: Duration) {
        let survivors = self.rng.random_range(0..=self.control.proposals.len());
        for (command, _) in std::mem::take(&mut self.control.proposals).into_iter().take(survivors)
        {
            _ = self.commit(command);
        }
        self.control.term = None;
        self.control.leaderless_until = self.now + gap;
    }

    fn plan<T>(&self, plan: impl FnOnce(Planner) -> T) -> Option<T> {
        let Term { began, leases, .. } = self.control.term.as_ref()?;
        let catalog = &self.control.catalog;
        Some(plan(Planner {
            catalog,
            leases,
            term_age: self.now - *began,
            now: self.wall(),
            promises: None,
        }))
    }

    pub fn propose(&mut self, command: Command) {
        self.control.proposals.push_back((command, None));
    }

    pub fn serve_request(&mut self, call: Option<CallId>, request: Request) {
        let ids = request.sandboxes();
        match (self.plan(|planner| request.plan(planner)), call) {
            (Some(Ok(Some(command))), _) => {
                let reply_to = call.map(|call| ReplyTo::Gateway(call, ids));
                self.control.proposals.push_back((command, reply_to));
            }
            (Some(result), Some(call)) => self.reply_to_gateway(call, &ids, result.map(drop)),
            _ => {}
        }
    }

    fn reply_to_gateway(&mut self, call: CallId, ids: &[SandboxId], result: Result<(), Rejection>) {
        let found = result
            .map(|()| ids.iter().map(|id| self.control.catalog.located(id)).collect::<Vec<_>>());
        for Located { sandbox, .. } in
            found.iter().flatten().flatten().filter(|it| it.worker_silent)
        {
            self.referee.saw_word_or_loss(&(sandbox.id.clone(), sandbox.epoch));
        }
        self.network
            .send(self.now, Message::Reply { call, host: None, reply: Reply::Control(found) });
    }

    pub fn serve_call(&mut self, caller: Caller, call: Call) {
        let now = self.wall();
        let Control { catalog, follower, proposals, term: Some(term), .. } = &mut self.control
        else {
            return;
        };
        let Caller { name, incarnation, .. } = caller.clone();
        let age = self.now - term.began;
        let answer = match call {
            Call::Register(offer, replaces) => {
                term.leases.renew(name.clone(), incarnation, None, age);
                let sent = term.sent.get(&name).copied().unwrap_or_default();
                let command = Command::Register { offer: *offer, replaces, sent, now };
                return proposals
                    .push_back((command, Some(ReplyTo::Worker(caller, Answer::Registered))));
            }
            Call::Report(number, command) => {
                return proposals.push_back((
                    *command,
                    Some(ReplyTo::Worker(caller, Answer::Reported(number))),
                ));
            }
            Call::Tidy { applied, in_use, only_layers } => {
                let release = catalog.release(&name, incarnation, applied, &in_use, &only_layers);
                return proposals.extend(release.ok().flatten().map(|command| (command, None)));
            }
            Call::Renew { asked_at } => {
                let lease = term.leases.grant(catalog, &name, incarnation, None, None, age);
                lease.map_or(Answer::Superseded, |lease| Answer::Lease { asked_at, lease })
            }
            Call::Poll { after } => {
                let is_stale = after > Revision::default() && self.rng.random_bool(0.1);
                let source = if is_stale { &follower.1 } else { &*catalog };
                if source.worker(&name).is_none_or(|worker| worker.revision <= after) {
                    return;
                }
                let Ok(assignment) = source.assignment(&name, incarnation) else { return };
                let sent = term.sent.entry(name).or_default();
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
        let Control { catalog, term, .. } = &mut self.control;
        term.get_or_insert_with(|| Term {
            began: self.now,
            sent: catalog.workers().map(|it| (it.offer.name.clone(), it.revision)).collect(),
            ..Term::default()
        });
        while (self.control.proposals.len() > MAX_BACKLOG || self.rng.random_bool(0.85))
            && let Some((command, reply)) = self.control.proposals.pop_front()
        {
            let result = self.commit(command);
            match reply {
                Some(ReplyTo::Worker(_, Answer::Registered)) if result.is_err() => {}
                // The real leader plans again at once. Here the gateway's repeat has that effect.
                Some(ReplyTo::Gateway(..)) if matches!(result, Err(Rejection::Overtaken(_))) => {}
                Some(ReplyTo::Gateway(call, ids)) => self.reply_to_gateway(call, &ids, result),
                Some(ReplyTo::Worker(caller, answer)) => {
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
        let seed = SnapshotId(self.rng.random());
        let now = self.wall();
        let duties = self.plan(|planner| {
            let Planner { catalog, leases, term_age, .. } = planner;
            let moves = planner.sandboxes_to_move().into_iter();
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

    /// Deletes the objects that two passes in a row have found dead, and lists the store for the next.
    fn collect(&mut self) {
        let Control { catalog, term: Some(term), .. } = &mut self.control else { return };
        let is_needed = |object: &Object| match self.bug {
            Some(Bug::HoldsIgnored) => {
                catalog.snapshots().any(|s| s.objects().any(|o| o == *object))
            }
            _ => catalog.needs(*object),
        };
        let listed = std::mem::replace(&mut term.listed, self.bucket.objects.clone());
        let dead: BTreeSet<_> = listed.into_iter().filter(|object| !is_needed(object)).collect();
        for object in dead.intersection(&term.found_dead) {
            let delay = Duration::from_millis(self.rng.random_range(0..10_000));
            self.bucket.delete_at(self.now + delay, *object);
        }
        term.found_dead = dead;
    }

    /// Restarts the follower from its rows, has it catch up, and compares it with the leader.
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
