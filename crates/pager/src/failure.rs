//! Tells a VM's worker, and the VM's own tasks, that the VM has failed.

use crate::error::Error;

/// The first reason why a VM can no longer be served. Its worker waits for one, and ends the run.
#[derive(Clone, Default)]
pub(crate) struct FailureSignal(tokio::sync::watch::Sender<Option<String>>);

impl FailureSignal {
    pub fn raise(&self, error: &Error) {
        self.0.send_modify(|reason| {
            reason.get_or_insert_with(|| forkyard_rpc::chain(error));
        });
    }

    pub fn check(&self) -> Result<(), Error> {
        self.0.borrow().clone().map_or(Ok(()), |reason| Err(Error::Lost(reason)))
    }

    pub async fn raised(&self) -> String {
        let mut reason = self.0.subscribe();
        let reason = reason.wait_for(Option::is_some).await;
        reason.ok().and_then(|reason| reason.clone()).unwrap_or_default()
    }
}
