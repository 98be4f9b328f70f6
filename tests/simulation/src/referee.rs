//! Watches everything, and panics at a broken promise.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use forkyard_catalog::*;
use forkyard_catalog_testkit::invariants;
use forkyard_gateway_core::{START_WITHIN, StartError, Visibility};
use forkyard_model::*;

use crate::bucket::{Bucket, Contents};
use crate::host::Host;
use crate::network::RunName;

/// The events that must each be common over all seeds, or the simulation has shown too little.
pub const EVENTS: [&str; 26] = [
    "adoption",
    "borrowed start",
    "clock drift",
    "delete",
    "discard",
    "drain",
    "election",
    "failing starts",
    "failover",
    "gateway crash",
    "gateway partition",
    "guest crash",
    "partition",
    "pause",
    "reboot",
    "removal",
    "secret start ended",
    "stall",
    "start failed",
    "start in doubt",
    "start joined",
    "start placed again",
    "start ready",
    "start unconfirmed",
    "start without its owner",
    "store outage",
];

/// After its deadline, a start may still wait for a few calls to control.
const ANSWERED_WITHIN: Duration = START_WITHIN.saturating_add(Duration::from_secs(60));

#[derive(Default)]
pub struct Referee {
    pub counts: BTreeMap<&'static str, u64>,
    /// The state of each run that was ever ready.
    contents: BTreeMap<RunName, Contents>,
    has_served: BTreeSet<RunName>,
    /// The runs whose sandbox goes on without them, though no user threw them away.
    replaced: BTreeSet<RunName>,
    durable: BTreeMap<SnapshotId, Contents>,
    /// The runs of which a gateway was sent their worker's word that they failed, or news of its loss.
    may_be_given_up: BTreeSet<RunName>,
    /// The sandboxes of the creates and forks that failed, once their gateways have cleaned up.
    cleaned_up: BTreeSet<SandboxId>,
}

impl Referee {
    pub fn count(&mut self, event: &'static str, times: usize) {
        *self.counts.entry(event).or_default() += times as u64;
    }

    pub fn saw_start(&mut self, order: &RunOrder, contents: Contents) {
        let run = (order.sandbox.clone(), order.epoch);
        assert!(self.contents.insert(run.clone(), contents).is_none(), "{run:?} is started twice");
        let published = self.durable.get(&order.snapshot);
        assert!(published.is_none_or(|it| *it == contents), "{run:?} starts from another state");
        self.count(
            "borrowed start",
            matches!(order.snapshot_location, SnapshotLocation::Lent(_)).into(),
        );
    }

    pub fn saw_write(&mut self, run: &RunName, contents: Contents) {
        assert!(!self.replaced.contains(run), "{run:?} serves an old epoch");
        self.contents.insert(run.clone(), contents);
        self.has_served.insert(run.clone());
        self.count("write", 1);
    }

    pub fn saw_word_or_loss(&mut self, run: &RunName) {
        self.may_be_given_up.insert(run.clone());
    }

    /// Checks a gateway's request to place a run again.
    pub fn saw_replace(&mut self, run: &RunName, owns: Option<Visibility>) {
        let visibility =
            owns.unwrap_or_else(|| panic!("{run:?} is given up by a request that only joined"));
        assert!(
            visibility == Visibility::OwnerOnly || self.may_be_given_up.contains(run),
            "{run:?} is given up without its worker's word or loss"
        );
        self.count("start placed again", 1);
    }

    pub fn saw_waiting(&self, run: &Located, waited: Duration) {
        assert!(waited < ANSWERED_WITHIN, "the start of {} gets no answer", run.sandbox.id);
    }

