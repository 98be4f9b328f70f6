//! `GET /metrics`: what a guest says it uses, as JSON with envd's names.

use serde::{Deserialize, Serialize};

pub const PATH: &str = "/metrics";

/// Sizes are in bytes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Metrics {
    /// Seconds since 1970.
    pub ts: i64,
    pub cpu_count: u32,
    /// The load of all processors together, from 0 to 100, over the moment before the answer.
    pub cpu_used_pct: f32,
    pub mem_total: u64,
    pub mem_used: u64,
    pub mem_cache: u64,
    pub disk_total: u64,
    pub disk_used: u64,
}
