//! The clock, the faults, and the two phases.

use std::collections::BTreeMap;
use std::time::Duration;

use forkyard_catalog::*;
use forkyard_catalog_testkit::samples::{BASE, LAYER, base_commands, called, offer};
use forkyard_model::*;
use rand::rngs::SmallRng;
use rand::seq::IteratorRandom;
use rand::{RngExt, SeedableRng};

use crate::bucket::Bucket;
use crate::clients::Request;
use crate::gateway::{GATEWAYS, Gateways};
use crate::host::Host;
use crate::leader::Control;
use crate::network::{Message, Network};
use crate::referee::Referee;

const TICK: Duration = Duration::from_millis(250);
const FAULTS_FOR: Duration = Duration::from_secs(120);
const HEALED_WITHIN: Duration = Duration::from_secs(200);

/// The least and the most that a worker's clock may run at, for one second of the leader's.
const CLOCK_RATES: std::ops::Range<f64> = 0.7..1.3;

/// A mistake that a test switches on, to show that the referee would catch it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Bug {
    NoFence,
    FenceIgnoresRevision,
    HoldsIgnored,
    RunsForgotten,
    /// A gateway takes a call that timed out as proof that the worker serves nobody.
    TimeoutTakenForLoss,
    /// A gateway does not come back to a sandbox that it could not end for lack of a quorum.
    NoLaterDiscard,
}

pub struct World {
    pub rng: SmallRng,
    pub bug: Option<Bug>,
    is_traced: bool,
    pub now: Duration,
    /// How far the leader's wall clock is ahead.
    skew: Duration,
    pub network: Network,
    pub control: Control,
    pub gateways: Gateways,
    pub hosts: Vec<Host>,
    pub bucket: Bucket,
    pub referee: Referee,
}

impl World {
    pub fn new(seed: u64, bug: Option<Bug>, is_traced: bool) -> Self {
        let mut rng = SmallRng::seed_from_u64(seed);
        let host = |name| {
            Host::new(offer(name, 5, 5 * 512, Accelerator::Tcg), rng.random_range(CLOCK_RATES))
        };
        let hosts = ["a", "b", "c", "d"].map(host).into();
        let network = Network::new(SmallRng::seed_from_u64(rng.random()));
        Self {
            rng,
            bug,
            is_traced,
            now: Duration::ZERO,
            skew: Duration::ZERO,
            network,
            control: Control::default(),
            gateways: Gateways::default(),
            hosts,
            bucket: Bucket::default(),
            referee: Referee::default(),
        }
    }

    pub fn wall(&self) -> UnixMillis {
        UnixMillis(0) + self.now + self.skew
    }

    pub fn every(&self, millis: u128) -> bool {
        self.now.as_millis().is_multiple_of(millis)
    }

    pub fn trace(&self, event: std::fmt::Arguments) {
        if self.is_traced {
            println!("{:>8.2?} {event}", self.now);
        }
    }

    /// Runs both phases, and returns how often each kind of event happened.
    pub fn run(mut self) -> BTreeMap<&'static str, u64> {
        self.until("a start", |world| world.control.catalog.workers().len() == world.hosts.len());
        self.commit(Command::RaiseLevel { level: FORMAT_LEVEL }).unwrap();
        self.build_base();
        let baseline = self.bucket.objects.clone();

        self.network.is_faulty = true;
        while self.now < FAULTS_FOR {
            if self.rng.random_bool(0.065) {
                self.break_something();
            }
            let now = self.wall();
            if self.rng.random_bool(0.5)
                && let Some(request) = Request::random(&mut self.rng, &self.control.catalog, now)
            {
                self.submit(request);
            }
            self.tick();
        }
        self.network.is_faulty = false;
        self.until("the last late message", |world| {
            world.now > FAULTS_FOR + Duration::from_secs(30)
        });
        self.until("every start to be answered", |world| world.gateways.is_idle());
        self.until("every sandbox to be served or at rest", Self::is_healed);