    pub fn saw_answer<E>(
        &mut self,
        Located { sandbox, .. }: &Located,
        owns: Option<Visibility>,
        answer: &Result<(), StartError<E>>,
    ) {
        let run = (sandbox.id.clone(), sandbox.epoch);
        if answer.is_ok() && (owns.is_some() || sandbox.state == State::Running) {
            assert!(self.contents.contains_key(&run), "{run:?} is called ready, but never was");
        }
        let event = match answer {
            Ok(()) if owns.is_some() => "start ready",
            Ok(()) => "start joined",
            Err(StartError::NotStarted { .. }) => "start failed",
            Err(StartError::Unreachable { .. } | StartError::Control(_)) => "start in doubt",
        };
        self.count(event, 1);
    }

    /// Checks that a create or a fork which answered with an error has left none of `ids`, now that
    /// its gateway has done all that it will.
    pub fn saw_clean_up(&mut self, ids: &[SandboxId], catalog: &Catalog) {
        for id in ids {
            assert!(catalog.sandbox(id).is_err(), "{id} is left behind");
        }
        self.cleaned_up.extend(ids.iter().cloned());
    }

    pub fn saw_commit(
        &mut self,
        before: &Catalog,
        command: &Command,
        result: &Result<(), Rejection>,
        after: &Catalog,
        bucket: &Bucket,
    ) {
        assert!(!matches!(result, Err(Rejection::Collected(_))), "a layer is missing: {command:?}");
        if result.is_err() {
            return;
        }
        self.count("commit", 1);
        for id in &self.cleaned_up {
            assert!(after.sandbox(id).is_err(), "{id} is left behind by a late commit");
        }
        if let Command::Publish { snapshot, .. } = command {
            let manifest = bucket.manifest(*snapshot);
            let (contents, _) = manifest.unwrap_or_else(|| panic!("{snapshot} is missing"));
            self.durable.insert(*snapshot, *contents);
        }
        self.count("removal", (after.workers().len() < before.workers().len()).into());
        for old in before.sandboxes().filter(|sandbox| !sandbox.is_paused()) {
            if let Some(new) = after.sandbox(&old.id).ok().filter(|new| new.is_paused()) {
                self.saw_pause(old, command, new);
            }
            if matches!(command, Command::Abandon { snapshot, .. } if *snapshot == old.snapshot)
                && before.snapshot(old.snapshot).is_some_and(|it| it.origin != old.worker)
                && old.saves.last.is_some()
            {
                let runs_on = after.sandbox(&old.id).is_ok_and(|new| new.state == old.state);
                assert!(runs_on, "{} is stopped for a lender that it does not need", old.id);
                self.count("saved borrower kept", 1);
            }
        }
    }

    fn saw_pause(&mut self, old: &Sandbox, command: &Command, new: &Sandbox) {
        let run = (old.id.clone(), old.epoch);
        if old.pausing() == Some(new.snapshot) {
            assert_eq!(
                self.durable[&new.snapshot], self.contents[&run],
                "the pause of {run:?} lacks a write"
            );
            self.count(if new.transit.is_some() { "drain" } else { "pause" }, 1);
        } else if new.last_move == old.last_move {
            assert!(!self.has_served.contains(&run), "{run:?} is rolled back silently");
            return;
        } else if matches!(command, Command::WriteOff { .. }) {
            self.count("failover", 1);
        } else if matches!(command, Command::RemoveWorker { .. }) && old.fails_over_to().is_none() {
            // The operator has said that its host is gone.
            return;
        }
        self.replaced.insert(run);
    }

    pub fn inspect(&self, catalog: &Catalog, hosts: &[Host], bucket: &Bucket) {
        invariants::check(catalog);
        let check = |object| assert!(bucket.objects.contains(&object), "{object:?} is missing");
        for snapshot in catalog.snapshots().filter(|snapshot| snapshot.pending.is_none()) {
            snapshot.objects().for_each(check);
        }
        for ((id, epoch), run) in hosts.iter().flat_map(|host| &host.runs) {
            if catalog.sandbox(id).is_ok_and(|it| it.epoch == *epoch && !it.is_paused()) {
                let layers = run.image.iter().flat_map(|image| &image.layers);
                layers.filter_map(|layer| layer.stored.get()).map(Object::Layer).for_each(check);
            }
        }
    }
}
