//! A snapshot that this worker has a use for. The pager holds it until the last handle is dropped.

pub mod checkpoints;
pub mod holds;

use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use forkyard_catalog::{Lender, Rejection};
use forkyard_model::{SnapshotId, Trace};
use forkyard_rpc::ControlError;
use forkyard_rpc::control::{Abandon, Publish};
use forkyard_rpc::pager::{Borrow, Changed, Layers, Upload};
use forkyard_rpc::trace::Span;
use futures::FutureExt;
use tokio::sync::{Semaphore, watch};
use tokio::time::sleep;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::control::membership::{Membership, until_available};
use crate::error::Error;
use crate::host::cores;
use crate::pager::{self, Pager};
use crate::snapshot::holds::{Use, Uses};

/// A start that takes longer is waiting for the store or a hook, and holds up its siblings no more.
const LONGEST_TURN: Duration = Duration::from_millis(500);

/// How long an upload goes on after its order is closed. The catalog does not know that another loan
/// may share its layers.
const UNWANTED_UPLOAD: Duration = Duration::from_secs(15 * 60);

pub struct Snapshot {
    pub id: SnapshotId,
    /// Unset until it has been captured here, is lent or is in the store, or never will be.
    outcome: watch::Sender<Option<Result<(), String>>>,
    /// Set if it was captured here.
    pub changed: OnceLock<Changed>,
    /// The request that ordered its capture here.
    pub ordered_by: OnceLock<Trace>,
    has_started_a_run: AtomicBool,
    /// For the runs that start from it.
    turns: Semaphore,
    pager: Pager,
    _use: Use,
}

/// An order to upload a snapshot.
pub struct UploadOrder {
    /// Whether runs on other workers depend on it meanwhile.
    pub lent: bool,
    /// Cancelled when the order is closed.
    pub unwanted: CancellationToken,
    /// Dropped when those workers should look in the store.
    pub under_way: DropGuard,
}

impl Snapshot {
    pub fn awaited(id: SnapshotId, pager: Pager, uses: &Uses) -> Arc<Self> {
        let (outcome, changed, ordered_by, has_started_a_run) = Default::default();
        let turns = Semaphore::new(cores() + 1);
        Arc::new(Self {
            id,
            outcome,
            changed,
            ordered_by,
            has_started_a_run,
            turns,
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

    /// Asked once for each run. The first from a snapshot that comes from elsewhere may be the only
    /// one, so what matters most to it is to fetch little.
    pub fn is_shared_by_next_run(&self) -> bool {
        self.has_started_a_run.swap(true, Ordering::Relaxed) || self.changed.get().is_some()
    }

    /// Only the first outcome counts.
    pub fn resolve(&self, outcome: Result<(), String>) {
        self.outcome.send_if_modified(|known| known.is_none() && known.replace(outcome).is_none());
    }

    pub async fn available(&self) -> Result<(), Error> {
        let mut outcome = self.outcome.subscribe();
        let outcome = outcome.wait_for(Option::is_some).await.ok().and_then(|known| known.clone());
        outcome.unwrap_or(Ok(())).map_err(Error::NoSnapshot)
    }

    /// Does `start` when few enough other runs are starting from this snapshot. If all the children
    /// of a wide fork shared the processors, the first would be ready no sooner than the last.
    pub async fn in_turn<T>(&self, start: impl Future<Output = T>) -> T {
        let mut start = pin!(start);
        let turn = self.turns.acquire().await;
        let lapse = async {
            _ = self.available().await;
            sleep(LONGEST_TURN).await;
            drop(turn);
        };
        tokio::select! {
            started = &mut start => started,
            () = lapse => start.await,
        }
    }

    pub async fn borrow(self: Arc<Self>, lender: Lender) {
        let borrowed = self.pager.clone().borrow(Borrow { snapshot: self.id, lender }).await;
        self.resolve(borrowed.map(drop).map_err(|status| Error::from(status).to_string()));
    }

    /// Loads it and fetches its working set, ahead of the first run.
    pub async fn warm(self: Arc<Self>) {
        if let Err(status) = self.pager.clone().warm(self.id).await {
            tracing::warn!(snapshot = %self.id, error = status.message(), "cannot load a template");
        }
    }

    /// Waits for its capture, uploads it if it is to be published, and tells control how that went.
    pub async fn finish_capture(
        self: Arc<Self>,
        upload: Option<UploadOrder>,
        membership: Arc<Membership>,
    ) {
        let Membership { leader, caller, .. } = &*membership;
        let snapshot = self.id;
        let outcome = match (self.available().await, &upload) {
            // This worker may have stored it just before a restart, and its borrowers run on.
            (Err(cause), Some(upload)) if upload.lent => {
                let source = format!("its source, worker {}", caller.worker);
                let lost = format!("{source}, lost snapshot {snapshot} before it was durable");
                self.upload(upload).await.map_err(|_| format!("{lost}: {cause}"))
            }
            (Err(error), _) => Err(error.to_string()),
            (Ok(()), None) => return,
            (Ok(()), Some(upload)) => self.upload(upload).await,
        };
        let layers = match outcome {
            Ok(layers) => layers,
            Err(reason) => {
                pager::until_alive(&self.pager).await;
                tracing::error!(%snapshot, reason, "abandoning a snapshot");
                return abandon(snapshot, reason, membership).await;
            }
        };
        drop(upload.map(|upload| upload.under_way));
        tracing::info!(%snapshot, layers = layers.len(), "uploaded");
        let request = Publish { caller: caller.clone(), snapshot, layers };
        match self.span("commit").over(until_available(|| leader.publish(request.clone()))).await {
            Ok(()) => {}
            Err(ControlError::Rejected(reason @ Rejection::Collected(_))) => {
                tracing::error!(%snapshot, %reason, "abandoning a snapshot");
                abandon(snapshot, reason.to_string(), membership).await;
            }
            Err(error) => {
                tracing::info!(%snapshot, %error, "nothing waits for the snapshot any more")
            }
        }
    }

    async fn upload(&self, upload: &UploadOrder) -> Result<Layers, String> {
        let (mut pager, mut span) = (self.pager.clone(), self.span("upload"));
        let cause = tokio::select! {
            uploaded = pager.publish(Upload { snapshot: self.id, insist: upload.lent }) => {
                match uploaded {
                    Ok(layers) => return Ok(layers.into_inner()),
                    Err(status) => Error::from(status).to_string(),
                }
            }
            () = upload.unwanted.cancelled().then(|()| sleep(UNWANTED_UPLOAD)) => {
                "nothing has needed it for a long time".to_owned()
            }
        };
        span.fail(&cause);
        Err(format!("the snapshot could not be uploaded: {cause}"))
    }
}

/// Has control close the order for a pending snapshot.
pub async fn abandon(snapshot: SnapshotId, reason: String, membership: Arc<Membership>) {
    let request = Abandon { caller: membership.caller.clone(), snapshot, reason };
    // A rejection means that it is closed already.
    _ = until_available(|| membership.leader.abandon(request.clone())).await;
}

impl Drop for Snapshot {
    fn drop(&mut self) {
        let (mut pager, id) = (self.pager.clone(), self.id);
        tokio::spawn(async move { pager.release(id).await });
    }
}
