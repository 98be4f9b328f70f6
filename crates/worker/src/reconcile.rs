//! Brings the runs and snapshots on this host in line with the newest assignment.
//!
//! [`AcceptedOrders`] decides what to do, and the [`Reconciler`] does it. One task owns the
//! reconciler, and a pass over an assignment never waits: it only spawns tasks and sends them
//! requests. Others see the result as a [`RunTable`].
//!
//! The reconciler is never dropped while the process lives, because the pager would then release
//! snapshots that the next worker could adopt. It writes nothing down. After a crash, the next one
//! starts from what the pager has, and from its first assignment.

mod table;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use forkyard_catalog::{Assignment, CaptureOrder, RunOrder, SnapshotLocation};
use forkyard_egress::Egress;
use forkyard_model::{Epoch, Revision, SandboxId, SnapshotId};
use forkyard_worker_core::AcceptedOrders;
pub use table::{RunTable, Runs};
use tokio::sync::watch;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::control::membership::Membership;
use crate::host::pressure::Pressure;
use crate::machine::{CaptureOptions, FlushFor, MachineSpec, Spares};
use crate::recovery::Recovered;
use crate::resources::cores;
use crate::run::{
    OpenedOrder, Origin, Run, RunIdentity, RunServices, SOURCE_ENDED, Stories, Turns,
};
use crate::snapshot::holds::Uses;
use crate::snapshot::publish::{self, UploadOrder, UploadPurpose};
use crate::snapshot::{Snapshot, checkpoints};

pub struct Reconciler {
    accepted: AcceptedOrders,
    /// What the last worker left, until the first assignment has adopted it.
    recovered: Option<Recovered>,
    /// The runs whose orders are in `accepted`.
    runs: HashMap<(SandboxId, Epoch), Arc<Run>>,
    table: watch::Sender<RunTable>,
    snapshots: HashMap<SnapshotId, TrackedSnapshot>,
    services: RunServices,
    uses: Uses,
}

/// A snapshot, and which tasks have already been started for it.
struct TrackedSnapshot {
    snapshot: Arc<Snapshot>,
    /// The last revision that named the snapshot.
    wanted_at: Revision,
    /// Dropping this guard tells the snapshot's upload that its order is closed.
    capturing: Option<DropGuard>,
    borrowing: bool,
    warming: bool,
    dropping: bool,
}

/// Where a capture goes once it has been taken.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Destination {
    /// The capture is a checkpoint, or is for children on this host, and is not uploaded.
    ThisHost,
    Store(UploadPurpose),
}

impl Destination {
    fn of(order: &CaptureOrder) -> Self {
        match (order.publish, order.lent) {
            (false, _) => Self::ThisHost,
            (true, false) => Self::Store(UploadPurpose::Save),
            (true, true) => Self::Store(UploadPurpose::Loan),
        }
    }
}

