//! What follows a capture: its upload, and the commit that makes it durable or gives it up.

use std::sync::Arc;
use std::time::Duration;

use forkyard_catalog::Rejection;
use forkyard_model::SnapshotId;
use forkyard_rpc::ControlError;
use forkyard_rpc::control::{Abandon, Publish};
use forkyard_rpc::pager::{Layers, Upload};
use futures::FutureExt;
use tokio::time::sleep;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::Snapshot;
use crate::control::membership::{Membership, until_available};
use crate::error::Error;
use crate::pager;

/// How long an upload goes on after its order is closed. It does not end at once, because another
/// loan may share its layers, which the catalog does not know.
const UNWANTED_UPLOAD: Duration = Duration::from_secs(15 * 60);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum UploadPurpose {
    /// The snapshot is a pause, a kept snapshot or an autosave. Its upload may fail.
    Save,
    /// Runs on other workers borrow the snapshot meanwhile, so its upload outlasts a store's
    /// outage.
    Loan,
}

pub struct UploadOrder {
    pub purpose: UploadPurpose,
    /// Cancelled when the order to capture has left the assignment.
    pub order_closed: CancellationToken,
    /// Dropped when the upload has ended, which tells borrowers to look in the store.
    pub under_way: DropGuard,
}

/// Waits for the capture of `snapshot`, uploads it if there is an order to, and tells control of
/// the upload or of a failure.
pub async fn finish_capture(
    snapshot: Arc<Snapshot>,
    order: Option<UploadOrder>,
    membership: Arc<Membership>,
) {
    let Membership { leader, caller, .. } = &*membership;
    let id = snapshot.id;
    let outcome = match (snapshot.available().await, &order) {
        // This worker may have stored the snapshot just before a restart, and its borrowers run on.
        (Err(cause), Some(order)) if order.purpose == UploadPurpose::Loan => {
            let source = format!("its source, worker {}", caller.worker);
            let lost = format!("{source}, lost snapshot {id} before it was durable");
            upload(&snapshot, order).await.map_err(|_| format!("{lost}: {cause}"))
        }
        (Err(error), _) => Err(error.to_string()),
        (Ok(()), None) => return,
        (Ok(()), Some(order)) => upload(&snapshot, order).await,
    };
    let layers = match outcome {
        Ok(layers) => layers,
        Err(reason) => {
            pager::until_alive(&snapshot.pager).await;
            tracing::error!(snapshot = %id, reason, "abandoning a snapshot");
            return abandon(id, reason, membership).await;
        }
    };
    drop(order.map(|order| order.under_way));
    tracing::info!(snapshot = %id, layers = layers.len(), "uploaded");
    let request = Publish { caller: caller.clone(), snapshot: id, layers };
    match snapshot.span("commit").over(until_available(|| leader.publish(request.clone()))).await {
        Ok(()) => {}
        Err(ControlError::Rejected(reason @ Rejection::Collected(_))) => {
            tracing::error!(snapshot = %id, %reason, "abandoning a snapshot");
            abandon(id, reason.to_string(), membership).await;
        }
        Err(error) => {
            tracing::info!(snapshot = %id, %error, "nothing waits for the snapshot any more")
        }
    }
}

async fn upload(snapshot: &Snapshot, order: &UploadOrder) -> Result<Layers, String> {
    let mut pager = snapshot.pager.clone();
    let mut span = snapshot.span("upload");
    let request = Upload { snapshot: snapshot.id, insist: order.purpose == UploadPurpose::Loan };
    let cause = tokio::select! {
        uploaded = pager.publish(request) => match uploaded {
            Ok(layers) => return Ok(layers.into_inner()),
            Err(status) => Error::from(status).to_string(),
        },
        () = order.order_closed.cancelled().then(|()| sleep(UNWANTED_UPLOAD)) => {
            "nothing has needed it for a long time".to_owned()
        }
    };
    span.fail(&cause);
    Err(format!("the snapshot could not be uploaded: {cause}"))
}

/// Has control close the order for a pending snapshot.
pub async fn abandon(snapshot: SnapshotId, reason: String, membership: Arc<Membership>) {
    let request = Abandon { caller: membership.caller.clone(), snapshot, reason };
    // A rejection means that the order is closed already.
    _ = until_available(|| membership.leader.abandon(request.clone())).await;
}
