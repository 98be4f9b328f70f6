//! Changes what a sandbox may reach.

use std::sync::Arc;

use forkyard_model::{Network, SandboxId};

use super::Entry;
use crate::{Rejection, Sandbox};

impl Entry<'_> {
    pub(super) fn set_network(
        &mut self,
        id: &SandboxId,
        request: u64,
        network: Arc<Network>,
    ) -> Result<(), Rejection> {
        let sandbox = self.catalog.sandbox(id)?;
        // A late repeat must not undo a stricter policy.
        if sandbox.has_seen_request(request) {
            return Ok(());
        }
        network.check()?;
        let mut sandbox = sandbox.clone().with_request(request);
        Arc::make_mut(&mut sandbox.spec).network = network;
        self.store(Sandbox { egress_revision: self.revision, ..sandbox });
        Ok(())
    }
}
