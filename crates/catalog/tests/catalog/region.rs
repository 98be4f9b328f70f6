//! A catalog with its leases and clocks, as a leader has them.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use forkyard_catalog::*;
pub use forkyard_catalog_testkit::samples::*;
use forkyard_model::limits::FOREVER;
use forkyard_model::*;

pub const MINUTE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Region {
    pub catalog: Catalog,
    pub leases: Leases,
    pub age: Duration,
    pub revision: u64,
    /// The team whose sandboxes and names the next requests are about.
    pub team: TeamName,
    pub story: Vec<story::Line>,
    ids: u128,
}

pub fn pairs(pairs: &[(&str, &str)]) -> BTreeMap<String, String> {
    pairs.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()
}

/// The catalog opens nothing, so a value only has to have the right length.
pub fn sealed(pairs: &[(&str, &str)]) -> BTreeMap<String, Sealed> {
    let seal = |value: &str| Sealed([&[0; Sealed::OVERHEAD], value.as_bytes()].concat());
    pairs.iter().map(|(key, value)| (key.to_string(), seal(value))).collect()
}

#[track_caller]
pub fn is_invalid<T: std::fmt::Debug>(outcome: Result<T, Rejection>, words: &str) {
    assert!(matches!(&outcome, Err(Rejection::Invalid(why)) if why.contains(words)), "{outcome:?}");
}

impl Region {
    /// A region with workers of these names, vCPUs and memory. The first has built `base`.
    pub fn of(workers: &[(&str, u64, u64)]) -> Self {
        let mut region = Self::default();
        for &(worker, vcpus, memory_mib) in workers {
            region.register(offer(worker, vcpus, memory_mib, Accelerator::Tcg));
        }
        region.build(workers[0].0, BASE);
        region
    }

    /// A region whose workers each have room for `room` sandboxes.
    pub fn even(workers: &[&str], room: u64) -> Self {
        Self::of(&workers.iter().map(|worker| (*worker, room, room * 512)).collect::<Vec<_>>())
    }

    pub fn build(&mut self, worker: &str, snapshot: SnapshotId) {
        self.commit(Command::HoldSnapshot { worker: name(worker), incarnation: FIRST, snapshot });
        self.commit(Command::AddTemplate {
            name: TemplateName::base(),
            worker: name(worker),
            incarnation: FIRST,
            snapshot,
            shape: SHAPE,
            layers: vec![LayerUse { id: LAYER, stored_bytes: 1 << 20 }],
            edition: None,
        });
        let is_held = self.catalog.held().any(|held| held == snapshot);
        assert_ne!(is_held, self.catalog.snapshot(snapshot).is_some(), "one owner, and no more");
    }

    pub fn apply(&mut self, command: impl Into<Proposal>) -> Applied {
        self.revision += 1;
        let applied = self.catalog.apply(Revision(self.revision), command);
        self.story.extend_from_slice(&applied.story);
        applied
    }

    pub fn commit(&mut self, command: impl Into<Proposal>) {
        self.apply(command).result.unwrap();
    }

    pub fn now(&self) -> UnixMillis {
        UnixMillis(0) + self.age
    }

