//! Captures a sandbox: to pause it, to keep a snapshot of it, or as a checkpoint.

use std::sync::Arc;
use std::time::Duration;

use forkyard_catalog::{Checkpoint, Rejection, SizedSnapshot, SnapshotFilter};
use forkyard_encryption::Purpose;
use forkyard_model::limits::MAX_LABEL_CHARS;
use forkyard_model::{Contents, SandboxId, SnapshotId, SnapshotName};
use forkyard_rpc::control::{
    AwaitSnapshot, DeleteSnapshot, Keep, ListSnapshots, Pause, ResolveCheckpoint, SnapshotPage,
    TakeCheckpoint,
};
use tokio::time::{Instant, timeout};

use super::{OperationError, Operations, Outcome, UPLOAD_WITHIN, failed_write};
use crate::stats;

/// A checkpoint may have to wait for its run to start.
const CAPTURE_WITHIN: Duration = Duration::from_secs(300);

/// How long a command's answer waits for its checkpoint to be resolved.
const RESOLVE_WITHIN: Duration = Duration::from_secs(2);

/// A checkpoint whose command has yet to start.
pub struct ProvisionalCheckpoint {
    id: SandboxId,
    pub snapshot: SnapshotId,
    /// Whether an older checkpoint must go if the command starts.
    is_extra: bool,
}

pub struct NewSnapshot {
    pub contents: Contents,
    pub name: Option<SnapshotName>,
    /// How long the snapshot is kept, which may be `FOREVER`.
    pub ttl: Duration,
}

impl Operations {
    /// Answers when the sandbox is durable. Fails with `Rejection::Paused` if it was paused already.
    pub async fn pause(self: &Arc<Self>, id: SandboxId, contents: Contents) -> Outcome<()> {
        let asked = Instant::now();
        self.detached(|this| async move {
            let snapshot = SnapshotId(rand::random());
            let pause = Pause { id: id.clone(), snapshot, contents };
            let outcome = match this.when_settled(|| this.control.pause(pause.clone())).await {
                Ok(()) => this.await_durable(&id, snapshot).await.map(drop),
                Err(error) if matches!(error.rejection(), Some(Rejection::Paused(_))) => Err(error),
                Err(error) => return Err(error),
            };
            let now = this.get(id.clone()).await.inspect(|now| _ = this.locations.learn(now));
            // If control's first answer was lost, the pause that was in the way was this one.
            if !now.is_ok_and(|now| now.sandbox.snapshot == snapshot) {
                outcome?;
            }
            tracing::info!(sandbox = %id, %snapshot, "paused");
            stats::paused(asked.elapsed());
            Ok(())
        })
        .await
    }

    /// Answers when the snapshot is durable. The sandbox stays as it is, running or paused.
    pub async fn snapshot(
        self: &Arc<Self>,
        id: SandboxId,
        new: NewSnapshot,
    ) -> Outcome<SizedSnapshot> {
        let NewSnapshot { contents, name, ttl } = new;
        let keep = Keep { id, snapshot: SnapshotId(rand::random()), contents, name, ttl };
        self.detached(|this| async move {
            this.when_settled(|| this.control.keep(keep.clone())).await?;
            this.await_durable(&keep.id, keep.snapshot).await
        })
        .await
    }

    pub async fn list_snapshots(
        &self,
        filter: SnapshotFilter,
        limit: usize,
    ) -> Outcome<SnapshotPage> {
        let filter = SnapshotFilter { team: self.team.clone(), ..filter };
        Ok(self.control.list_snapshots(ListSnapshots { filter, limit }).await?)
    }

    pub async fn delete_snapshot(self: &Arc<Self>, name: SnapshotName) -> Outcome<()> {
        self.detached(|this| async move {
            let delete = DeleteSnapshot { team: this.team.clone(), name };
            this.control.delete_snapshot(delete).await.map_err(failed_write)
        })
        .await
    }

    /// Takes a checkpoint before the command `label`, and answers when the worker has captured it.
    pub async fn checkpoint(
        self: &Arc<Self>,
        id: SandboxId,
        label: String,
    ) -> Outcome<ProvisionalCheckpoint> {
        let snapshot = SnapshotId(rand::random());
        let label = label.chars().take(MAX_LABEL_CHARS).collect();
        let (label, sealed_label) =
            self.sealing.seal_text(Purpose::Checkpoint(snapshot), label).await?;
        let take = TakeCheckpoint { id, snapshot, label, sealed_label, provisional: true };
        self.detached(|this| async move {
            let located = this.when_settled(|| this.control.take_checkpoint(take.clone())).await?;
            let outcome = timeout(CAPTURE_WITHIN, this.workers.await_capture(&located, snapshot));
            let failure = match outcome.await {
                Ok(Ok(Some(outcome))) => outcome.err(),
                // The checkpoint has failed already, or later commands have pushed it out.
                Ok(Ok(None)) => {
                    let last_failure = this.get(take.id.clone()).await?.sandbox.last_failure;
                    last_failure.filter(|(failed, _)| *failed == snapshot).map(|(_, why)| why)
                }
                Ok(Err(no_answer)) => {
                    return Err(OperationError::unreachable(&located, no_answer.cause));
                }
                Err(_) => {
                    return Err(OperationError::unreachable(
                        &located,
                        "its checkpoint took too long".into(),
                    ));
                }
            };
            if let Some(why) = failure {
                return Err(Rejection::NotCaptured(why).into());
            }
            let kept = located.sandbox.spec.policy.checkpoints as usize;
            let is_extra = located.sandbox.checkpoints.len() > kept;
            Ok(ProvisionalCheckpoint { id: take.id, snapshot, is_extra })
        })
        .await
    }

    /// The command that a checkpoint came before.
    pub fn command_of(&self, checkpoint: &Checkpoint) -> String {
        let Checkpoint { snapshot, label, sealed_label, .. } = checkpoint;
        self.sealing.open_text(Purpose::Checkpoint(*snapshot), label.clone(), sealed_label.as_ref())
    }

    /// Lets a checkpoint push out the oldest or, if its command never started, drops it.
    pub async fn resolve_checkpoint(
        self: &Arc<Self>,
        checkpoint: ProvisionalCheckpoint,
        may_have_run: bool,
    ) {
        let ProvisionalCheckpoint { id, snapshot, is_extra } = checkpoint;
        if may_have_run && !is_extra {
            return;
        }
        let resolve = ResolveCheckpoint { id, snapshot, may_have_run };
        let resolved = self
            .detached(|this| async move { Ok(this.control.resolve_checkpoint(resolve).await?) });
        // If control is away, or is of the first release, the checkpoint stays until it is pushed out.
        _ = timeout(RESOLVE_WITHIN, resolved).await;
    }

    async fn await_durable(
        &self,
        source: &SandboxId,
        snapshot: SnapshotId,
    ) -> Outcome<SizedSnapshot> {
        let began = Instant::now();
        while began.elapsed() < UPLOAD_WITHIN {
            let request = AwaitSnapshot { source: source.clone(), snapshot };
            if let Some(durable) =
                self.control.await_snapshot(request).await.map_err(failed_write)?
            {
                return Ok(durable);
            }
        }
        Err(OperationError::SlowUpload(source.clone()))
    }
}
