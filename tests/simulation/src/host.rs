//! A worker's host. Its guests and snapshots outlive the worker's process, but not a reboot.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use forkyard_catalog::*;
use forkyard_gateway_core::WorkerAnswer;
use forkyard_model::*;
use forkyard_worker_core::{AcceptedOrders, Fence};
use rand::RngExt;

use crate::bucket::Contents;
use crate::network::{Answer, Call, CallId, Caller, Message, Reply, RunName};
use crate::world::{Bug, World};

#[derive(Debug)]
pub struct Layer {
    pub stored: Cell<Option<LayerId>>,
    /// Whether the layer was captured on this host, and so can be read whatever the store has.
    pub is_local: bool,
    /// The borrowed snapshot that the layer came with, and its place in that snapshot's manifest.
    loan: Option<(SnapshotId, usize)>,
}

#[derive(Debug, Clone)]
pub struct Image {
    pub contents: Contents,
    pub layers: Vec<Rc<Layer>>,
}

pub struct Run {
    pub order: RunOrder,
    /// The guest's state, which is absent until the run is ready and after it has died.
    pub image: Option<Image>,
    was_ready: bool,
    /// The pause that the guest is stopped for.
    pub stopped_for: Option<SnapshotId>,
}

#[derive(Default)]
struct Process {
    number: u64,
    is_registered: bool,
    accepted: AcceptedOrders,
    fence: Fence,
    assignment: Assignment,
    uploads: BTreeSet<SnapshotId>,
    /// The worker's reports to control, each of which is repeated until it is answered.
    reports: BTreeMap<u64, Command>,
}

pub struct Host {
    pub offer: Offer,
    /// How many seconds pass on the host's clock in one of the leader's.
    pub clock_rate: f64,
    pub asleep_until: Duration,
    /// Until when the host refuses connections, because its worker is restarting.
    pub refuses_until: Duration,
    pub fails_starts_until: Duration,
    /// When the worker's long poll hangs on a broken connection, though its other calls get through.
    pub poll_hangs: Range<Duration>,
    /// The runs that have failed to start. They fail again if a restarted worker tries them afresh.
    failed_starts: BTreeSet<RunName>,
    pub runs: BTreeMap<RunName, Run>,
    pub snapshots: BTreeMap<SnapshotId, Image>,
    process: Process,
}

impl Host {
    pub fn new(offer: Offer, clock_rate: f64) -> Self {
        Self {
            offer,
            clock_rate,
            asleep_until: Duration::ZERO,
            refuses_until: Duration::ZERO,
            fails_starts_until: Duration::ZERO,
            poll_hangs: Range::default(),
            failed_starts: BTreeSet::new(),
            runs: BTreeMap::new(),
            snapshots: BTreeMap::new(),
            process: Process::default(),
        }
    }

    pub fn restart(&mut self, bug: Option<Bug>) {
        self.runs.retain(|_, run| run.was_ready && bug != Some(Bug::RunsForgotten));
        let number = self.process.number + 1;
        let accepted = AcceptedOrders::adopting(self.runs.keys().cloned());
        self.process = Process { number, accepted, ..Process::default() };
    }

    pub fn reboot(&mut self, incarnation: Incarnation) {
        self.offer.incarnation = incarnation;
        self.runs.clear();
        self.snapshots.clear();
        self.restart(None);
    }

    pub fn serves(&self, run: &Run, now: Duration) -> bool {
        let is_shut =
            run.order.fenced && now.mul_f64(self.clock_rate) >= self.process.fence.shuts_at();
        now >= self.asleep_until && run.stopped_for.is_none() && !is_shut
    }

    fn layers(&self) -> impl Iterator<Item = &Rc<Layer>> {
        let running = self.runs.values().filter_map(|run| run.image.as_ref());
        running.chain(self.snapshots.values()).flat_map(|image| &image.layers)
    }

    fn report_of_uses(&self, applied: Revision) -> Call {
        let unstored = self.layers().filter(|layer| layer.stored.get().is_none());
        let loans = unstored.filter_map(|layer| layer.loan.map(|(loan, _)| loan));
        let Process { assignment, uploads, .. } = &self.process;
        let ordered = assignment.runs.iter().map(|run| run.snapshot);
        let present = uploads.iter().chain(self.snapshots.keys()).copied();
        let mut in_use: BTreeSet<_> = loans.chain(ordered).chain(present).collect();
        let stored = self.layers().filter_map(|layer| layer.stored.get());
        let only_layers = stored.filter(|id| !in_use.contains(&id.snapshot));
        let only_layers: Vec<_> = only_layers.map(|id| LayerUse { id, stored_bytes: 1 }).collect();
        in_use.extend(only_layers.iter().map(|layer| layer.id.snapshot));
        Call::Tidy { applied, in_use, only_layers }
    }
}

