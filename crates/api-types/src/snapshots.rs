//! Kept snapshots and checkpoints, and going back to them.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Sandbox, Time};

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct SnapshotRequest {
    /// The name has the form `name` or `name:tag`. A name that is in use moves to the new snapshot.
    pub name: Option<String>,
    /// With false, only the disk is kept, and a sandbox that is created from the snapshot boots.
    pub memory: Option<bool>,
    /// The snapshot is deleted after this many seconds. By default it never expires.
    pub ttl_seconds: Option<i64>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Snapshot {
    #[serde(rename = "snapshotID")]
    pub snapshot_id: String,
    pub names: Vec<String>,
    /// The snapshot was taken of this sandbox.
    #[serde(rename = "sandboxID")]
    pub sandbox_id: String,
    pub created_at: Time,
    pub expires_at: Option<Time>,
    /// True if the snapshot contains memory as well as the disk.
    pub memory: bool,
    /// No other snapshot uses this many of the snapshot's stored bytes.
    pub exclusive_bytes: u64,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RollbackRequest {
    /// The sandbox goes back to the kept snapshot with this name or id, or to its own checkpoint
    /// with this id.
    #[serde(rename = "snapshotID")]
    pub snapshot_id: String,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = Undone)]
pub struct UndoResult {
    #[serde(flatten)]
    pub sandbox: Sandbox,
    /// This command was taken back.
    pub undone: String,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Checkpoint {
    #[serde(rename = "snapshotID")]
    pub snapshot_id: String,
    pub created_at: Time,
    /// The checkpoint was taken before this command, which is cut to 200 characters. The text is
    /// empty for a key without the scope `write`, since commands may contain secrets.
    pub command: String,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CheckpointsRequest {
    /// The sandbox keeps this many checkpoints, and drops older ones. Zero turns them off.
    #[schema(maximum = 64)]
    pub keep: u32,
}
