//! Brings the runs and snapshots on this host in line with the newest assignment.
//!
//! The [`AcceptedOrders`] decides what to do, and this does it. It is never dropped while the process lives,
//! since that would have the pager release snapshots that the next worker could adopt.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use forkyard_catalog::{Assignment, CaptureOrder, RunOrder, SnapshotLocation};
use forkyard_egress::Egress;
use forkyard_model::{Epoch, Revision, SandboxId, SnapshotId};
use forkyard_worker_core::AcceptedOrders;
use tokio::sync::watch;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::control::membership::Membership;
use crate::host::pressure::Refusal;
use crate::machine::spares::Spares;
use crate::machine::{Blueprint, CaptureOptions, FlushFor};
use crate::recovery::Legacy;
use crate::run::{Origin, Run, SOURCE_ENDED, Stories};
use crate::snapshot::checkpoints;
use crate::snapshot::holds::Uses;
use crate::snapshot::{self, Shipment, Snapshot};

/// The runs and captures as of one revision of the assignment.
#[derive(Default)]
pub struct Table {
    pub revision: Revision,
    runs: HashMap<SandboxId, Arc<Run>>,
    /// The snapshots that are pending here.
    pub captures: HashMap<SnapshotId, Arc<Snapshot>>,
    /// Each is cancelled when that upload ends, which may be after its order is closed.
    pub uploads: HashMap<SnapshotId, CancellationToken>,
    /// Those of runs that have just ended too.
    pub stories: Option<Stories>,
}

impl Table {
    pub fn get(&self, sandbox: &SandboxId, epoch: Epoch) -> Option<Arc<Run>> {
        self.runs.get(sandbox).filter(|run| run.epoch == epoch).cloned()
    }

    /// The footprint of each run that is ready.
    pub fn guests(&self) -> Vec<(u32, u64)> {
        self.runs.values().filter_map(|run| run.footprint()).collect()
    }
}

pub type Runs = watch::Receiver<Table>;

pub struct Reconciler {
    ledger: AcceptedOrders,
    /// Until the first assignment.
    legacy: Option<Legacy>,
    /// Those in the ledger.
    runs: HashMap<(SandboxId, Epoch), Arc<Run>>,
    table: watch::Sender<Table>,
    snapshots: HashMap<SnapshotId, Tracked>,
    spares: Arc<Spares>,
    membership: Arc<Membership>,
    egress: Arc<Egress>,
    refusal: Refusal,
    uses: Uses,
    stories: Stories,
}

/// A snapshot, and which orders about it have been taken up.
struct Tracked {
    snapshot: Arc<Snapshot>,
    /// The last revision that named it.
    wanted_at: Revision,
    /// Says that the order is closed, when this is dropped.
    capturing: Option<DropGuard>,
    borrowing: bool,
    warming: bool,
    dropping: bool,
}

impl Reconciler {
    pub fn new(
        legacy: Legacy,
        spares: Arc<Spares>,
        membership: Arc<Membership>,
        egress: Arc<Egress>,
        refusal: Refusal,
        uses: Uses,
    ) -> (Self, Runs) {
        let (table, observed) = watch::channel(Table::default());
        let ledger =
            AcceptedOrders::adopting(legacy.runs.iter().map(|it| (it.sandbox.clone(), it.epoch)));
        let (legacy, runs, snapshots) = (Some(legacy), HashMap::new(), HashMap::new());
        let stories = Stories::new(membership.caller.worker.clone(), membership.store.clone());
        (
            Self {
                ledger,
                legacy,
                runs,
                table,
                snapshots,
                spares,
                membership,
                egress,
                refusal,
                uses,
                stories,
            },
            observed,
        )
    }

    pub async fn follow(mut self, mut assignments: watch::Receiver<Arc<Assignment>>) {
        while assignments.changed().await.is_ok() {
            let assignment = assignments.borrow_and_update().clone();
            self.reconcile(&assignment);
        }
        std::future::pending().await
    }

