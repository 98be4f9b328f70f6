//! Keeps a sandbox with an idle timeout alive while it is used.
//!
//! One task for each run in use sets the deadline a little further off than the policy asks, and
//! again when that margin has passed, so any number of uses costs one commit for each margin. The
//! counts are in memory: if the gateway dies, its uses end with it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use forkyard_catalog::Rejection;
use forkyard_model::{Contents, Epoch, Placement, Policy, SandboxId, Size};
use forkyard_rpc::ControlError;
use forkyard_rpc::control::Located;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until, timeout};

use super::{Operations, Outcome};

const MIN_MARGIN: Duration = Duration::from_secs(1);
const MAX_MARGIN: Duration = Duration::from_secs(60);
/// Commands go on while there is no quorum, so a use waits no longer for its commit.
const COMMIT_WITHIN: Duration = Duration::from_millis(250);

/// A run and its idle timeout.
type Key = (SandboxId, Epoch, Duration);

/// Each `InUse` has a clone of its run's `Arc`, so the strong count is one more than the uses.
#[derive(Default)]
pub struct UseCounts(Mutex<HashMap<Key, Arc<()>>>);

/// A guard that keeps its sandbox from being idle until it is dropped.
#[must_use]
pub struct InUse {
    _count: Option<Arc<()>>,
}

fn margin(idle: Duration) -> Duration {
    (idle / 10).clamp(MIN_MARGIN, MAX_MARGIN)
}

impl Operations {
    pub async fn mark_in_use(self: &Arc<Self>, Located { sandbox, .. }: &Located) -> InUse {
        let Some(idle) = sandbox.spec.policy.idle else {
            return InUse { _count: None };
        };
        let key = (sandbox.id.clone(), sandbox.epoch, idle);
        let count = match self.uses.0.lock().entry(key.clone()) {
            Entry::Occupied(entry) => return InUse { _count: Some(entry.get().clone()) },
            Entry::Vacant(entry) => entry.insert(Arc::default()).clone(),
        };
        let (committed, first_commit) = oneshot::channel();
        tokio::spawn(self.clone().keep_alive(key, committed));
        _ = timeout(COMMIT_WITHIN, first_commit).await;
        InUse { _count: Some(count) }
    }

    /// The lifetime to order a run with. A start may take longer than a short idle timeout, so that
    /// timeout is set only afterwards, by `begin_idling`.
    pub fn lifetime_to_start(&self, policy: Policy) -> Duration {
        self.default_lifetime().max(policy.idle.unwrap_or_default())
    }

    /// Starts the idle timeout of a run that has just become ready. If that fails, the run only lives
    /// longer.
    pub async fn begin_idling(&self, located: &Located) {
        let policy = located.sandbox.spec.policy;
        if policy.idle.is_some_and(|idle| idle < self.lifetime_to_start(policy)) {
            _ = self.restart_idling(located.clone()).await;
        }
    }

    /// Counts the idle timeout from now, which may bring the deadline closer.
    pub async fn restart_idling(&self, located: Located) -> Outcome<Located> {
        let id = located.sandbox.id.clone();
        let Some(idle) = located.sandbox.spec.policy.idle else { return Ok(located) };
        // A use that began under a longer timeout may extend the deadline too seldom for this one.
        let only_later = self.uses.0.lock().iter().any(|((used, _, its_idle), count)| {
            *used == id && *its_idle > idle && Arc::strong_count(count) > 1
        });
        let request = self.timeout_request(id, idle.saturating_add(margin(idle)), only_later);
        match self.when_settled(|| self.control.set_timeout(request.clone())).await {
            Err(error) if matches!(error.rejection(), Some(Rejection::Paused(_))) => Ok(located),
            outcome => outcome,
        }
    }

    /// Resumes a sandbox for a request that names no timeout.
    pub async fn wake(self: &Arc<Self>, id: SandboxId, policy: Policy) -> Outcome<Located> {
        self.detached(|this| async move {
            let lifetime = this.lifetime_to_start(policy);
            let (located, _) = this
                .resume(id, lifetime, Contents::Everything, Size::default(), Placement::Auto)
                .await?;
            this.begin_idling(&located).await;
            Ok(located)
        })
        .await
    }

    async fn keep_alive(self: Arc<Self>, key: Key, committed: oneshot::Sender<()>) {
        let (id, _, idle) = &key;
        let margin = margin(*idle);
        let lifetime = idle.saturating_add(margin);
        let mut committed = Some(committed);
        loop {
            let renew_at = Instant::now() + margin;
            let request = self.timeout_request(id.clone(), lifetime, true);
            // A retry needs no delay, since the failed call has tried every node for some seconds.
            while let Err(ControlError::Unavailable { .. }) =
                self.control.set_timeout(request.clone()).await
            {
                tracing::debug!(sandbox = %id, "its idle timeout cannot be put off yet");
            }
            drop(committed.take());
            sleep_until(renew_at).await;
            let mut uses = self.uses.0.lock();
            if uses.get(&key).is_none_or(|count| Arc::strong_count(count) == 1) {
                uses.remove(&key);
                return;
            }
        }
    }
}
