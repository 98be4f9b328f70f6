//! What a role and the process around it tell each other about monitoring.

use std::net::SocketAddr;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::{BoxFuture, ready};
use parking_lot::Mutex;

type Probe = Arc<dyn Fn() -> BoxFuture<'static, Result<(), String>> + Send + Sync>;

/// A node's readiness. It is probed at each request and never stored, so a task that hangs leaves
/// no stale yes.
#[derive(Clone, Default)]
pub struct Health {
    /// Where the process serves its metrics, if it does.
    pub metrics: Option<SocketAddr>,
    probe: Arc<Mutex<Option<Probe>>>,
}

impl Health {
    pub fn served_at(address: SocketAddr) -> Self {
        Self { metrics: Some(address), ..Self::default() }
    }

    /// Marks the node as not ready, for this reason, until this is called again or a probe is set.
    pub fn set_not_ready(&self, reason: &'static str) {
        self.set_probe(move || ready(Err(reason.to_owned())));
    }

    pub fn set_probe<F>(&self, probe: impl Fn() -> F + Send + Sync + 'static)
    where
        F: Future<Output = Result<(), String>> + Send + 'static,
    {
        *self.probe.lock() = Some(Arc::new(move || probe().boxed()));
    }

    /// The error says why the node cannot do its job now.
    pub async fn readiness(&self) -> Result<(), String> {
        let probe = self.probe.lock().clone();
        probe.ok_or("it is starting")?().await
    }
}
