//! The memory that workers and sandboxes really take, as their hosts measure it.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Copy, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct WorkerMemory {
    /// The worker keeps `usedBytes` within this budget.
    pub budget_bytes: u64,
    /// The worker and its sandboxes take this much of the host's memory.
    pub used_bytes: u64,
    /// This part of `usedBytes` is pages that sandboxes can share, each counted once.
    pub shared_bytes: u64,
    /// This much, before compression, is on the worker's disk instead of in its memory.
    pub spilled_bytes: u64,
}

/// Every field is null while the sandbox's worker gives no measurement. A paused sandbox takes no
/// memory.
#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct SandboxMemory {
    /// The sandbox has this much in its host's memory.
    pub used_bytes: Option<u64>,
    /// This part of `usedBytes` is pages that other sandboxes can share. It counts in full, however
    /// many do.
    pub shared_bytes: Option<u64>,
    /// This much, before compression, is on the worker's disk instead of in its memory.
    pub spilled_bytes: Option<u64>,
    /// The sandbox has been idle since its worker moved its memory to disk.
    pub shrunk: Option<bool>,
    /// Says why the guest is waiting for memory, if it is.
    pub waiting: Option<String>,
}
