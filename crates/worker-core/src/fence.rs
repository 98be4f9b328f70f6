//! Decides until when a worker's fenced runs may serve, from the leases that it is granted.
//!
//! The worker counts a lease from when it asked, and the leader from when it heard, and then waits
//! a margin more. So by the time that a run is restored elsewhere, the old one has stopped serving.
//! The state is in the worker's memory, so a worker that restarts begins with its fence shut.

use std::time::Duration;

use forkyard_catalog::{LEASE, Lease};
use forkyard_model::Revision;

/// A worker's side of its lease. Times are on any clock of the worker's that never stops or goes back.
#[derive(Debug, Default)]
pub struct Fence {
    /// The newest revision of its assignment that the worker has acted on.
    applied: Revision,
    shuts_at: Duration,
    /// The leases that do not count yet: the revision that each waits for, and when it ends.
    waiting: Vec<(Revision, Duration)>,
}

impl Fence {
    /// Records the answer to a renewal. `asked_at` is from before the renewal was first sent.
    pub fn renewed(&mut self, asked_at: Duration, lease: Lease) {
        self.waiting.retain(|(_, ends)| *ends > asked_at);
        if lease.granted {
            self.waiting.push((lease.revision, asked_at + LEASE));
        }
        self.applied(self.applied);
    }

    /// Records that the runs which this revision of the assignment leaves out can serve no more.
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
