//! How a VMM competes with the others for the host's processors.

use std::num::NonZeroU32;

use forkyard_sys::{IoContext, SystemError, threads};

use super::Cgroup;

/// A VMM's weight in the kernel's scheduler, as a fraction of that of a VMM which is serving.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CpuWeight {
    pub one_in: NonZeroU32,
}

impl CpuWeight {
    pub const FULL: Self = Self { one_in: NonZeroU32::MIN };
}

/// A handle to one VMM's scheduling, which can be used while the VMM is busy with a call.
pub struct Scheduling {
    pub(crate) cgroup: Cgroup,
    pub(crate) pid: u32,
}

impl Scheduling {
    pub fn set_weight(&self, weight: CpuWeight) -> Result<(), SystemError> {
        self.cgroup.set_weight(weight).context("set a VMM's scheduling weight")
    }

    /// Whether any of the VMM's threads is running, or is waiting for a processor.
    pub fn is_runnable(&self) -> bool {
        threads::any_is_runnable(self.pid as i32)
    }
}
