//! How a VMM competes with the others for the host's processors.

use std::fs;
use std::num::NonZeroU32;

use forkyard_sys::{IoContext, SystemError};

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
        is_runnable(self.pid)
    }
}

fn is_runnable(pid: u32) -> bool {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    threads.filter_map(|thread| fs::read(thread.path().join("stat")).ok()).any(|stat| {
        // A thread chooses its own name, so the state is found after the last parenthesis.
        let after_name = stat.rsplit(|byte| *byte == b')').next();
        after_name.is_some_and(|fields| fields.starts_with(b" R"))
    })
}

#[test]
fn a_process_is_runnable_until_it_sleeps() {
    assert!(is_runnable(std::process::id()));
    let mut sleeper = std::process::Command::new("sleep").arg("600").spawn().unwrap();
    while is_runnable(sleeper.id()) {
        std::thread::yield_now();
    }
    assert!(sleeper.try_wait().unwrap().is_none());
    sleeper.kill().unwrap();
    sleeper.wait().unwrap();
}
