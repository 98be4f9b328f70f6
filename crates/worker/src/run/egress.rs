//! A run's outgoing traffic: the policy that applies to it, and when it may flow.
//!
//! A run may act on the world exactly when it may serve. A run that is not ready has no record, so
//! a later worker would start it again, and it would act twice. A run that is blocked for a pause
//! would act after the instant that its snapshot keeps.

use std::sync::Arc;

use forkyard_agent_protocol::egress::Authority;
use forkyard_catalog::RunOrder;
use forkyard_egress::{Egress, Policy};
use forkyard_encryption::Keys;
use forkyard_model::Revision;
use forkyard_rpc::chain;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::status::Status;
use crate::control::gate::Gate;
use crate::machine::Machine;

#[derive(Clone)]
pub struct RunEgress {
    pub egress: Arc<Egress>,
    pub policy: watch::Receiver<Arc<Policy>>,
    pub status: watch::Receiver<Status>,
    pub gate: Gate,
    pub stop: CancellationToken,
}

impl RunEgress {
    /// The certificate that the guest must trust, so that headers can be added to its requests.
    pub fn authority(&self) -> Authority {
        self.egress.authority()
    }

    /// Carries the guest's traffic until the run is stopped or its machine is destroyed.
    pub fn open(&self, machine: &mut Machine) {
        let Self { egress, policy, status, gate, stop } = self.clone();
        let outlet = machine.outlet();
        let dialer = machine.dialer();
        let may_act = move || gate.is_open() && matches!(*status.borrow(), Status::Serving(_));
        let carry = async move {
            tokio::select! {
                biased;
                () = stop.cancelled() => {}
                () = dialer.ended() => {}
                () = async { egress.serve(outlet.await, policy, may_act).await } => {}
            }
        };
        tokio::spawn(carry.in_current_span());
    }
}

/// The network policy of one run. It lets nothing out until the run has an order.
pub struct NetworkPolicy {
    policy: watch::Sender<Arc<Policy>>,
    /// The revision that is in force, and the reason if its header rules could not be applied.
    applied: Mutex<Option<(Revision, Result<(), String>)>>,
}

impl Default for NetworkPolicy {
    fn default() -> Self {
        Self { policy: watch::Sender::new(Policy::closed().into()), applied: Mutex::default() }
    }
}

impl NetworkPolicy {
    pub fn subscribe(&self) -> watch::Receiver<Arc<Policy>> {
        self.policy.subscribe()
    }

    /// The order's policy is in force when this returns. If its header rules cannot be opened, the
    /// rest of it still applies.
    pub fn apply_order(&self, RunOrder { sandbox, team, egress, .. }: &RunOrder, keys: &Keys) {
        let mut applied = self.applied.lock();
        if applied.as_ref().is_some_and(|(revision, _)| *revision == egress.revision) {
            return;
        }
        let headers = keys.open_headers(team, &egress.network.rules, &egress.secrets);
        let outcome = headers.as_ref().map(drop).map_err(|error| chain(error));
        if let Err(error) = &outcome {
            tracing::error!(%sandbox, error, "its header rules are not applied");
        }
        let policy = Policy::new(egress.network.clone(), headers.unwrap_or_default());
        self.policy.send_replace(policy.into());
        *applied = Some((egress.revision, outcome));
    }

    pub fn outcome(&self) -> Result<(), String> {
        self.applied.lock().as_ref().map_or(Ok(()), |(_, outcome)| outcome.clone())
    }
}
