//! When a run may act on the world: exactly when it may serve.
//!
//! One that is not ready has no record, so a later worker would start it again, and it would act
//! twice. One that is held for a pause would act after the instant that its snapshot keeps.

use std::sync::Arc;

use forkyard_egress::{Egress, Policy};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::Phase;
use crate::control::gate::Gate;
use crate::machine::Machine;

#[derive(Clone)]
pub struct RunEgress {
    pub egress: Arc<Egress>,
    pub policy: watch::Receiver<Arc<Policy>>,
    pub(super) phase: watch::Receiver<Phase>,
    pub gate: Gate,
    pub stop: CancellationToken,
}

impl RunEgress {
    /// Carries the guest's traffic until the run is stopped or its machine is dismantled.
    pub fn open(&self, machine: &mut Machine) {
        let Self { egress, policy, phase, gate, stop } = self.clone();
        let (outlet, dialer) = (machine.outlet(), machine.dialer());
        let may_act =
            move || gate.is_open() && matches!(*phase.borrow(), Phase::Ready { held: false, .. });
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