    fn reconcile(&mut self, assignment: &Assignment) {
        let Some(steps) = self.ledger.reconcile(assignment) else { return };
        let (revision, cue) = (assignment.revision, CancellationToken::new());
        let mut uploads = self.table.borrow().uploads.clone();
        uploads.retain(|_, ended| !ended.is_cancelled());
        let stories = Some(self.stories.clone());
        let mut table = Table { revision, uploads, stories, ..Table::default() };
        if let Some(legacy) = self.legacy.take() {
            self.adopt(legacy, assignment, &cue, &mut table);
        }

        let replaced: HashSet<_> = steps.stop.iter().map(|(sandbox, _)| sandbox).collect();
        for order in steps.start {
            let snapshot = self.track(order.snapshot, revision).snapshot.clone();
            // A rollback takes the room of the run that it ends, and refusing it could lose both.
            let refusal = self.refusal.borrow().clone();
            let refusal = refusal.filter(|_| !replaced.contains(&order.sandbox));
            let env = self.membership.keys.open_env(&order.team, &order.sealed_env);
            let refusal = refusal.or(env.as_ref().err().map(ToString::to_string));
            let opened = RunOrder { env: env.unwrap_or_default(), ..order.clone() };
            let origin = Origin::Ordered { order: opened.into(), snapshot, refusal };
            self.begin((order.sandbox.clone(), order.epoch), origin, &cue);
        }
        for order in &assignment.runs {
            self.find_snapshot(order, revision);
            if let Some(run) = self.runs.get(&(order.sandbox.clone(), order.epoch)) {
                run.obey(order, &self.membership.keys);
                table.runs.insert(order.sandbox.clone(), run.clone());
            }
        }
        for order in steps.capture {
            self.take_up(order, assignment, &mut table);
        }
        for order in &assignment.captures {
            let snapshot = self.track(order.snapshot, revision).snapshot.clone();
            table.captures.insert(order.snapshot, snapshot);
        }
        assignment.runs.iter().for_each(|order| self.bound_checkpoints(order));
        for order in &assignment.templates {
            self.spares.expect(Blueprint { shape: order.shape, hardware: order.hardware.clone() });
            let tracked = self.track(order.snapshot, revision);
            if !std::mem::replace(&mut tracked.warming, true) {
                tokio::spawn(tracked.snapshot.clone().warm());
            }
        }
        self.snapshots.retain(|_, tracked| tracked.wanted_at == revision);

        self.table.send_replace(table);
        steps.stop.iter().filter_map(|run| self.runs.remove(run)).for_each(|run| run.stop());
        self.membership.fence.applied(revision);
        cue.cancel();
    }

    fn begin(&mut self, name: (SandboxId, Epoch), origin: Origin, cue: &CancellationToken) {
        let run = Run::begin(
            origin,
            cue.clone(),
            self.spares.clone(),
            self.membership.clone(),
            self.egress.clone(),
            &self.stories,
        );
        self.runs.insert(name, run.into());
    }

    /// What the first assignment does not name is let go in the same pass.
    fn adopt(
        &mut self,
        legacy: Legacy,
        first: &Assignment,
        cue: &CancellationToken,
        table: &mut Table,
    ) {
        let ordered: HashSet<_> = first.captures.iter().map(|order| order.snapshot).collect();
        for held in &legacy.snapshots {
            let snapshot = self.track(held.id, Revision::default()).snapshot.clone();
            held.changed.into_iter().for_each(|changed| snapshot.sealed(changed));
            if held.owed && !ordered.contains(&held.id) {
                snapshot.settle(Ok(()));
                drop(self.see_through(snapshot, Some(true), table));
            }
        }
        let sealed = legacy.snapshots.iter().filter(|held| held.changed.is_some());
        let sealed: HashSet<_> = sealed.map(|held| held.id).collect();
        let pauses: HashMap<_, _> =
            first.runs.iter().map(|run| ((run.sandbox.clone(), run.epoch), run.pausing)).collect();
        for record in legacy.runs {
            let name = (record.sandbox.clone(), record.epoch);
            let held_for =
                pauses.get(&name).and_then(|pause| pause.filter(|id| sealed.contains(id)));
            self.begin(name, Origin::Adopted { record, held_for }, cue);
        }
    }