    pub fn planner(&self) -> Planner<'_> {
        Planner {
            catalog: &self.catalog,
            leases: &self.leases,
            term_age: self.age,
            now: self.now(),
            promises: None,
        }
    }

    pub fn renew(&mut self, worker: &str, cached: &[LayerId]) {
        self.leases.renew(name(worker), FIRST, Some(cached), self.age);
    }

    /// Makes a team or changes its quotas, and goes on as that team.
    pub fn act_as(&mut self, team: &str, quotas: Quotas) {
        self.team = team.parse().unwrap();
        self.commit(Command::PutTeam { name: self.team.clone(), quotas });
    }

    pub fn new_sandbox(&mut self) -> NewSandbox {
        self.ids += 1;
        let id = format!("s{:06}", self.ids);
        NewSandbox::new(id.parse().unwrap(), self.team.clone(), TokenDigest::of(id.as_bytes()))
    }

    pub fn snapshot_id(&mut self) -> SnapshotId {
        self.ids += 1;
        SnapshotId(self.ids.to_be_bytes())
    }

    /// Registers a worker that had been sent all its orders.
    pub fn register(&mut self, offer: Offer) {
        self.commit(self.registration(offer, self.revision));
    }

    pub fn registration(&self, offer: Offer, sent: u64) -> Command {
        let replaces = self.catalog.worker(&offer.name).map(|worker| worker.offer.incarnation);
        Command::Register { offer, replaces, sent: Revision(sent), now: self.now() }
    }

    /// Registers a new incarnation of a worker whose old one was sent nothing after `sent`.
    pub fn restart(&mut self, worker: &str, sent: u64) {
        let old = Offer::clone(&self.catalog.worker(&name(worker)).unwrap().offer);
        let offer = Offer { incarnation: Incarnation(self.snapshot_id().0), ..old };
        self.commit(self.registration(offer, sent));
    }

    pub fn silence(&mut self, worker: &str, silent: bool) {
        self.commit(Command::Verdict {
            worker: name(worker),
            incarnation: FIRST,
            silent,
            now: self.now(),
        });
    }

    pub fn assignment(&self, worker: &str) -> Assignment {
        let offer = &self.catalog.worker(&name(worker)).unwrap().offer;
        self.catalog.assignment(&offer.name, offer.incarnation).unwrap()
    }

    /// Moves the clocks on, with every lease renewed, and acts on the deadlines.
    pub fn wait(&mut self, time: Duration) {
        self.age += time;
        for Worker { offer, .. } in self.catalog.workers() {
            self.leases.renew(offer.name.clone(), offer.incarnation, None, self.age);
        }
        let seed = self.snapshot_id();
        self.commit(Command::Expire { now: self.now(), seed });
    }

    pub fn create_from(
        &mut self,
        template: &str,
        spec: Spec,
        placement: Placement,
    ) -> Result<Sandbox, Rejection> {
        let new_sandbox = self.new_sandbox();
        let spec = Arc::new(spec);
        let size = Size::default();
        let plan = self.planner().create(
            &new_sandbox,
            &called(template),
            &spec,
            size,
            None,
            MINUTE,
            placement,
        );
        self.commit(plan?.unwrap());
        self.catalog.sandbox(&new_sandbox.id).cloned()
    }

    pub fn create(&mut self, placement: Placement) -> Result<Sandbox, Rejection> {
        self.create_from("base", Spec::default(), placement)
    }

    /// Creates a sandbox on the worker that built `base`.
    pub fn create_under(&mut self, policy: Policy) -> Sandbox {
        self.create_from("base", Spec { policy, ..Spec::default() }, Placement::SameHost).unwrap()
    }

    pub fn fork_from(
        &mut self,
        source: Source,
        children: &[NewSandbox],
        placement: Placement,
    ) -> Result<Vec<Sandbox>, Rejection> {
        let snapshot = self.snapshot_id();
        self.commit(self.planner().fork(&source, snapshot, children, MINUTE, placement)?.unwrap());
        children.iter().map(|child| self.catalog.sandbox(&child.id).cloned()).collect()
    }

    pub fn fork(
        &mut self,
        parent: &Sandbox,
        width: usize,
        placement: Placement,
    ) -> Result<Vec<Sandbox>, Rejection> {
        let children: Vec<_> = (0..width).map(|_| self.new_sandbox()).collect();
        self.fork_from(Source::Sandbox(parent.id.clone()), &children, placement)
    }

    pub fn child_of(&mut self, parent: &Sandbox) -> Sandbox {
        self.fork(parent, 1, Placement::Auto).unwrap().remove(0)
    }

    /// Publishes a snapshot with the layers that it descends from, and 100 bytes of its own.
    pub fn publish(&mut self, snapshot: SnapshotId) -> Result<(), Rejection> {
        let mut layers = self.catalog.snapshot(snapshot).map_or(vec![], |s| s.layers.clone());
        layers.push(LayerUse { id: LayerId { snapshot, part: 0 }, stored_bytes: 100 });
        self.apply(Command::Publish { snapshot, incarnation: FIRST, layers, now: self.now() })
            .result
    }

    pub fn abandon(&mut self, snapshot: SnapshotId) {
        let reason = "the store is full".into();
        self.commit(Command::Abandon { snapshot, incarnation: FIRST, reason, now: self.now() });
    }

    pub fn order_pause(&mut self, sandbox: &Sandbox) -> Result<SnapshotId, Rejection> {
        let id = sandbox.id.clone();
        let snapshot = self.snapshot_id();
        let contents = Contents::Everything;
        self.apply(Command::Pause { id, snapshot, contents, now: self.now() }).result?;
        Ok(snapshot)
    }

    pub fn pause(&mut self, sandbox: &Sandbox) -> SnapshotId {
        let snapshot = self.order_pause(sandbox).unwrap();
        self.publish(snapshot).unwrap();
        snapshot
    }

    pub fn resume(&mut self, sandbox: &Sandbox, contents: Contents) -> Result<Sandbox, Rejection> {
        let plan = self.planner().resume(
            &sandbox.id,
            self.revision,
            contents,
            Size::default(),
            MINUTE,
            Placement::Auto,
        );
        plan?.into_iter().for_each(|command| self.commit(command));
        Ok(self.current(sandbox))
    }

    pub fn order_keep(
        &mut self,
        sandbox: &Sandbox,
        name: &str,
        ttl: Duration,
    ) -> Result<SnapshotId, Rejection> {
        let id = sandbox.id.clone();
        let snapshot = self.snapshot_id();
        let now = self.now();
        let contents = Contents::Everything;
        let name = name.parse().ok();
        self.apply(Command::Keep { id, snapshot, contents, name, now, expires_at: now + ttl })
            .result?;
        Ok(snapshot)
    }

    /// Keeps and publishes a snapshot. An empty name gives it no name.
    pub fn keep(&mut self, sandbox: &Sandbox, name: &str) -> SnapshotId {
        self.age += Duration::from_millis(1);
        let snapshot = self.order_keep(sandbox, name, FOREVER).unwrap();
        self.publish(snapshot).unwrap();
        snapshot
    }

    pub fn set(&mut self, sandbox: &Sandbox, setting: Setting) -> Result<(), Rejection> {
        self.apply(Command::SetPolicy { id: sandbox.id.clone(), settings: vec![setting] }).result
    }

    pub fn delete(&mut self, name: impl ToString) -> Result<(), Rejection> {
        self.apply(Command::DeleteSnapshot { team: self.team.clone(), name: called(name) }).result
    }

    pub fn checkpoint(&mut self, sandbox: &Sandbox) -> Result<SnapshotId, Rejection> {
        let snapshot = self.snapshot_id();
        let checkpoint =
            Checkpoint { snapshot, at: self.now(), label: "make".into(), sealed_label: None };
        self.apply(Command::TakeCheckpoint { id: sandbox.id.clone(), checkpoint }).result?;
        Ok(snapshot)
    }

    pub fn rollback(
        &mut self,
        sandbox: &Sandbox,
        to: Option<SnapshotName>,
    ) -> Result<Sandbox, Rejection> {
        let plan = self.planner().rollback(&sandbox.id, self.revision, to.as_ref(), MINUTE * 2);
        self.commit(plan?.unwrap());
        Ok(self.current(sandbox))
    }

    /// Reports on the run at `run.epoch`, as its worker would.
    pub fn end_run(&mut self, run: &Sandbox, reason: EndReason) -> Result<(), Rejection> {
        let id = run.id.clone();
        let epoch = Some(run.epoch);
        self.apply(Command::End { id, epoch, reason, now: self.now() }).result
    }

    pub fn kill(&mut self, sandbox: &Sandbox) {
        let reason = EndReason::Killed { request: self.revision };
        self.commit(Command::End { id: sandbox.id.clone(), epoch: None, reason, now: self.now() });
    }

    #[track_caller]
    pub fn current(&self, sandbox: &Sandbox) -> Sandbox {
        self.catalog.sandbox(&sandbox.id).unwrap().clone()
    }

    /// The bytes that are stored for a sandbox, and how many batches it took to add them up.
    pub fn stored_bytes(&self, sandbox: &Sandbox) -> (u64, usize) {
        let mut stored = StoredBytes::of(sandbox.id.clone());
        let mut batches = 1;
        loop {
            match stored.step(&self.catalog) {
                ControlFlow::Break(bytes) => return (bytes, batches),
                ControlFlow::Continue(()) => batches += 1,
            }
        }
    }

    pub fn ending(&self, sandbox: &Sandbox) -> Option<EndReason> {
        match self.catalog.sandbox(&sandbox.id) {
            Err(Rejection::Ended { reason, .. }) => Some(reason),
            _ => None,
        }
    }
}