        self.until("everything to go", |world| {
            world.every(2000).then(|| world.delete_everything());
            let catalog = &world.control.catalog;
            (catalog.sandboxes().len(), catalog.snapshots().len(), catalog.held().count())
                == (0, 1, 0)
                && world.hosts.iter().all(|host| host.runs.is_empty() && host.snapshots.is_empty())
                && world.bucket.objects == baseline
        });
        self.referee.counts
    }

    fn until(&mut self, what: &str, is_done: impl Fn(&mut Self) -> bool) {
        let give_up = self.now + HEALED_WITHIN;
        while !is_done(self) {
            assert!(self.now < give_up, "waited in vain for {what}: {:#?}", self.control.catalog);
            self.tick();
        }
    }

    fn build_base(&mut self) {
        let [hold, add] = base_commands(self.hosts[0].offer.name.clone());
        self.commit(hold).unwrap();
        self.bucket.objects.insert(Object::Layer(LAYER));
        self.bucket.put_manifest(BASE, 0, vec![LAYER]);
        self.commit(add).unwrap();
    }

    fn tick(&mut self) {
        self.now += TICK;
        for message in self.network.arrivals(self.now) {
            match message {
                Message::Call(caller, call) => self.serve_call(caller, call),
                Message::Answer(caller, answer) => self.hear(caller, answer),
                Message::Request(call, request) => self.serve_request(call, request),
                Message::AwaitRun { call, host, run, revision } => {
                    self.serve_await_run(call, host, &run, revision)
                }
                Message::Reply { call, reply, .. } => self.hear_reply(call, reply),
            }
        }
        self.lead();
        self.tick_gateways();
        (0..self.hosts.len()).for_each(|host| self.work(host));
        self.write();
        let deleted = self.bucket.tick(self.now);
        self.referee.count("delete", deleted);
        if deleted > 0 || self.every(5000) {
            self.referee.inspect(&self.control.catalog, &self.hosts, &self.bucket);
        }
    }

    /// Every run that would take a write is sent one, as if by the stalest of gateways.
    fn write(&mut self) {
        for host in &mut self.hosts {
            let ignores_fence = |run: &crate::host::Run| {
                self.bug == Some(Bug::NoFence) && run.stopped_for.is_none()
            };
            let serving =
                host.runs.iter().filter(|(_, it)| host.serves(it, self.now) || ignores_fence(it));
            for name in serving.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
                if let Some(image) = &mut host.runs.get_mut(&name).unwrap().image {
                    image.contents = self.rng.random();
                    self.referee.saw_write(&name, image.contents);
                }
            }
        }
    }

    fn break_something(&mut self) {
        let at = self.rng.random_range(0..self.hosts.len());
        let length = Duration::from_millis(self.rng.random_range(500..28_000));
        let host = &mut self.hosts[at];
        let until = self.now + length;
        let fault = match self.rng.random_range(0..16) {
            0..3 => {
                let ways = [(until, self.now), (self.now, until), (until, until)];
                self.network.cuts.insert(at, ways[self.rng.random_range(0..ways.len())]);
                host.poll_hangs = until..until + length / 5;
                "partition"
            }
            3 => {
                host.asleep_until = until;
                "stall"
            }
            4..6 => {
                host.restart(self.bug);
                host.asleep_until = self.now + length / 2;
                host.refuses_until = host.asleep_until;
                "adoption"
            }
            6 => {
                host.reboot(Incarnation(self.rng.random()));
                host.asleep_until = until;
                "reboot"
            }
            7 => {
                host.runs.values_mut().choose(&mut self.rng).map(|run| run.image.take());
                "guest crash"
            }
            8 => {
                self.bucket.down_until = self.now + length / 3;
                "store outage"
            }
            9 => {
                self.skew = length / 2;
                "clock drift"
            }
            10 => {
                host.fails_starts_until = self.now + length / 3;
                "failing starts"
            }
            11 => {
                let orphans = self.gateways.crash(at % GATEWAYS);
                self.referee.count("start without its owner", orphans);
                "gateway crash"
            }
            12..14 => {
                let gateway = self.rng.random_range(0..GATEWAYS);
                let peer = self.rng.random_bool(0.5).then_some(at);
                self.gateways.cuts.insert((gateway, peer), until + length / 2);
                "gateway partition"
            }
            _ => {
                let gap = if self.rng.random_bool(0.2) { length } else { Duration::from_secs(2) };
                self.depose(gap);
                "election"
            }
        };
        self.trace(format_args!("{fault}, of host {at} or for {length:?}"));
        self.referee.count(fault, 1);
    }

    fn is_healed(&mut self) -> bool {
        let catalog = &self.control.catalog;
        let is_served = |sandbox: &Sandbox| {
            let host = self.hosts.iter().find(|host| host.offer.name == sandbox.worker).unwrap();
            let run = host.runs.get(&(sandbox.id.clone(), sandbox.epoch));
            run.is_some_and(|run| run.image.is_some() && host.serves(run, self.now))
        };
        let running = catalog.sandboxes().filter(|sandbox| !sandbox.is_at_rest());
        catalog.workers().filter(|worker| !worker.silent).count() == self.hosts.len()
            && running.map(|it| is_served(it).then_some(1)).sum::<Option<usize>>()
                == Some(self.hosts.iter().map(|host| host.runs.len()).sum())
    }

    fn delete_everything(&mut self) {
        let catalog = &self.control.catalog;
        let now = self.wall();
        let kills = catalog.sandboxes().map(|sandbox| {
            let reason = EndReason::Killed { request: 0 };
            Command::End { id: sandbox.id.clone(), epoch: None, reason, now }
        });
        let kept = catalog.snapshots().filter(|snapshot| snapshot.kept.is_some());
        let deletes = kept.map(|snapshot| Command::DeleteSnapshot {
            team: TeamName::default(),
            name: called(snapshot.id),
        });
        kills.chain(deletes).collect::<Vec<_>>().into_iter().for_each(|it| self.propose(it));
    }
}
