//! Snapshots and checkpoints, and going back to them.

use anyhow::Result;
use forkyard_api_types::{
    Checkpoint, CheckpointsRequest, RollbackRequest, Sandbox, Snapshot, SnapshotRequest, UndoResult,
};
use forkyard_model::{SandboxId, SnapshotName};
use reqwest::Method;
use serde_json::json;

use super::{Answer, Api};

impl Api {
    pub async fn snapshot(
        &self,
        id: &SandboxId,
        request: &SnapshotRequest,
    ) -> Result<Answer<Snapshot>> {
        self.call(self.slow_post(&format!("/sandboxes/{id}/snapshots"), request)).await
    }

    pub async fn snapshots(&self, of: Option<&SandboxId>) -> Result<Vec<Answer<Snapshot>>> {
        let request = || self.request(Method::GET, "/snapshots").query(&[("sandboxID", of)]);
        self.pages(request, usize::MAX).await
    }

    pub async fn delete_snapshot(&self, snapshot: &SnapshotName) -> Result<()> {
        self.send(self.request(Method::DELETE, &format!("/templates/{snapshot}"))).await.map(drop)
    }

    pub async fn rollback(&self, id: &SandboxId, to: &SnapshotName) -> Result<Answer<Sandbox>> {
        let body = RollbackRequest { snapshot_id: to.to_string() };
        self.call(self.slow_post(&format!("/sandboxes/{id}/rollback"), &body)).await
    }

    pub async fn undo(&self, id: &SandboxId) -> Result<Answer<UndoResult>> {
        self.call(self.slow_post(&format!("/sandboxes/{id}/undo"), &json!({}))).await
    }

    /// Lists a sandbox's checkpoints, oldest first.
    pub async fn checkpoints(&self, id: &SandboxId) -> Result<Vec<Answer<Checkpoint>>> {
        self.call(self.request(Method::GET, &format!("/sandboxes/{id}/checkpoints"))).await
    }

    pub async fn keep_checkpoints(&self, id: &SandboxId, keep: u32) -> Result<()> {
        let path = format!("/sandboxes/{id}/checkpoints");
        self.send(self.with_body(Method::PUT, &path, &CheckpointsRequest { keep })).await.map(drop)
    }
}