impl World {
    fn call(&mut self, host: usize, call: Call) {
        let Host { offer: Offer { name, incarnation, .. }, process, .. } = &self.hosts[host];
        let caller =
            Caller { host, process: process.number, name: name.clone(), incarnation: *incarnation };
        self.network.send(self.now, Message::Call(caller, call));
    }

    fn report(&mut self, host: usize, command: Command) {
        let number = self.rng.random();
        self.hosts[host].process.reports.insert(number, command.clone());
        self.call(host, Call::Report(number, command.into()));
    }

    pub fn hear(&mut self, Caller { host: at, process, .. }: Caller, answer: Answer) {
        let host = &mut self.hosts[at];
        if process != host.process.number || self.now < host.asleep_until {
            return;
        }
        match answer {
            Answer::Registered => host.process.is_registered = true,
            Answer::Superseded => host.reboot(Incarnation(self.rng.random())),
            Answer::Reported(number) => drop(host.process.reports.remove(&number)),
            Answer::Assigned(assignment) => self.reconcile(at, assignment),
            Answer::Lease { asked_at, mut lease } => {
                if self.bug == Some(Bug::FenceIgnoresRevision) {
                    lease.revision = Revision::default();
                }
                host.process.fence.renewed(asked_at, lease);
            }
        }
    }

    /// Tells a gateway what has become of a run, once the worker has `revision` of its assignment.
    pub fn serve_await_run(&mut self, call: CallId, at: usize, name: &RunName, revision: Revision) {
        let host = &self.hosts[at];
        let reply = match host.runs.get(name) {
            _ if self.now < host.refuses_until => Reply::NotListening,
            _ if self.now < host.asleep_until => return,
            _ if host.process.accepted.revision() < revision => Reply::StillStarting,
            None => Reply::Worker(WorkerAnswer::Gone),
            Some(run) if run.image.is_some() => Reply::Worker(WorkerAnswer::Ready),
            Some(run) if run.was_ready || host.failed_starts.contains(name) => {
                Reply::Worker(WorkerAnswer::Failed("it is gone".into()))
            }
            Some(_) => Reply::StillStarting,
        };
        if matches!(reply, Reply::NotListening | Reply::Worker(WorkerAnswer::Failed(_))) {
            self.referee.saw_word_or_loss(name);
        }
        self.network.send(self.now, Message::Reply { call, host: Some(at), reply });
    }

    fn reconcile(&mut self, at: usize, assignment: Assignment) {
        let host = &mut self.hosts[at];
        let Some(changes) = host.process.accepted.reconcile(&assignment) else { return };
        for order in changes.start {
            let run =
                Run { order: order.clone(), image: None, was_ready: false, stopped_for: None };
            host.runs.insert((order.sandbox.clone(), order.epoch), run);
        }
        for order in &assignment.runs {
            let run = host.runs.get_mut(&(order.sandbox.clone(), order.epoch)).unwrap();
            run.order = order.clone();
            run.stopped_for.take_if(|pause| order.pausing != Some(*pause));
        }
        host.process.uploads.extend(changes.capture.iter().map(|order| order.snapshot));
        let stop = changes.stop;
        host.process.assignment = assignment.clone();
        self.capture(at);

        let host = &mut self.hosts[at];
        stop.iter().for_each(|run| drop(host.runs.remove(run)));
        host.process.fence.applied(assignment.revision);
        let runs = assignment.runs.iter().map(|order| order.snapshot);
        let named: BTreeSet<_> =
            runs.chain(assignment.captures.iter().map(|it| it.snapshot)).collect();
        host.snapshots.retain(|id, _| named.contains(id));
        host.process.uploads.retain(|id| named.contains(id));
    }

