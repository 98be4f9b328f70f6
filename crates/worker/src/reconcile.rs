//! Brings the runs and snapshots on this host in line with the newest assignment.
//!
//! Each order is carried out once. A run that has failed stays in the table until control takes it
//! out of the assignment: starting it again would silently roll its sandbox back.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use forkyard_catalog::{Assignment, CaptureOrder, RunOrder, Whereabouts};
use forkyard_model::{Epoch, Revision, SandboxId, SnapshotId};
use tokio::sync::watch;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::checkpoints;
use crate::machine::Workshop;
use crate::membership::Membership;
use crate::pager::Pager;
use crate::run::{Run, SOURCE_ENDED};
use crate::snapshot::{self, Shipment, Snapshot};
use crate::spares::Spares;

/// The runs and captures as of one revision of the assignment.
#[derive(Default)]
pub struct Table {
    pub revision: Revision,
    runs: HashMap<SandboxId, Arc<Run>>,
    /// The snapshots that are pending here.
    pub captures: HashMap<SnapshotId, Arc<Snapshot>>,
    /// Each is cancelled when that upload ends, which may be after its order is closed.
    pub uploads: HashMap<SnapshotId, CancellationToken>,
}

impl Table {
    pub fn get(&self, sandbox: &SandboxId, epoch: Epoch) -> Option<Arc<Run>> {
        self.runs.get(sandbox).filter(|run| run.epoch == epoch).cloned()
    }
}

pub type Runs = watch::Receiver<Table>;

pub struct Reconciler {
    table: watch::Sender<Table>,
    snapshots: HashMap<SnapshotId, Tracked>,
    spares: Arc<Spares>,
    membership: Arc<Membership>,
    pager: Pager,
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
    pub fn new(workshop: Workshop, membership: Arc<Membership>, spare_vmms: usize) -> (Self, Runs) {
        let (table, runs) = watch::channel(Table::default());
        let pager = workshop.pager.clone();
        let spares = Spares::start(workshop, spare_vmms);
        (Self { table, snapshots: HashMap::new(), spares, membership, pager }, runs)
    }

    pub async fn follow(mut self, mut assignments: watch::Receiver<Arc<Assignment>>) {
        while assignments.changed().await.is_ok() {
            let assignment = assignments.borrow_and_update().clone();
            self.reconcile(&assignment);
        }
    }

    fn reconcile(&mut self, assignment: &Assignment) {
        let revision = assignment.revision;
        let mut runs = HashMap::with_capacity(assignment.runs.len());
        for order in &assignment.runs {
            let tracked = self.track(order.snapshot, revision);
            let snapshot = tracked.snapshot.clone();
            match &order.whereabouts {
                Whereabouts::Store => snapshot.settle(Ok(())),
                Whereabouts::Lent(lender) if !std::mem::replace(&mut tracked.borrowing, true) => {
                    tokio::spawn(snapshot.clone().borrow(lender.clone()));
                }
                Whereabouts::Lent(_) | Whereabouts::Here => {}
            }
            let known = self.table.borrow().get(&order.sandbox, order.epoch);
            let run = known.unwrap_or_else(|| {
                let (spares, membership) = (self.spares.clone(), self.membership.clone());
                Arc::new(Run::start(order.clone(), snapshot, spares, membership))
            });
            run.set_pausing(order.pausing);
            runs.insert(order.sandbox.clone(), run);
        }
        let mut uploads = self.table.borrow().uploads.clone();
        uploads.retain(|_, ended| !ended.is_cancelled());
        let mut table = Table { revision, runs, captures: HashMap::new(), uploads };
        // A guest stays stopped from a pause's capture on, so any other must be queued before it.
        let pauses: HashSet<_> = assignment.runs.iter().filter_map(|run| run.pausing).collect();
        let (last, first): (Vec<_>, Vec<_>) =
            assignment.captures.iter().partition(|order| pauses.contains(&order.snapshot));
        for order in first.into_iter().chain(last) {
            let snapshot = self.take_up(order, &mut table);
            table.captures.insert(order.snapshot, snapshot);
        }
        assignment.runs.iter().for_each(|order| self.bound_checkpoints(order));
        for order in &assignment.templates {
            self.spares.expect(order.shape);
            let tracked = self.track(order.snapshot, revision);
            if !std::mem::replace(&mut tracked.warming, true) {
                tokio::spawn(tracked.snapshot.clone().warm());
            }
        }
        self.snapshots.retain(|_, tracked| tracked.wanted_at == revision);

        let before = self.table.send_replace(table);
        let table = self.table.borrow();
        for (sandbox, run) in &before.runs {
            if table.get(sandbox, run.epoch).is_none() {
                run.stop();
            }
        }
    }

    fn take_up(&mut self, order: &CaptureOrder, table: &mut Table) -> Arc<Snapshot> {
        // One assignment can bring both a fork and the end of its parent.
        let source = table.get(&order.source, order.epoch);
        let source = source.or_else(|| self.table.borrow().get(&order.source, order.epoch));
        let membership = self.membership.clone();
        let tracked = self.track(order.snapshot, table.revision);
        let snapshot = tracked.snapshot.clone();
        if tracked.capturing.is_none() {
            let (unwanted, ended) = (CancellationToken::new(), CancellationToken::new());
            tracked.capturing = Some(unwanted.clone().drop_guard());
            match source {
                Some(run) => run.capture(snapshot.clone(), order.contents),
                None if order.lent => {
                    snapshot.settle(Err("the worker has restarted, or the parent has ended".into()))
                }
                None => snapshot.settle(Err(SOURCE_ENDED.into())),
            }
            let shipment = order.publish.then(|| {
                table.uploads.insert(order.snapshot, ended.clone());
                Shipment { lent: order.lent, unwanted, under_way: ended.drop_guard() }
            });
            tokio::spawn(snapshot.clone().see_through(shipment, membership));
        }
        snapshot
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
            snapshot: Snapshot::awaited(id, self.pager.clone()),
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
