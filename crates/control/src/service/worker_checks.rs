//! Checks that a calling worker names only itself, and only its own runs and snapshots. The list of
//! calls in the rpc crate says which check each call takes.

use forkyard_catalog::{Catalog, EndReason, Rejection, Requester};
use forkyard_rpc::calling_worker;
use forkyard_rpc::control::*;
use tonic::Request;

use crate::node::Node;

/// A request that names the worker which makes it.
pub(super) trait FromWorker {
    fn worker_name(&self) -> &WorkerName;

    /// The capture order that the request closes, which must be that worker's.
    fn order(&self) -> Option<SnapshotId> {
        None
    }
}

macro_rules! from_worker {
    ($($request:ty: $it:ident => $worker_name:expr $(, $order:ident)?;)*) => {$(
        impl FromWorker for $request {
            fn worker_name(&self) -> &WorkerName {
                let $it = self;
                $worker_name
            }

            $(fn order(&self) -> Option<SnapshotId> {
                Some(self.$order)
            })?
        }
    )*};
}

from_worker! {
    WorkerName: it => it;
    Enlist: it => &it.register.offer.name;
    Renew: it => &it.caller.worker;
    ReleaseHolds: it => &it.caller.worker;
    HoldSnapshot: it => &it.caller.worker;
    Poll: it => &it.caller.worker;
    AddTemplate: it => &it.caller.worker;
    Publish: it => &it.caller.worker, snapshot;
    Abandon: it => &it.caller.worker, snapshot;
}

/// A request about a volume or a blob.
pub(super) trait HasRequester {
    fn requester(&self) -> &Requester;
}

macro_rules! has_requester {
    ($($request:ty),*) => {$(
        impl HasRequester for $request {
            fn requester(&self) -> &Requester {
                &self.requester
            }
        }
    )*};
}

has_requester!(ChangeVolume, ReadVolume, ClaimBlob);

impl Node {
    /// Checks that a worker reaches a volume or a blob only for a run of its own. This needs no
    /// read-index check, since a leader has applied every order that went out, and the catalog
    /// checks the epoch again.
    pub(super) async fn check_requester(&self, request: &Request<impl HasRequester>) -> Answer<()> {
        let Some(worker) = calling_worker(request) else { return Ok(()) };
        let Requester::Run(id, epoch) = request.get_ref().requester() else {
            return Err(Rejection::Invalid("a worker cannot act for a team".into()).into());
        };
        self.leading()?;
        match self.replica.catalog().sandbox(id)? {
            run if run.worker == *worker && run.epoch == *epoch => Ok(()),
            _ => Err(Rejection::StaleEpoch(id.clone()).into()),
        }
    }

    pub(super) async fn check_worker_identity(
        &self,
        request: &Request<impl FromWorker>,
    ) -> Answer<()> {
        let named = request.get_ref().worker_name();
        if calling_worker(request) != Some(named) {
            let why = format!("the caller's certificate is not that of worker {named}");
            return Err(Rejection::Invalid(why).into());
        }
        let Some(order) = request.get_ref().order() else { return Ok(()) };
        // A snapshot's origin never changes, and a leader has applied every order that went out.
        self.leading()?;
        match self.replica.catalog().snapshot(order).is_some_and(|it| it.origin != *named) {
            true => Err(Rejection::OrderClosed(order).into()),
            false => Ok(()),
        }
    }

    /// Checks that a worker ends only a run of its own, and only as failed. The commit checks the
    /// epoch again, and a run never changes its worker.
    pub(super) async fn check_may_end(&self, request: &Request<End>) -> Answer<()> {
        let Some(worker) = calling_worker(request) else { return Ok(()) };
        let End { id, epoch, reason } = request.get_ref();
        if !matches!(reason, EndReason::Failed(_) | EndReason::NotStarted(_)) {
            return Err(Rejection::Invalid("a worker cannot kill a sandbox".into()).into());
        }
        let check = |catalog: &Catalog| match catalog.sandbox(id)? {
            run if run.worker == *worker && Some(run.epoch) == *epoch => Ok(()),
            _ => Err(Rejection::StaleEpoch(id.clone())),
        };
        self.read(check).await
    }
}
