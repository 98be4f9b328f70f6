//! The calls by which operators look at workers and the store, and drain and remove workers.

use std::collections::BTreeSet;

use forkyard_catalog::{Command, Planner, Rejection, Row, Worker};
use forkyard_model::Object;
use forkyard_rpc::control::*;

use crate::backups::backup_info;
use crate::context::RequestContext;
use crate::node::{Node, now};
use crate::store::BackupLists;

impl Node {
    pub(super) async fn overview(&self, _: &RequestContext, (): ()) -> Answer<Overview> {
        let cluster = self.cluster()?;
        self.read_with_leases(|planner| {
            let Planner { catalog, leases, term_age, .. } = planner;
            let status = |worker: &Worker| WorkerStatus {
                offer: (*worker.offer).clone(),
                silent: worker.silent,
                draining: worker.draining.is_some(),
                refusing: leases.refusal(worker).map(str::to_owned),
                lease_age: leases.age(worker, term_age),
                sandboxes: planner.runs_on(&worker.offer.name).count(),
                holds: catalog.holds_of(&worker.offer.name),
                reserved: catalog.reserved_on(&worker.offer.name),
                memory: leases.memory(worker).map(|report| report.totals),
            };
            Ok(Overview {
                cluster,
                level: catalog.level(),
                workers: catalog.workers().map(status).collect(),
                backups: catalog
                    .backups()
                    .filter_map(|backup| backup_info(cluster, backup))
                    .collect(),
                restore_origin: catalog.restore_origin().cloned(),
            })
        })
        .await
    }

    pub(super) async fn drain(
        &self,
        context: &RequestContext,
        Drain { worker, draining }: Drain,
    ) -> Answer<()> {
        self.write(context, Command::Drain { worker, draining, now: now() }).await
    }

    pub(super) async fn worker_load(
        &self,
        _: &RequestContext,
        worker: WorkerName,
    ) -> Answer<WorkerLoad> {
        self.read_with_leases(|planner| {
            planner.catalog.known_worker(&worker)?;
            let with_obstacle = |id: &_| {
                let obstacle = planner.next_move(id, SnapshotId([0; 16])).err();
                (Clone::clone(id), obstacle.map(|rejection| rejection.to_string()))
            };
            Ok(WorkerLoad {
                sandboxes: planner
                    .runs_on(&worker)
                    .map(|sandbox| with_obstacle(&sandbox.id))
                    .collect(),
                uploads: planner.catalog.uploads_of(&worker).count(),
            })
        })
        .await
    }

    pub(super) async fn remove_worker(
        &self,
        context: &RequestContext,
        worker: WorkerName,
    ) -> Answer<()> {
        self.decide(context, |plan| plan.remove_worker(&worker)).await
    }

    pub(super) async fn inventory(&self, _: &RequestContext, (): ()) -> Answer<Inventory> {
        let cluster = self.cluster()?;
        let store = self.store.location.as_ref().map(ToString::to_string);
        let lists = self.backup_lists().await?;
        let rows = self.read(|catalog| Ok(catalog.rows().collect())).await?;
        Ok(inventory(cluster, store, rows, &lists))
    }

    /// Like `read`, with the leases too.
    async fn read_with_leases<T>(
        &self,
        read: impl FnOnce(Planner) -> Result<T, Rejection>,
    ) -> Answer<T> {
        let leadership = self.leading()?;
        self.read(|catalog| leadership.plan(catalog, read)).await
    }
}

/// Works on a copy of the rows, so that commits do not wait while every layer is listed.
fn inventory(
    cluster: ClusterId,
    store: Option<String>,
    rows: Vec<Row>,
    lists: &BackupLists,
) -> Inventory {
    let mut ancestors = Vec::new();
    let mut durable = Vec::new();
    let mut blobs = Vec::new();
    let mut held = Vec::new();
    let mut pinned: BTreeSet<_> = lists.objects.iter().copied().collect();
    for row in rows {
        blobs.extend(row.blobs());
        match row {
            Row::RestoreOrigin(origin) => ancestors = origin.regions,
            Row::Snapshot(it) if it.pending.is_some() => pinned.extend(it.objects()),
            Row::Snapshot(it) => {
                let layers = it.layers.clone();
                durable.push(Stored { snapshot: it.id, manifest: it.manifest, layers });
            }
            Row::Backup(backup) => pinned.extend(&backup.objects),
            Row::BlobClaim(claim) => _ = pinned.insert(Object::Blob(claim.id)),
            Row::Hold(hold) if hold.narrowed => pinned.extend(hold.objects()),
            Row::Hold(hold) => held.push(hold.snapshot),
            _ => {}
        }
    }
    let pinned = pinned.into_iter().collect();
    Inventory { cluster, store, ancestors, durable, blobs, pinned, held }
}