impl Reconciler {
    pub fn new(
        recovered: Recovered,
        spares: Arc<Spares>,
        membership: Arc<Membership>,
        egress: Arc<Egress>,
        pressure: Arc<Pressure>,
        uses: Uses,
    ) -> (Self, Runs) {
        let (table, observed) = watch::channel(RunTable::default());
        let accepted = AcceptedOrders::adopting(
            recovered.runs.iter().map(|it| (it.sandbox.clone(), it.epoch)),
        );
        let stories = Stories::new(membership.caller.worker.clone(), membership.store.clone());
        let reconciler = Self {
            accepted,
            recovered: Some(recovered),
            runs: HashMap::new(),
            table,
            snapshots: HashMap::new(),
            services: RunServices {
                turns: Turns::new(cores() + 1).into(),
                pressure,
                spares,
                membership,
                egress,
                stories,
            },
            uses,
        };
        (reconciler, observed)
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
        let revision = assignment.revision;
        // New runs wait until this pass has given them their orders and captures.
        let go_ahead = CancellationToken::new();
        let mut uploads = self.table.borrow().uploads.clone();
        uploads.retain(|_, ended| !ended.is_cancelled());
        let stories = Some(self.services.stories.clone());
        let mut table = RunTable { revision, uploads, stories, ..RunTable::default() };
        if let Some(recovered) = self.recovered.take() {
            self.adopt(recovered, assignment, &go_ahead, &mut table);
        }

        let replaced: HashSet<_> = steps.stop.iter().map(|(sandbox, _)| sandbox).collect();
        for order in steps.start {
            let origin = self.origin_of(order, replaced.contains(&order.sandbox), revision);
            self.spawn_run(order.into(), origin, &go_ahead);
        }
        for order in &assignment.runs {
            self.find_snapshot(order, revision);
            if let Some(run) = self.runs.get(&(order.sandbox.clone(), order.epoch)) {
                run.apply_order(order, &self.services.membership.keys);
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
            self.services
                .spares
                .expect(MachineSpec { shape: order.shape, hardware: order.hardware.clone() });
            let tracked = self.track(order.snapshot, revision);
            if !std::mem::replace(&mut tracked.warming, true) {
                tokio::spawn(tracked.snapshot.clone().warm());
            }
        }
        self.snapshots.retain(|_, tracked| tracked.wanted_at == revision);

        self.table.send_replace(table);
        steps.stop.iter().filter_map(|run| self.runs.remove(run)).for_each(|run| run.stop());
        self.services.membership.fence.applied(revision);
        go_ahead.cancel();
    }

    /// Decides whether a new run starts. `replaces_a_run` says that the same assignment ends an
    /// earlier run of its sandbox.
    fn origin_of(&mut self, order: &RunOrder, replaces_a_run: bool, revision: Revision) -> Origin {
        let snapshot = self.track(order.snapshot, revision).snapshot.clone();
        // A rollback takes the room of the run that it ends, and refusing it could lose both.
        if !replaces_a_run && let Err(reason) = self.services.pressure.check_size(order.shape) {
            return Origin::Refused { reason };
        }
        match OpenedOrder::open(order, replaces_a_run, &self.services.membership.keys) {
            Ok(order) => Origin::Ordered { order: order.into(), snapshot },
            Err(error) => Origin::Refused { reason: error.to_string() },
        }
    }

    fn spawn_run(&mut self, identity: RunIdentity, origin: Origin, go_ahead: &CancellationToken) {
        let name = (identity.sandbox.clone(), identity.epoch);
        let run = Run::spawn(identity, origin, go_ahead.clone(), &self.services);
        self.runs.insert(name, run.into());
    }

    /// Takes over what the last worker left. The same pass then stops or releases whatever the
    /// first assignment does not name.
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
                drop(self.finish_capture(snapshot, Destination::Store(UploadPurpose::Loan), table));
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
            let origin = Origin::Adopted { machine: record.machine, paused_for };
            self.spawn_run((&record).into(), origin, go_ahead);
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
        let destination = Destination::of(order);
        let is_save = destination == Destination::Store(UploadPurpose::Save);
        // Under pressure, pauses and saves go on, since they free or protect state. So does a
        // fork's capture, whose children wait for room or run elsewhere.
        let is_for_children =
            || order.lent || assignment.runs.iter().any(|run| run.snapshot == order.snapshot);
        let refusal = self.services.pressure.refusal().filter(|_| !is_save && !is_for_children());
        match (self.runs.get(&(order.source.clone(), order.epoch)), refusal) {
            // The last worker took this capture, and children may be running from it.
            _ if snapshot.changed.get().is_some() => {}
            (Some(_), Some(reason)) => snapshot.resolve(Err(reason)),
            (Some(run), None) => {
                let templates = || assignment.templates.iter().map(|it| it.snapshot).collect();
                let compact_exempt = order.compact.then(templates);
                // A pause, a kept snapshot or an autosave may later be booted without its memory.
                let purpose =
                    if order.is_autosave { FlushFor::Autosave } else { FlushFor::Snapshot };
                let flush = is_save.then_some(purpose);
                let options = CaptureOptions { contents: order.contents, flush, compact_exempt };
                run.queue_capture(snapshot.clone(), options);
            }
            (None, _) if order.lent => {
                snapshot.resolve(Err("the worker has restarted, or the parent has ended".into()))
            }
            (None, _) => snapshot.resolve(Err(SOURCE_ENDED.into())),
        }
        let wanted = self.finish_capture(snapshot, destination, table);
        self.track(order.snapshot, table.revision).capturing = Some(wanted);
    }

    /// Spawns the task that waits for a capture, uploads it if it is meant for the store, and
    /// tells control the outcome. Dropping the guard tells that task that the order is closed.
    fn finish_capture(
        &self,
        snapshot: Arc<Snapshot>,
        destination: Destination,
        table: &mut RunTable,
    ) -> DropGuard {
        let order_closed = CancellationToken::new();
        let upload = match destination {
            Destination::ThisHost => None,
            Destination::Store(purpose) => {
                let ended = CancellationToken::new();
                table.uploads.insert(snapshot.id, ended.clone());
                Some(UploadOrder {
                    purpose,
                    order_closed: order_closed.clone(),
                    under_way: ended.drop_guard(),
                })
            }
        };
        tokio::spawn(publish::finish_capture(snapshot, upload, self.services.membership.clone()));
        order_closed.drop_guard()
    }

    fn bound_checkpoints(&mut self, RunOrder { sandbox, shape, checkpoints, .. }: &RunOrder) {
        let in_all = |id| Some(self.snapshots.get(id)?.snapshot.changed.get()?.in_all);
        let totals: Vec<_> = checkpoints.iter().map_while(in_all).collect();
        for &id in &checkpoints[..checkpoints::excess(*shape, &totals)] {
            let tracked = self.snapshots.get_mut(&id);
            if tracked.is_some_and(|tracked| !std::mem::replace(&mut tracked.dropping, true)) {
                let reason = checkpoints::TOO_LARGE;
                tracing::info!(%sandbox, snapshot = %id, reason);
                tokio::spawn(publish::abandon(id, reason.into(), self.services.membership.clone()));
            }
        }
    }

    fn track(&mut self, id: SnapshotId, revision: Revision) -> &mut TrackedSnapshot {
        let tracked = self.snapshots.entry(id).or_insert_with(|| TrackedSnapshot {
            snapshot: Snapshot::awaited(id, self.services.spares.factory.pager.clone(), &self.uses),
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
