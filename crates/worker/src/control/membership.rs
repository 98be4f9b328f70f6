//! The worker's membership of its region: its registration, its lease and its assignments.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use forkyard_catalog::{Assignment, Offer, RENEW_EVERY};
use forkyard_encryption::Keys;
use forkyard_model::ClusterId;
use forkyard_model::limits::MAX_REPORTED_LAYERS;
use forkyard_rpc::control::{Caller, Enlist, Register, Renew};
use forkyard_rpc::{Assignments, ControlError, Leader};
use forkyard_store::Store;
use tokio::sync::watch;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, timeout};

use crate::control::gate::{self, SharedFence};
use crate::error::Error;
use crate::host::pressure::Pressure;
use crate::pager::{self, Pager};
use crate::stats;

/// The list of cached layers is reported once in as many renewals as it has multiples of this.
const LAYERS_PER_RENEWAL: usize = 64;

pub struct Membership {
    pub leader: Leader,
    pub caller: Caller,
    pub fence: SharedFence,
    /// The sealing keys, which open the sealed values in the worker's orders.
    pub keys: Keys,
    /// The region's store, which has the runs' volumes and stories.
    pub store: Store,
    offer: Offer,
    /// How many holds control had for this worker at the last renewal.
    holds: AtomicUsize,
}

/// Repeats a call for as long as control has no leader.
pub async fn until_available<T, F>(call: impl FnMut() -> F) -> Result<T, ControlError>
where
    F: Future<Output = Result<T, ControlError>>,
{
    call.retry(ConstantBuilder::new().with_delay(Duration::from_millis(200)).without_max_times())
        .when(|error| matches!(error, ControlError::Unavailable { .. }))
        .notify(|error, _| tracing::warn!(%error, "waiting for control"))
        .await
}

impl Membership {
    pub async fn join(
        leader: Leader,
        cluster: ClusterId,
        offer: Offer,
        keys: Keys,
        store: Store,
    ) -> Result<Self, Error> {
        let caller = Caller { cluster, worker: offer.name.clone(), incarnation: offer.incarnation };
        until_available(|| leader.register(Register { offer: offer.clone(), cluster })).await?;
        Ok(Self {
            leader,
            caller,
            fence: SharedFence::default(),
            keys,
            store,
            offer,
            holds: AtomicUsize::default(),
        })
    }

    /// Registers once more, unless another process has taken this worker's place. Control leaves
    /// out of an offer what the region's level at the time does not allow.
    pub async fn offer_again(&self) -> Result<(), ControlError> {
        let register = Register { offer: self.offer.clone(), cluster: self.caller.cluster };
        let request = Enlist { register, replaces: Some(self.caller.incarnation) };
        until_available(|| self.leader.enlist(request.clone())).await.map(drop)
    }

    /// How many snapshots control keeps for this worker.
    pub fn holds(&self) -> usize {
        self.holds.load(Ordering::Relaxed)
    }

    /// Renews the lease. Returns only when another process has taken this worker's place.
    pub async fn keep_lease(&self, mut pager: Pager, pressure: &Pressure) -> Error {
        let mut ticks = interval(RENEW_EVERY);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut renewals_to_report = 0_usize;
        loop {
            ticks.tick().await;
            // No guest gets a page from a stalled pager, so the worker must not then look healthy.
            pager::check(&pager).await;
            let mut cached = None;
            renewals_to_report = renewals_to_report.saturating_sub(1);
            // If the cache is too busy to answer, placement goes without its hint, and the lease is
            // still renewed.
            if renewals_to_report == 0
                && let Ok(Ok(layers)) = timeout(RENEW_EVERY, pager.cached(())).await
            {
                let layers = cached.insert(layers.into_inner());
                layers.truncate(MAX_REPORTED_LAYERS);
                renewals_to_report = layers.len().div_ceil(LAYERS_PER_RENEWAL);
            }
            let caller = self.caller.clone();
            let refusing = pressure.refusal();
            let memory = pressure.report();
            let asked_at = gate::now();
            let began = Instant::now();
            match self.leader.renew(Renew { caller, cached, refusing, memory }).await {
                Ok(lease) => {
                    stats::renewed(began.elapsed(), lease.granted);
                    self.fence.renewed(asked_at, lease);
                    self.holds.store(lease.holds, Ordering::Relaxed);
                }
                Err(error @ ControlError::Rejected(_)) => return error.into(),
                Err(_) => stats::not_renewed(),
            }
        }
    }

    /// Publishes each new assignment. Returns only when another process has taken this worker's
    /// place.
    pub async fn pull(&self, assigned: watch::Sender<Arc<Assignment>>) -> Error {
        let mut assignments = Assignments::new(self.leader.clone(), self.caller.clone());
        loop {
            match assignments.next().await {
                Ok(assignment) => {
                    stats::assigned(&assignment);
                    assigned.send_replace(assignment);
                }
                Err(error @ ControlError::Rejected(_)) => return error.into(),
                Err(error) => {
                    tracing::warn!(%error, "cut off from control; the sandboxes keep running");
                    sleep(RENEW_EVERY).await;
                }
            }
        }
    }
}
