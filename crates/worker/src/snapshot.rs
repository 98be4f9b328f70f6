//! A snapshot that this worker has a use for. The pager holds it until the last handle is dropped.

use std::sync::{Arc, OnceLock};

use forkyard_model::SnapshotId;
use forkyard_rpc::control::{Abandon, Publish};
use forkyard_rpc::pager::Sealed;
use tokio::sync::watch;

use crate::error::Error;
use crate::membership::{Membership, persist};
use crate::pager::Pager;

#[derive(Clone, Copy)]
pub struct Changed {
    pub since_last: Sealed,
    /// The sum over this capture and all that led up to it on this worker.
    pub in_all: Sealed,
}

pub struct Snapshot {
    pub id: SnapshotId,
    /// Unset until it has been captured here or is in the store, or never will be.
    outcome: watch::Sender<Option<Result<(), String>>>,
    /// Set if it was captured here.
    pub changed: OnceLock<Changed>,
    pager: Pager,
}

impl Snapshot {
    pub fn awaited(id: SnapshotId, pager: Pager) -> Arc<Self> {
        Arc::new(Self { id, outcome: watch::Sender::new(None), changed: OnceLock::new(), pager })
    }

    /// Only the first outcome counts.
    pub fn settle(&self, outcome: Result<(), String>) {
        self.outcome.send_if_modified(|known| known.is_none() && known.replace(outcome).is_none());
    }

    pub async fn available(&self) -> Result<(), Error> {
        let mut outcome = self.outcome.subscribe();
        let outcome = outcome.wait_for(Option::is_some).await.ok().and_then(|known| known.clone());
        outcome.unwrap_or(Ok(())).map_err(Error::NoSnapshot)
    }

    /// Loads it and fetches its working set, ahead of the first run.
    pub async fn warm(self: Arc<Self>) {
        if let Err(status) = self.pager.clone().warm(self.id).await {
            tracing::warn!(snapshot = %self.id, error = status.message(), "cannot load a template");
        }
    }

    /// Waits for its capture, uploads it if it is to be published, and tells control how that went.
    pub async fn see_through(self: Arc<Self>, publish: bool, membership: Arc<Membership>) {
        let Membership { leader, caller } = &*membership;
        let snapshot = self.id;
        let outcome = match self.available().await {
            Err(error) => Err(error.to_string()),
            Ok(()) if !publish => return,
            Ok(()) => self.pager.clone().publish(snapshot).await.map_err(|status| {
                format!("the snapshot could not be uploaded: {}", Error::from(status))
            }),
        };
        let layers = match outcome {
            Ok(layers) => layers.into_inner(),
            Err(reason) => {
                tracing::error!(%snapshot, reason, "abandoning a snapshot");
                return abandon(snapshot, reason, membership).await;
            }
        };
        tracing::info!(%snapshot, layers = layers.len(), "uploaded");
        let request = Publish { caller: caller.clone(), snapshot, layers };
        if let Err(error) = persist(|| leader.publish(request.clone())).await {
            tracing::info!(%snapshot, %error, "nothing waits for the snapshot any more");
        }
    }
}

/// Has control close the order for a pending snapshot.
pub async fn abandon(snapshot: SnapshotId, reason: String, membership: Arc<Membership>) {
    let request = Abandon { caller: membership.caller.clone(), snapshot, reason };
    // A rejection means that it is closed already.
    _ = persist(|| membership.leader.abandon(request.clone())).await;
}

impl Drop for Snapshot {
    fn drop(&mut self) {
        let (mut pager, id) = (self.pager.clone(), self.id);
        tokio::spawn(async move { pager.release(id).await });
    }
}
