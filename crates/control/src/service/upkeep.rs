//! The calls by which operators look at workers and the store, and drain and remove workers.

use std::collections::BTreeSet;

use forkyard_catalog::{Catalog, Command, Planner, Rejection, Snapshot, Worker};
use forkyard_rpc::control::*;

use crate::backups::{Lists, described};
use crate::node::{Node, now};

impl Node {
    pub(super) async fn overview(&self, (): ()) -> Answer<Overview> {
        let cluster = self.cluster()?;
        self.look(|planner| {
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
            };
            Ok(Overview {
                cluster,
                level: catalog.level(),
                workers: catalog.workers().map(status).collect(),
                backups: catalog
                    .backups()
                    .filter_map(|backup| described(cluster, backup))
                    .collect(),
                restore_origin: catalog.restore_origin().cloned(),
            })
        })
        .await
    }

    pub(super) async fn drain(&self, Drain { worker, draining }: Drain) -> Answer<()> {
        self.write(Command::Drain { worker, draining, now: now() }).await
    }

    pub(super) async fn residents(&self, worker: WorkerName) -> Answer<WorkerLoad> {
        self.look(|planner| {
            planner.catalog.known_worker(&worker)?;
            let resident = |id: &_| {
                let obstacle = planner.next_move(id, SnapshotId([0; 16])).err();
                (Clone::clone(id), obstacle.map(|rejection| rejection.to_string()))
            };
            Ok(WorkerLoad {
                sandboxes: planner.runs_on(&worker).map(|sandbox| resident(&sandbox.id)).collect(),
                uploads: planner.catalog.uploads_of(&worker).count(),
            })
        })
        .await
    }

    pub(super) async fn remove_worker(&self, worker: WorkerName) -> Answer<()> {
        self.decide(|plan| plan.remove_worker(&worker)).await
    }

    pub(super) async fn inventory(&self, (): ()) -> Answer<Inventory> {
        let cluster = self.cluster()?;
        let store = self.store.location.as_ref().map(ToString::to_string);
        let lists = self.backup_lists().await?;
        self.read(|catalog| Ok(inventory(cluster, store, catalog, &lists))).await
    }

    /// As `read`, with the leases too.
    async fn look<T>(&self, look: impl FnOnce(Planner) -> Result<T, Rejection>) -> Answer<T> {
        let tenure = self.leading()?;
        self.read(|catalog| tenure.plan(catalog, look)).await
    }
}

fn inventory(
    cluster: ClusterId,
    store: Option<String>,
    catalog: &Catalog,
    lists: &Lists,
) -> Inventory {
    let (pending, durable): (Vec<_>, Vec<_>) =
        catalog.snapshots().partition(|snapshot| snapshot.pending.is_some());
    let backed_up = catalog.backups().flat_map(|backup| backup.objects.iter().copied());
    let pinned: BTreeSet<_> = pending
        .into_iter()
        .flat_map(Snapshot::objects)
        .chain(backed_up)
        .chain(lists.objects.iter().copied())
        .chain(catalog.claimed_blobs().map(forkyard_model::Object::Blob))
        .collect();
    let stored = |it: &Snapshot| Stored {
        snapshot: it.id,
        manifest: it.manifest,
        layers: it.layers.clone(),
    };
    Inventory {
        cluster,
        store,
        ancestors: catalog
            .restore_origin()
            .map(|restore_origin| restore_origin.regions.clone())
            .unwrap_or_default(),
        durable: durable.into_iter().map(stored).collect(),
        blobs: catalog.blobs().collect(),
        pinned: pinned.into_iter().collect(),
        held: catalog.held().collect(),
    }
}
