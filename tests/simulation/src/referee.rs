//! Watches everything, and panics at a broken promise.

use std::collections::{BTreeMap, BTreeSet};

use forkyard_catalog::*;
use forkyard_catalog_testkit::invariants;
use forkyard_model::*;

use crate::bucket::{Bucket, Contents};
use crate::host::Host;

/// A run of the seeds in which any of these is rare has shown too little.
pub const EVENTS: [&str; 14] = [
    "adoption",
    "borrowed start",
    "clock drift",
    "delete",
    "drain",
    "election",
    "failover",
    "guest crash",
    "partition",
    "pause",
    "reboot",
    "removal",
    "stall",
    "store outage",
];

type RunName = (SandboxId, Epoch);

#[derive(Default)]
pub struct Referee {
    pub counts: BTreeMap<&'static str, u64>,
    /// What each run that was ever ready holds.
    contents: BTreeMap<RunName, Contents>,
    has_served: BTreeSet<RunName>,
    /// Those whose sandbox goes on without them, though no user threw them away.
    replaced: BTreeSet<RunName>,
    durable: BTreeMap<SnapshotId, Contents>,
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
        }
    }

    fn saw_pause(&mut self, old: &Sandbox, command: &Command, new: &Sandbox) {
        let run = (old.id.clone(), old.epoch);
        if old.pausing() == Some(new.snapshot) {
            let (kept, held) = (self.durable[&new.snapshot], self.contents[&run]);
            assert_eq!(kept, held, "the pause of {run:?} lacks a write");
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
