//! What a guest reports about itself: its recent commands, and its use of resources.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Time;

/// The two lists have the same events in different forms, oldest first.
#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct SandboxLogs {
    pub logs: Vec<SandboxLog>,
    pub log_entries: Vec<SandboxLogEntry>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct SandboxLog {
    pub timestamp: Time,
    /// The line is an object in JSON, with the entry's level, message and fields.
    pub line: String,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct SandboxLogEntry {
    pub timestamp: Time,
    pub level: String,
    /// The message is a command, a piece of its output, or how it ended.
    pub message: String,
    /// The fields are `logger`, `pid`, and `stream`, which is `start`, `stdout`, `stderr` or `end`.
    pub fields: BTreeMap<String, String>,
}

/// Sizes are in bytes. The guest itself reports what is used, so trust that only as far as the
/// guest.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct SandboxMetric {
    pub timestamp: Time,
    pub timestamp_unix: u64,
    pub cpu_count: u32,
    pub cpu_used_pct: f32,
    pub mem_used: u64,
    pub mem_total: u64,
    pub mem_cache: u64,
    pub disk_used: u64,
    pub disk_total: u64,
}
