//! The worker's standing with control: its registration, its lease and its assignments.

use std::sync::Arc;
use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use forkyard_catalog::{Assignment, Offer, RENEW_EVERY};
use forkyard_model::limits::MAX_REPORTED_LAYERS;
use forkyard_model::{ClusterId, Revision};
use forkyard_rpc::control::{Caller, Poll, Register, Renew};
use forkyard_rpc::{ControlError, Leader};
use tokio::sync::watch;
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};

use crate::error::Error;
use crate::pager::Pager;

pub struct Membership {
    pub leader: Leader,
    pub caller: Caller,
}

/// Repeats a call for as long as control has no leader.
pub async fn persist<T, F>(call: impl FnMut() -> F) -> Result<T, ControlError>
where
    F: Future<Output = Result<T, ControlError>>,
{
    call.retry(ConstantBuilder::new().with_delay(Duration::from_millis(200)).without_max_times())
        .when(|error| matches!(error, ControlError::Unavailable { .. }))
        .notify(|error, _| tracing::warn!(%error, "waiting for control"))
        .await
}

impl Membership {
    pub async fn join(leader: Leader, cluster: ClusterId, offer: Offer) -> Result<Self, Error> {
        let caller = Caller { cluster, worker: offer.name.clone(), incarnation: offer.incarnation };
        persist(|| leader.register(Register { offer: offer.clone(), cluster })).await?;
        Ok(Self { leader, caller })
    }

    /// Returns only when another process has taken this worker's place.
    pub async fn hold_lease(&self, mut pager: Pager) -> Error {
        let mut ticks = interval(RENEW_EVERY);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            // A busy pager costs placement a hint, never the lease.
            let cached = timeout(RENEW_EVERY, pager.cached(())).await.ok().and_then(Result::ok);
            let mut cached = cached.map(tonic::Response::into_inner).unwrap_or_default();
            cached.truncate(MAX_REPORTED_LAYERS);
            let renewed = self.leader.renew(Renew { caller: self.caller.clone(), cached }).await;
            if let Err(error @ ControlError::Rejected(_)) = renewed {
                return error.into();
            }
        }
    }

    /// Publishes each new assignment. Returns only when another process has taken its place.
    pub async fn pull(&self, assigned: watch::Sender<Arc<Assignment>>) -> Error {
        let mut after = Revision::default();
        loop {
            match self.leader.poll(Poll { caller: self.caller.clone(), after }).await {
                Ok(Some(assignment)) if assignment.revision > after => {
                    after = assignment.revision;
                    assigned.send_replace(Arc::new(assignment));
                }
                Ok(_) => {}
                Err(error @ ControlError::Rejected(_)) => return error.into(),
                Err(error) => {
                    tracing::warn!(%error, "cut off from control; the sandboxes keep running");
                    sleep(RENEW_EVERY).await;
                }
            }
        }
    }
}
