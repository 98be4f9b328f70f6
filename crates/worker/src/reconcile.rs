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
use crate::machine::Spares;
use crate::machine::{CaptureOptions, FlushFor, MachineSpec};
use crate::recovery::Recovered;
use crate::run::{Origin, Run, SOURCE_ENDED, Stories};
use crate::snapshot::checkpoints;
use crate::snapshot::holds::Uses;
use crate::snapshot::{self, Snapshot, UploadOrder};

/// The runs and captures as of one revision of the assignment.
#[derive(Default)]
pub struct RunTable {
    pub revision: Revision,
    runs: HashMap<SandboxId, Arc<Run>>,
    /// The snapshots that are pending here.
    pub captures: HashMap<SnapshotId, Arc<Snapshot>>,
    /// Each is cancelled when that upload ends, which may be after its order is closed.
    pub uploads: HashMap<SnapshotId, CancellationToken>,
    /// Those of runs that have just ended too.
    pub stories: Option<Stories>,
}

impl RunTable {
    pub fn get(&self, sandbox: &SandboxId, epoch: Epoch) -> Option<Arc<Run>> {
        self.runs.get(sandbox).filter(|run| run.epoch == epoch).cloned()
    }

    /// The footprint of each run that is ready.
    pub fn guests(&self) -> Vec<(u32, u64)> {
        self.runs.values().filter_map(|run| run.footprint()).collect()
    }
}

pub type Runs = watch::Receiver<RunTable>;

pub struct Reconciler {
    accepted: AcceptedOrders,
    /// Until the first assignment.
    recovered: Option<Recovered>,
    /// Those in the ledger.
    runs: HashMap<(SandboxId, Epoch), Arc<Run>>,
    table: watch::Sender<RunTable>,
    snapshots: HashMap<SnapshotId, TrackedSnapshot>,
    spares: Arc<Spares>,
    membership: Arc<Membership>,
    egress: Arc<Egress>,
    refusal: Refusal,
    uses: Uses,
    stories: Stories,
}

