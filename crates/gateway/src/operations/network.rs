//! Sets what a sandbox may reach.

use std::sync::Arc;
use std::time::Duration;

use forkyard_encryption::PlainRules;
use forkyard_model::{Network, SandboxId};
use forkyard_rpc::control::SetNetwork;
use tokio::time::timeout;

use super::{OperationError, Operations, Outcome, failed_write};

const ENFORCED_WITHIN: Duration = Duration::from_secs(30);

/// A policy whose header rules are yet to be sealed.
#[derive(Clone, Default)]
pub struct NewNetwork {
    /// The policy without its header rules.
    pub reach: Network,
    pub rules: PlainRules,
}

impl Operations {
    /// Replaces a sandbox's policy, and answers once its worker enforces the new one.
    pub async fn set_network(self: &Arc<Self>, id: SandboxId, new: NewNetwork) -> Outcome<()> {
        let network = self.seal_network(new)?;
        self.detached(|this| async move {
            let request = SetNetwork { id: id.clone(), request: rand::random(), network };
            let located = this.control.set_network(request).await.map_err(failed_write)?;
            // Any later run is ordered with the new policy.
            if located.sandbox.is_paused() {
                return Ok(());
            }
            let cause = match timeout(ENFORCED_WITHIN, this.workers.await_network(&located)).await {
                Ok(Ok(Ok(()))) => return Ok(()),
                Ok(Ok(Err(why))) => why,
                Ok(Err(no_answer)) => no_answer.cause,
                Err(_) => format!("no answer in {ENFORCED_WITHIN:?}"),
            };
            Err(OperationError::NotEnforced { id, worker: located.sandbox.worker, cause })
        })
        .await
    }

    pub(super) fn seal_network(&self, new: NewNetwork) -> Outcome<Arc<Network>> {
        let network =
            Network { rules: self.sealing.keys.seal_rules(&self.team, &new.rules)?, ..new.reach };
        network.check()?;
        // Whoever writes a rule chooses the server that its secrets go to.
        if !self.may_name_secrets && !network.secrets().is_empty() {
            return Err(OperationError::NamesASecret);
        }
        Ok(Arc::new(network))
    }
}