    /// Makes each capture that has been accepted, once its run is ready.
    fn capture(&mut self, at: usize) {
        let Host { runs, snapshots, process, .. } = &mut self.hosts[at];
        let open = |order: &&CaptureOrder| process.uploads.contains(&order.snapshot);
        for order in process.assignment.captures.iter().filter(open) {
            if let Some(run) = runs.get_mut(&(order.source.clone(), order.epoch))
                && let Some(image) = &mut run.image
                && !snapshots.contains_key(&order.snapshot)
            {
                // The guest has overwritten all that some layers had.
                image.layers.retain(|_| self.rng.random_bool(0.7));
                image.layers.push(Layer { stored: None.into(), is_local: true, loan: None }.into());
                snapshots.insert(order.snapshot, image.clone());
                run.stopped_for =
                    run.stopped_for.or(run.order.pausing.filter(|pause| *pause == order.snapshot));
            }
        }
    }

    pub fn work(&mut self, at: usize) {
        let host = &self.hosts[at];
        if self.now < host.asleep_until {
            return;
        }
        if !host.process.is_registered {
            let known = self.control.catalog.worker(&host.offer.name);
            let register =
                Call::Register(host.offer.clone().into(), known.map(|it| it.offer.incarnation));
            if self.every(1000) {
                self.call(at, register);
            }
            return;
        }
        let applied = host.process.accepted.revision();
        let asked_at = self.now.mul_f64(host.clock_rate);
        if self.every(1000) {
            for (number, command) in host.process.reports.clone() {
                self.call(at, Call::Report(number, command.into()));
            }
            self.call(at, Call::Renew { asked_at });
        }
        if self.every(3000) {
            self.call(at, self.hosts[at].report_of_uses(applied));
        }
        if self.every(500) {
            if !self.hosts[at].poll_hangs.contains(&self.now) {
                self.call(at, Call::Poll { after: applied });
            }
            if self.now >= self.bucket.down_until {
                self.follow_loans(at);
                self.start_runs(at);
            }
            self.capture(at);
            self.upload(at);
        }
    }

    fn lender_has(&self, snapshot: SnapshotId, borrower: usize) -> Option<&Image> {
        let mut others = self.hosts.iter().enumerate().filter(|(at, _)| *at != borrower);
        others.find_map(|(_, host)| {
            let is_ordered =
                host.process.assignment.captures.iter().any(|it| it.snapshot == snapshot);
            let is_restarting = host.process.accepted.revision() == Revision::default();
            let image = host.snapshots.get(&snapshot)?;
            (is_ordered || is_restarting).then_some(image)
        })
    }

    fn follow_loans(&mut self, at: usize) {
        for layer in self.hosts[at].layers().filter(|layer| layer.stored.get().is_none()) {
            let stored = |(loan, place): (_, usize)| Some(self.bucket.manifest(loan)?.1[place]);
            layer.stored.set(layer.loan.and_then(stored));
        }
        let is_lost = |image: &Image| {
            let unstored = image.layers.iter().filter(|layer| layer.stored.get().is_none());
            unstored.filter_map(|it| it.loan).any(|(loan, _)| self.lender_has(loan, at).is_none())
        };
        let host = &self.hosts[at];
        let runs = host.runs.iter().filter(|(_, run)| run.image.as_ref().is_some_and(is_lost));
        let runs: Vec<_> = runs.map(|(name, _)| name.clone()).collect();
        let snapshots = host.snapshots.iter().filter(|(_, image)| is_lost(image));
        let snapshots: Vec<_> = snapshots.map(|(id, _)| *id).collect();
        snapshots.iter().for_each(|id| drop(self.hosts[at].snapshots.remove(id)));
        runs.iter().for_each(|run| self.hosts[at].runs.get_mut(run).unwrap().image = None);
    }

    fn start_runs(&mut self, at: usize) {
        let host = &self.hosts[at];
        let idle = host.runs.values().filter(|run| run.image.is_none());
        for (order, was_ready) in
            idle.map(|it| (it.order.clone(), it.was_ready)).collect::<Vec<_>>()
        {
            let name = (order.sandbox.clone(), order.epoch);
            let host = &self.hosts[at];
            let fails = self.now < host.fails_starts_until || host.failed_starts.contains(&name);
            let found = if was_ready || fails { Err(()) } else { self.find(at, &order) };
            let host = &mut self.hosts[at];
            match found {
                Ok(None) => {}
                Ok(Some(image)) => {
                    self.referee.saw_start(&order, image.contents);
                    host.snapshots.insert(order.snapshot, image.clone());
                    let run = host.runs.get_mut(&name).unwrap();
                    run.image = Some(image);
                    run.was_ready = true;
                }
                Err(()) => {
                    let reason = if was_ready { EndReason::Failed } else { EndReason::NotStarted };
                    let reason = reason("it is gone".into());
                    if !was_ready {
                        host.failed_starts.insert(name.clone());
                    }
                    let (id, epoch) = name;
                    self.report(
                        at,
                        Command::End { id, epoch: Some(epoch), reason, now: self.wall() },
                    );
                }
            }
        }
    }