/// A snapshot, and which orders about it have been taken up.
struct TrackedSnapshot {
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
        recovered: Recovered,
        spares: Arc<Spares>,
        membership: Arc<Membership>,
        egress: Arc<Egress>,
        refusal: Refusal,
        uses: Uses,
    ) -> (Self, Runs) {
        let (table, observed) = watch::channel(RunTable::default());
        let accepted = AcceptedOrders::adopting(
            recovered.runs.iter().map(|it| (it.sandbox.clone(), it.epoch)),
        );
        let (recovered, runs, snapshots) = (Some(recovered), HashMap::new(), HashMap::new());
        let stories = Stories::new(membership.caller.worker.clone(), membership.store.clone());
        (
            Self {
                accepted,
                recovered,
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
        let Some(steps) = self.accepted.reconcile(assignment) else { return };
        let (revision, go_ahead) = (assignment.revision, CancellationToken::new());
        let mut uploads = self.table.borrow().uploads.clone();
        uploads.retain(|_, ended| !ended.is_cancelled());
        let stories = Some(self.stories.clone());
        let mut table = RunTable { revision, uploads, stories, ..RunTable::default() };
        if let Some(recovered) = self.recovered.take() {
            self.adopt(recovered, assignment, &go_ahead, &mut table);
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
            self.begin((order.sandbox.clone(), order.epoch), origin, &go_ahead);
        }
        for order in &assignment.runs {
            self.find_snapshot(order, revision);
            if let Some(run) = self.runs.get(&(order.sandbox.clone(), order.epoch)) {
                run.apply_order(order, &self.membership.keys);
                table.runs.insert(order.sandbox.clone(), run.clone());
            }
        }
        for order in steps.capture {
            self.start_capture(order, assignment, &mut table);
        }
        for order in &assignment.captures {
            let snapshot = self.track(order.snapshot, revision).snapshot.clone();
            table.captures.insert(order.snapshot, snapshot);
        }
        assignment.runs.iter().for_each(|order| self.bound_checkpoints(order));
        for order in &assignment.templates {
            self.spares
                .expect(MachineSpec { shape: order.shape, hardware: order.hardware.clone() });
            let tracked = self.track(order.snapshot, revision);
            if !std::mem::replace(&mut tracked.warming, true) {
                tokio::spawn(tracked.snapshot.clone().warm());
            }
        }
        self.snapshots.retain(|_, tracked| tracked.wanted_at == revision);

        self.table.send_replace(table);
        steps.stop.iter().filter_map(|run| self.runs.remove(run)).for_each(|run| run.stop());
        self.membership.fence.applied(revision);
        go_ahead.cancel();
    }

    fn begin(&mut self, name: (SandboxId, Epoch), origin: Origin, go_ahead: &CancellationToken) {
        let run = Run::begin(
            origin,
            go_ahead.clone(),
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
        recovered: Recovered,
        first: &Assignment,
        go_ahead: &CancellationToken,
        table: &mut RunTable,
    ) {
        let ordered: HashSet<_> = first.captures.iter().map(|order| order.snapshot).collect();
        for kept in &recovered.snapshots {
            let snapshot = self.track(kept.id, Revision::default()).snapshot.clone();
            kept.changed.into_iter().for_each(|changed| snapshot.captured(changed));
            if kept.owed && !ordered.contains(&kept.id) {
                snapshot.resolve(Ok(()));
                drop(self.finish_capture(snapshot, Some(true), table));
            }
        }
        let captured = recovered.snapshots.iter().filter(|kept| kept.changed.is_some());
        let captured: HashSet<_> = captured.map(|kept| kept.id).collect();
        let pauses: HashMap<_, _> =
            first.runs.iter().map(|run| ((run.sandbox.clone(), run.epoch), run.pausing)).collect();
        for record in recovered.runs {
            let name = (record.sandbox.clone(), record.epoch);
            let paused_for =
                pauses.get(&name).and_then(|pause| pause.filter(|id| captured.contains(id)));
            self.begin(name, Origin::Adopted { record, paused_for }, go_ahead);
        }
    }

    fn find_snapshot(&mut self, order: &RunOrder, revision: Revision) {
        let tracked = self.track(order.snapshot, revision);
        match &order.snapshot_location {
            SnapshotLocation::Store => tracked.snapshot.resolve(Ok(())),
            SnapshotLocation::Lent(lender) if !std::mem::replace(&mut tracked.borrowing, true) => {
                tokio::spawn(tracked.snapshot.clone().borrow(lender.clone()));
            }
            SnapshotLocation::Lent(_) | SnapshotLocation::Here => {}
        }
    }

    fn start_capture(
        &mut self,
        order: &CaptureOrder,
        assignment: &Assignment,
        table: &mut RunTable,
    ) {
        let snapshot = self.track(order.snapshot, table.revision).snapshot.clone();
        order.ordered_by.into_iter().for_each(|trace| _ = snapshot.ordered_by.set(trace));
        // Pauses and saves free or protect state, so they go on under pressure.
        let refusal = self.refusal.borrow().clone().filter(|_| !order.publish || order.lent);
        match (self.runs.get(&(order.source.clone(), order.epoch)), refusal) {
            // The last worker made it, and children may be running from it.
            _ if snapshot.changed.get().is_some() => {}
            (Some(_), Some(reason)) => snapshot.resolve(Err(reason)),
            (Some(run), None) => {
                let templates = || assignment.templates.iter().map(|it| it.snapshot).collect();
                let compact_sparing = order.compact.then(templates);
                // A pause, a kept snapshot or an autosave may later be booted without its memory.
                let flush = (order.publish && !order.lent).then_some(FlushFor::Snapshot);
                let how = CaptureOptions { contents: order.contents, flush, compact_sparing };
                run.capture(snapshot.clone(), how);
            }
            (None, _) if order.lent => {
                snapshot.resolve(Err("the worker has restarted, or the parent has ended".into()))
            }
            (None, _) => snapshot.resolve(Err(SOURCE_ENDED.into())),
        }
        let wanted = self.finish_capture(snapshot, order.publish.then_some(order.lent), table);
        self.track(order.snapshot, table.revision).capturing = Some(wanted);
    }

    /// `lent` is set if it is to be uploaded. Dropping the guard says that its order is closed.
    fn finish_capture(
        &self,
        snapshot: Arc<Snapshot>,
        lent: Option<bool>,
        table: &mut RunTable,
    ) -> DropGuard {
        let (unwanted, ended) = (CancellationToken::new(), CancellationToken::new());
        let upload = lent.map(|lent| {
            table.uploads.insert(snapshot.id, ended.clone());
            UploadOrder { lent, unwanted: unwanted.clone(), under_way: ended.drop_guard() }
        });
        tokio::spawn(snapshot.finish_capture(upload, self.membership.clone()));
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

    fn track(&mut self, id: SnapshotId, revision: Revision) -> &mut TrackedSnapshot {
        let tracked = self.snapshots.entry(id).or_insert_with(|| TrackedSnapshot {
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
