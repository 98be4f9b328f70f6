//! Families of sandboxes, and their snapshots.

use forkyard_model::SandboxId;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Time;

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Tree {
    /// Parents come before their children. A sandbox that has ended is listed while one of its
    /// descendants lives or one of its snapshots is kept.
    pub sandboxes: Vec<TreeSandbox>,
    /// The sandboxes started from these snapshots, have them as checkpoints, or are their sources.
    pub snapshots: Vec<TreeSnapshot>,
    /// True if there were more than 20,000 sandboxes, so that some are left out.
    pub truncated: bool,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct TreeSandbox {
    #[serde(rename = "sandboxID")]
    pub sandbox_id: String,
    #[serde(rename = "parentID")]
    pub parent_id: Option<String>,
    /// The state is `running`, `paused` or `ended`.
    pub state: String,
    pub end_reason: Option<String>,
    #[serde(rename = "templateID")]
    pub template_id: Option<String>,
    /// The worker is null unless the sandbox is running.
    #[serde(rename = "workerID")]
    pub worker_id: Option<String>,
    /// The sandbox's run started from this snapshot. A paused sandbox will resume from it.
    #[serde(rename = "snapshotID")]
    pub snapshot_id: Option<String>,
    /// The snapshot ids of the sandbox's checkpoints, oldest first.
    pub checkpoints: Vec<String>,
    pub started_at: Option<Time>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct TreeSnapshot {
    #[serde(rename = "snapshotID")]
    pub snapshot_id: String,
    pub names: Vec<String>,
    /// The snapshot was taken of this sandbox. It is given only if the snapshot is kept, or is not
    /// durable yet.
    #[serde(rename = "sandboxID")]
    pub sandbox_id: Option<String>,
    /// True if a user keeps the snapshot. Any other snapshot is deleted when nothing uses it.
    pub kept: bool,
    /// True if the snapshot is in object storage, and not on its worker alone.
    pub durable: bool,
    /// This worker made the snapshot.
    #[serde(rename = "workerID")]
    pub worker_id: String,
    /// No other snapshot uses this many of the snapshot's stored bytes. Until the snapshot is
    /// durable, this counts the bytes that had changed since the one before, and is null if the
    /// worker did not say.
    pub exclusive_bytes: Option<u64>,
    pub expires_at: Option<Time>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = Killed)]
pub struct KillTreeResult {
    /// The request ended the sandboxes with these ids. Those that had ended already are left out.
    #[schema(value_type = Vec<String>)]
    pub killed: Vec<SandboxId>,
}
