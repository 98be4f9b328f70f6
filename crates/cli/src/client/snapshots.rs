//! Snapshots and checkpoints, and going back to them.

use anyhow::Result;
use forkyard_model::{SandboxId, SnapshotName};
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Answer, Api};

pub struct NewSnapshot {
    pub name: Option<SnapshotName>,
    pub ttl_seconds: Option<u64>,
    pub memory: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Snapshot {
    #[serde(rename = "snapshotID")]
    pub id: String,
    pub names: Vec<String>,
    #[serde(rename = "sandboxID")]
    pub sandbox: Option<String>,
    pub created_at: String,
    pub expires_at: Option<String>,
    pub memory: bool,
    pub exclusive_bytes: u64,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Checkpoint {
    #[serde(rename = "snapshotID")]
    pub id: String,
    pub created_at: String,
    pub command: String,
}

#[derive(Deserialize)]
pub struct Undone {
    pub undone: String,
}

impl Api {
    pub async fn snapshot(&self, id: &SandboxId, new: &NewSnapshot) -> Result<Answer<Snapshot>> {
        let body = json!({"name": new.name, "ttlSeconds": new.ttl_seconds, "memory": new.memory});
        self.call(self.slow_post(&format!("/sandboxes/{id}/snapshots"), &body)).await
    }

    pub async fn snapshots(&self, of: Option<&SandboxId>) -> Result<Vec<Answer<Snapshot>>> {
        let request = || self.request(Method::GET, "/snapshots").query(&[("sandboxID", of)]);
        self.pages(request, usize::MAX).await
    }

    pub async fn delete_snapshot(&self, snapshot: &SnapshotName) -> Result<()> {
        self.send(self.request(Method::DELETE, &format!("/templates/{snapshot}"))).await.map(drop)
    }

    pub async fn rollback(&self, id: &SandboxId, to: &SnapshotName) -> Result<Value> {
        let body = json!({"snapshotID": to});
        self.call(self.slow_post(&format!("/sandboxes/{id}/rollback"), &body)).await
    }

    pub async fn undo(&self, id: &SandboxId) -> Result<Answer<Undone>> {
        self.call(self.slow_post(&format!("/sandboxes/{id}/undo"), &json!({}))).await
    }

    /// Oldest first.
    pub async fn checkpoints(&self, id: &SandboxId) -> Result<Vec<Answer<Checkpoint>>> {
        self.call(self.request(Method::GET, &format!("/sandboxes/{id}/checkpoints"))).await
    }

    pub async fn keep_checkpoints(&self, id: &SandboxId, keep: u32) -> Result<()> {
        let request = self.request(Method::PUT, &format!("/sandboxes/{id}/checkpoints"));
        self.send(request.json(&json!({"keep": keep}))).await.map(drop)
    }
}
