//! A snapshot that this worker has a use for. The pager keeps the snapshot until the last handle to
//! it is dropped.

pub mod checkpoints;
pub mod holds;
pub mod publish;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use forkyard_catalog::Lender;
use forkyard_model::{SnapshotId, Trace};
use forkyard_rpc::pager::{Borrow, Changed};
use forkyard_rpc::trace::Span;
use tokio::sync::watch;

use crate::error::Error;
use crate::pager::Pager;
use crate::snapshot::holds::{Use, Uses};

pub struct Snapshot {
    pub id: SnapshotId,
    /// Whether runs can start from the snapshot. This is unset until the snapshot has been captured
    /// here, borrowed or found in the store, or has failed.
    outcome: watch::Sender<Option<Result<(), String>>>,
    /// How much the capture found changed. This is set only if the snapshot was captured here.
    pub changed: OnceLock<Changed>,
    /// The request that ordered the snapshot's capture here.
    pub ordered_by: OnceLock<Trace>,
    has_started_a_run: AtomicBool,
    pager: Pager,
    _use: Use,
}

impl Snapshot {
    pub fn awaited(id: SnapshotId, pager: Pager, uses: &Uses) -> Arc<Self> {
        Arc::new(Self {
            id,
            outcome: watch::Sender::new(None),
            changed: OnceLock::new(),
            ordered_by: OnceLock::new(),
            has_started_a_run: AtomicBool::new(false),
            pager,
            _use: uses.begin(id),
        })
    }

    pub fn span(&self, name: &'static str) -> Span {
        Span::under(self.ordered_by.get().copied(), name).with("snapshot", self.id)
    }

    pub fn captured(&self, changed: Changed) {
        _ = self.changed.set(changed);
        self.resolve(Ok(()));
    }

    /// Whether the run that is about to start is likely to share the snapshot with others here.
    /// Call this once for each run. The first run from a snapshot that comes from elsewhere may be
    /// the only one, so what matters most to it is to fetch little.
    pub fn is_shared_by_next_run(&self) -> bool {
        self.has_started_a_run.swap(true, Ordering::Relaxed) || self.changed.get().is_some()
    }

    /// Says that the snapshot is available, or why it never will be. Only the first outcome counts.
    pub fn resolve(&self, outcome: Result<(), String>) {
        self.outcome.send_if_modified(|known| known.is_none() && known.replace(outcome).is_none());
    }

    pub async fn available(&self) -> Result<(), Error> {
        let mut outcome = self.outcome.subscribe();
        let outcome = outcome.wait_for(Option::is_some).await.ok().and_then(|known| known.clone());
        outcome.unwrap_or(Ok(())).map_err(Error::NoSnapshot)
    }

    pub async fn borrow(self: Arc<Self>, lender: Lender) {
        let borrowed = self.pager.clone().borrow(Borrow { snapshot: self.id, lender }).await;
        self.resolve(borrowed.map(drop).map_err(|status| Error::from(status).to_string()));
    }

    /// Loads the snapshot and fetches its working set, ahead of the first run.
    pub async fn warm(self: Arc<Self>) {
        if let Err(status) = self.pager.clone().warm(self.id).await {
            tracing::warn!(snapshot = %self.id, error = status.message(), "cannot load a template");
        }
    }
}

impl Drop for Snapshot {
    fn drop(&mut self) {
        let mut pager = self.pager.clone();
        let id = self.id;
        tokio::spawn(async move { pager.release(id).await });
    }
}
