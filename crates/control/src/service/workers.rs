//! The calls by which a worker joins, keeps its lease, learns its work and reports snapshots.

use forkyard_catalog::{Assignment, Catalog, Command, Rejection};
use forkyard_model::limits::MAX_REASON_CHARS;
use forkyard_model::{Object, Revision};
use forkyard_rpc::control::*;
use tokio::time::{Instant, sleep_until};

use crate::context::RequestContext;
use crate::node::{Node, now};

impl Node {
    pub(super) fn cluster(&self) -> Answer<ClusterId> {
        self.leading()?;
        let cluster = self.replica.catalog().cluster();
        cluster.ok_or_else(|| self.not_leader())
    }

    /// Refuses a worker of another region. The cluster id never changes, so this needs no
    /// read-index check.
    fn check_cluster(&self, theirs: ClusterId) -> Answer<()> {
        match self.cluster()? {
            ours if ours == theirs => Ok(()),
            ours => Err(Refusal::OtherCluster { ours, theirs }),
        }
    }

    pub(super) async fn incarnation(
        &self,
        _: &RequestContext,
        worker: WorkerName,
    ) -> Answer<Option<Incarnation>> {
        self.read(|catalog| Ok(catalog.worker(&worker).map(|it| it.offer.incarnation))).await
    }

    pub(super) async fn enlist(
        &self,
        context: &RequestContext,
        request: Enlist,
    ) -> Answer<ClusterId> {
        let Enlist { register: Register { mut offer, cluster }, replaces } = request;
        self.check_cluster(cluster)?;
        // An older control node would store the offer without its capabilities. The worker offers
        // them again later.
        if self.read(|catalog| Ok(catalog.level())).await? < forkyard_catalog::HARDWARE_LEVEL {
            offer.capabilities = None;
        }
        let worker = offer.name.clone();
        let incarnation = offer.incarnation;
        // The lease begins before the commit, or a verdict could find the worker in the catalog
        // with no lease.
        let leadership = self.leading()?;
        leadership.renew(worker.clone(), incarnation, None);
        let sent = leadership.sent_to(&worker);
        self.commit(context, Command::Register { offer, replaces, sent, now: now() }).await?;
        tracing::info!(%worker, %incarnation, "registered");
        Ok(cluster)
    }

    pub(super) async fn renew(&self, _: &RequestContext, request: Renew) -> Answer<Lease> {
        self.check_cluster(request.caller.cluster)?;
        // If this leadership ends meanwhile, the next one still begins after the worker asked.
        let leadership = self.leading()?;
        self.read(|catalog| leadership.grant(catalog, request)).await
    }

    pub(super) async fn release_holds(
        &self,
        context: &RequestContext,
        request: ReleaseHolds,
    ) -> Answer<LayerIds> {
        let ReleaseHolds { caller, applied, in_use, only_layers, mut cached } = request;
        self.check_cluster(caller.cluster)?;
        let Caller { worker, incarnation, .. } = caller;
        self.decide(context, |plan| {
            plan.catalog.release(&worker, incarnation, applied, &in_use, &only_layers)
        })
        .await?;
        let catalog = self.replica.catalog();
        cached.retain(|layer| !catalog.needs(Object::Layer(*layer)));
        Ok(cached)
    }

    pub(super) async fn hold_snapshot(
        &self,
        context: &RequestContext,
        HoldSnapshot { caller, snapshot }: HoldSnapshot,
    ) -> Answer<()> {
        let Caller { cluster, worker, incarnation } = caller;
        self.check_cluster(cluster)?;
        self.commit(context, Command::HoldSnapshot { worker, incarnation, snapshot }).await
    }

    pub(super) async fn poll(
        &self,
        _: &RequestContext,
        Poll { caller, after, tag }: Poll,
    ) -> Answer<Option<AssignmentUpdate>> {
        let Some(assignment) = self.next_assignment(&caller, after).await? else { return Ok(None) };
        Ok(Some(self.leading()?.record_sent(caller.worker, tag, assignment)))
    }

    /// Waits for an assignment that is newer than `after`. Such an assignment is committed, so it
    /// goes out with no read-index check. Only "nothing new" and a rejection could be stale.
    async fn next_assignment(
        &self,
        caller: &Caller,
        after: Revision,
    ) -> Answer<Option<Assignment>> {
        let mut leadership = self.leadership.subscribe();
        self.check_cluster(caller.cluster)?;
        let newer_assignment = |catalog: &Catalog| {
            let worker = catalog.current_worker(&caller.worker, caller.incarnation)?;
            let assignment = || catalog.assignment(&caller.worker, caller.incarnation);
            (worker.revision > after).then(assignment).transpose()
        };
        // A worker that has just adopted its runs does not know how far it had come.
        if after == Revision::default() {
            self.confirm().await?;
        }
        // Only a registered worker gets a watch channel, which bounds the number of channels.
        if is_current(&self.replica.catalog(), caller).is_err() {
            return self.read(newer_assignment).await;
        }
        let mut worker = self.replica.watch_worker(&caller.worker);
        let give_up = Instant::now() + POLL_WAIT;
        loop {
            let found = newer_assignment(&self.replica.catalog());
            match found {
                Ok(Some(assignment)) => return Ok(Some(assignment)),
                Ok(None) => {}
                Err(_) => break,
            }
            tokio::select! {
                _ = worker.changed() => {}
                _ = leadership.changed() => return Err(self.not_leader()),
                () = sleep_until(give_up) => break,
            }
        }
        self.read(newer_assignment).await
    }

    pub(super) async fn add_template(
        &self,
        context: &RequestContext,
        request: AddTemplate,
    ) -> Answer<()> {
        let AddTemplate { caller, name, snapshot, shape, layers, edition } = request;
        let Caller { cluster, worker, incarnation } = caller;
        self.check_cluster(cluster)?;
        self.commit(
            context,
            Command::AddTemplate { name, worker, incarnation, snapshot, shape, layers, edition },
        )
        .await
    }

    pub(super) async fn publish(&self, context: &RequestContext, request: Publish) -> Answer<()> {
        let Publish { caller, snapshot, layers } = request;
        self.check_cluster(caller.cluster)?;
        self.commit(
            context,
            Command::Publish { snapshot, incarnation: caller.incarnation, layers, now: now() },
        )
        .await
    }

    pub(super) async fn abandon(&self, context: &RequestContext, request: Abandon) -> Answer<()> {
        let Abandon { caller, snapshot, reason } = request;
        self.check_cluster(caller.cluster)?;
        let reason = reason.chars().take(MAX_REASON_CHARS).collect();
        self.commit(
            context,
            Command::Abandon { snapshot, incarnation: caller.incarnation, reason, now: now() },
        )
        .await
    }
}

fn is_current(catalog: &Catalog, caller: &Caller) -> Result<(), Rejection> {
    catalog.current_worker(&caller.worker, caller.incarnation).map(drop)
}