    fn find_snapshot(&mut self, order: &RunOrder, revision: Revision) {
        let tracked = self.track(order.snapshot, revision);
        match &order.snapshot_location {
            SnapshotLocation::Store => tracked.snapshot.settle(Ok(())),
            SnapshotLocation::Lent(lender) if !std::mem::replace(&mut tracked.borrowing, true) => {
                tokio::spawn(tracked.snapshot.clone().borrow(lender.clone()));
            }
            SnapshotLocation::Lent(_) | SnapshotLocation::Here => {}
        }
    }

    fn take_up(&mut self, order: &CaptureOrder, assignment: &Assignment, table: &mut Table) {
        let snapshot = self.track(order.snapshot, table.revision).snapshot.clone();
        order.ordered_by.into_iter().for_each(|trace| _ = snapshot.ordered_by.set(trace));
        // Pauses and saves free or protect state, so they go on under pressure.
        let refusal = self.refusal.borrow().clone().filter(|_| !order.publish || order.lent);
        match (self.runs.get(&(order.source.clone(), order.epoch)), refusal) {
            // The last worker made it, and children may be running from it.
            _ if snapshot.changed.get().is_some() => {}
            (Some(_), Some(reason)) => snapshot.settle(Err(reason)),
            (Some(run), None) => {
                let templates = || assignment.templates.iter().map(|it| it.snapshot).collect();
                let compact_sparing = order.compact.then(templates);
                // A pause, a kept snapshot or an autosave may later be booted without its memory.
                let flush = (order.publish && !order.lent).then_some(FlushFor::Snapshot);
                let how = CaptureOptions { contents: order.contents, flush, compact_sparing };
                run.capture(snapshot.clone(), how);
            }
            (None, _) if order.lent => {
                snapshot.settle(Err("the worker has restarted, or the parent has ended".into()))
            }
            (None, _) => snapshot.settle(Err(SOURCE_ENDED.into())),
        }
        let wanted = self.see_through(snapshot, order.publish.then_some(order.lent), table);
        self.track(order.snapshot, table.revision).capturing = Some(wanted);
    }

    /// `lent` is set if it is to be uploaded. Dropping the guard says that its order is closed.
    fn see_through(
        &self,
        snapshot: Arc<Snapshot>,
        lent: Option<bool>,
        table: &mut Table,
    ) -> DropGuard {
        let (unwanted, ended) = (CancellationToken::new(), CancellationToken::new());
        let shipment = lent.map(|lent| {
            table.uploads.insert(snapshot.id, ended.clone());
            Shipment { lent, unwanted: unwanted.clone(), under_way: ended.drop_guard() }
        });
        tokio::spawn(snapshot.see_through(shipment, self.membership.clone()));
        unwanted.drop_guard()
    }

    fn bound_checkpoints(&mut self, RunOrder { sandbox, shape, checkpoints, .. }: &RunOrder) {
        let in_all = |id| Some(self.snapshots.get(id)?.snapshot.changed.get()?.in_all);
        let totals: Vec<_> = checkpoints.iter().map_while(in_all).collect();
        for &id in &checkpoints[..checkpoints::excess(*shape, &totals)] {
            let tracked = self.snapshots.get_mut(&id);
            if tracked.is_some_and(|tracked| !std::mem::replace(&mut tracked.dropping, true)) {
                let reason = checkpoints::TOO_LARGE;
                tracing::info!(%sandbox, snapshot = %id, reason);
                tokio::spawn(snapshot::abandon(id, reason.into(), self.membership.clone()));
            }
        }
    }

    fn track(&mut self, id: SnapshotId, revision: Revision) -> &mut Tracked {
        let tracked = self.snapshots.entry(id).or_insert_with(|| Tracked {
            snapshot: Snapshot::awaited(id, self.spares.factory.pager.clone(), &self.uses),
            wanted_at: revision,
            capturing: None,
            borrowing: false,
            warming: false,
            dropping: false,
        });
        tracked.wanted_at = revision;
        tracked
    }
}
