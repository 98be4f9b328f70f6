//! A worker's side of its lease: until when its fenced runs may serve.
//!
//! The worker counts a lease from when it asked, and the leader from when it heard, and then waits
//! a margin more. So by the time that a run is restored elsewhere, the old one has stopped serving.

use std::time::Duration;

use forkyard_catalog::{LEASE, Lease};
use forkyard_model::Revision;

/// Times are on any clock of the worker's that never stops or goes back.
#[derive(Debug, Default)]
pub struct Fence {
    applied: Revision,
    shuts_at: Duration,
    /// Leases that wait for an assignment, and when they end.
    waiting: Vec<(Revision, Duration)>,
}

impl Fence {
    /// `asked_at` is from before the renewal was first sent.
    pub fn renewed(&mut self, asked_at: Duration, lease: Lease) {
        self.waiting.retain(|(_, ends)| *ends > asked_at);
        if lease.granted {
            self.waiting.push((lease.revision, asked_at + LEASE));
        }
        self.applied(self.applied);
    }

    /// Call it once the runs that this assignment leaves out can serve no more.
    pub fn applied(&mut self, revision: Revision) {
        self.applied = self.applied.max(revision);
        let ready = self.waiting.extract_if(.., |(needed, _)| *needed <= self.applied);
        self.shuts_at = ready.map(|(_, ends)| ends).fold(self.shuts_at, Duration::max);
    }

    /// Fenced runs may serve before this time, and not from it on.
    pub fn shuts_at(&self) -> Duration {
        self.shuts_at
    }
}
