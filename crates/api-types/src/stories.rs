//! Sandboxes' stories, and the usage of sandboxes and teams.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Time;

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Story {
    /// The oldest line comes first.
    pub lines: Vec<StoryLine>,
    /// At least this many earlier lines did not fit. To get them, ask again with the first line's
    /// `at` as `before`.
    pub omitted: usize,
    /// These sources, each a worker or the store, did not answer and may have more lines.
    pub unreachable: Vec<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct StoryLine {
    pub at: Time,
    /// The kind is `lifecycle`, `console` or `command`.
    pub kind: String,
    /// A lifecycle line's event is `created`, `forked`, `branched`, `ready`, `snapshot`,
    /// `capture_failed`, `pausing`, `paused`, `resumed`, `rolled_back`, `moving`, `moved`,
    /// `worker_silent`, `worker_back`, `memory_wait` or `ended`. Later releases may add more.
    pub event: Option<String>,
    /// A console line's text is whatever the guest printed.
    pub text: String,
    #[serde(rename = "sandboxID")]
    pub sandbox_id: String,
    #[serde(rename = "parentID")]
    pub parent_id: Option<String>,
    #[serde(rename = "workerID")]
    pub worker_id: String,
    /// The line belongs to this run of the sandbox, counted from 1.
    pub epoch: u64,
    /// The team is given on the events that control commits.
    pub team: Option<String>,
    /// The request with this `X-Request-Id` caused the line.
    #[serde(rename = "requestID")]
    pub request_id: Option<String>,
    /// A start or a wait for memory took this long, or a command ran this long until it ended or
    /// its client left. The duration is null until the wait or the command is over.
    pub duration_ms: Option<u64>,
    /// The exit code is null unless the command was followed to its end, and -1 after a signal.
    pub exit_code: Option<i32>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = UsageOverTime)]
pub struct Usage {
    /// The team is given only in answers about teams.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub team: Option<String>,
    /// The reserved vCPUs, multiplied by the time for which they were not paused.
    pub vcpu_seconds: f64,
    #[serde(rename = "memoryMiBSeconds")]
    pub memory_mib_seconds: u64,
    /// This many bytes are in the store at present.
    pub stored_bytes: u64,
}
