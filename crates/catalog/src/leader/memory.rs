//! What workers report of their memory, and how much of it a new run is expected to take.
//!
//! Reports come with renewals and stay in the leader's memory. Only plans read them, so applying a
//! command never depends on one.

use forkyard_model::{Resources, SandboxId};
use serde::{Deserialize, Serialize};

/// How many sandboxes a worker that stays short may name for moving.
pub const MAX_NAMED_TO_MOVE: usize = 16;

/// The memory that a VMM takes for itself, for each vCPU of its guest.
pub const VMM_BYTES: u64 = 32 << 20;

/// A new guest is expected to write one part in this many of its memory.
const WRITTEN_PART: u64 = 16;

/// A worker's memory, as its pager last measured it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkerMemory {
    pub budget_bytes: u64,
    /// All that counts against the budget.
    pub used_bytes: u64,
    /// The part of `used_bytes` that is in layers.
    pub shared_bytes: u64,
    /// The size, before compression, of the pages that are in spill files and not in memory.
    pub spilled_bytes: u64,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemoryReport {
    pub totals: WorkerMemory,
    /// The memory that new runs may count on, some of which would have to be spilled first.
    pub room_bytes: u64,
    /// The memory that a guest could take without anything being spilled.
    pub free_bytes: u64,
    /// The reservations of the runs that `room_bytes` allows for.
    pub counted: Resources,
    /// The sandboxes to move off a worker that stays short, each with the memory that it uses. Those
    /// whose leaving would help most come first.
    pub to_move: Vec<(SandboxId, u64)>,
    /// Whether the pager cannot free enough, so that guests are waiting for memory.
    #[serde(default)]
    pub has_shortage: bool,
}

impl MemoryReport {
    /// The room that is left once the worker's runs have reserved `reserved` in all, or `None` if
    /// those that it has not counted yet are expected to take more than there is.
    pub(crate) fn room_with(&self, reserved: Resources) -> Option<u64> {
        let uncounted = expected_bytes(reserved).saturating_sub(expected_bytes(self.counted));
        self.room_bytes.checked_sub(uncounted)
    }
}

/// The memory that runs with these reservations are expected to take, until they can be measured.
pub fn expected_bytes(reserved: Resources) -> u64 {
    let written = reserved.memory_mib.saturating_mul((1 << 20) / WRITTEN_PART);
    written.saturating_add(reserved.vcpus.saturating_mul(VMM_BYTES))
}