    /// Finds the snapshot that a run starts from. Returns `None` while the snapshot may yet come.
    fn find(&self, at: usize, order: &RunOrder) -> Result<Option<Image>, ()> {
        let host = &self.hosts[at];
        let id = order.snapshot;
        let borrow = |image: &Image| {
            let layer = |(place, layer): (_, &Rc<Layer>)| {
                Layer { stored: layer.stored.clone(), is_local: false, loan: Some((id, place)) }
                    .into()
            };
            Image { layers: image.layers.iter().enumerate().map(layer).collect(), ..*image }
        };
        let found = host.snapshots.get(&id).cloned().or_else(|| self.load(id));
        match (found.or_else(|| self.lender_has(id, at).map(borrow)), &order.snapshot_location) {
            (Some(image), _) => Ok(Some(image)),
            (None, SnapshotLocation::Lent(_)) => Ok(None),
            (None, SnapshotLocation::Here) if host.process.uploads.contains(&id) => Ok(None),
            (None, _) => Err(()),
        }
    }

    fn load(&self, id: SnapshotId) -> Option<Image> {
        let (contents, layers) = self.bucket.manifest(id)?;
        let layer = |id: &LayerId| Layer { stored: Some(*id).into(), is_local: false, loan: None };
        Some(Image { contents: *contents, layers: layers.iter().map(layer).map(Rc::new).collect() })
    }

    fn upload(&mut self, at: usize) {
        let Process { assignment, uploads, .. } = &self.hosts[at].process;
        let orders = assignment.captures.iter().filter(|order| uploads.contains(&order.snapshot));
        for order in orders.cloned().collect::<Vec<_>>() {
            let host = &self.hosts[at];
            let snapshot = order.snapshot;
            let now = self.wall();
            let incarnation = host.offer.incarnation;
            let is_down = self.now < self.bucket.down_until;
            let source = host.runs.get(&(order.source, order.epoch));
            let stored = || self.load(snapshot).filter(|_| order.lent);
            let image = host.snapshots.get(&snapshot).cloned().or_else(stored);
            let abandon = Command::Abandon { snapshot, incarnation, reason: "lost".into(), now };
            let outcome = match image {
                None if source.is_some_and(|run| !run.was_ready || run.image.is_some()) => continue,
                None => Some(abandon),
                Some(_) if !order.publish => None,
                Some(_) if is_down && !order.lent => Some(abandon),
                Some(image) => {
                    let waits = |it: &Rc<Layer>| !it.is_local && it.stored.get().is_none();
                    // A loan lasts long enough for its borrowers to make saves of their own.
                    let is_slow = self.rng.random_bool(if order.lent { 0.93 } else { 0.6 });
                    if is_down || image.layers.iter().any(waits) || is_slow {
                        continue;
                    }
                    let layers = self.store(snapshot, &image);
                    Some(Command::Publish { snapshot, incarnation, layers, now })
                }
            };
            self.hosts[at].process.uploads.remove(&snapshot);
            outcome.into_iter().for_each(|command| self.report(at, command));
        }
    }

    fn store(&mut self, snapshot: SnapshotId, image: &Image) -> Vec<LayerUse> {
        let store = |(layer, part): (&Rc<Layer>, u8)| {
            layer.stored.get().unwrap_or_else(|| {
                let id = LayerId { snapshot, part };
                layer.stored.set(Some(id));
                self.bucket.objects.insert(Object::Layer(id));
                id
            })
        };
        let layers: Vec<_> = image.layers.iter().zip(0..).map(store).collect();
        self.bucket.put_manifest(snapshot, image.contents, layers.clone());
        layers.into_iter().map(|id| LayerUse { id, stored_bytes: 1 }).collect()
    }
}
