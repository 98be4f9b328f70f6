//! Applies the fence to each run: a run that may be restored elsewhere must not serve without a
//! lease.
//!
//! The renewal of the lease and the reconciler write the one [`SharedFence`], and only the
//! reconciler writes a run's [`Gate`]. Nothing here outlives the worker, so a new worker starts
//! with the fence shut.
//!
//! No timer shuts the fence: whoever is about to serve reads the clock. So a worker that wakes from
//! a stall or a suspend lets nothing through, whichever of its tasks runs first.

use std::time::Duration;

use forkyard_catalog::Lease;
use forkyard_model::Revision;
use rustix::time::{ClockId, clock_gettime};
use tokio::sync::watch;
use tokio::time::sleep;

/// How often a wait reads the clock again, because timers stand still while the host is suspended.
const CHECK_EVERY: Duration = Duration::from_secs(1);

/// The time since the host booted, suspends included.
pub fn now() -> Duration {
    clock_gettime(ClockId::Boottime).try_into().unwrap_or(Duration::MAX)
}

/// The worker's one fence, which all its tasks can watch. The fence starts shut.
#[derive(Clone, Default)]
pub struct SharedFence(watch::Sender<forkyard_worker_core::Fence>);

impl SharedFence {
    pub fn renewed(&self, asked_at: Duration, lease: Lease) {
        self.0.send_modify(|fence| fence.renewed(asked_at, lease));
    }

    /// Notes that a revision has been carried out. Call this only after locking the gates of the
    /// runs that the revision leaves out.
    pub fn applied(&self, revision: Revision) {
        self.0.send_if_modified(|fence| {
            let before = fence.shuts_at();
            fence.applied(revision);
            fence.shuts_at() != before
        });
    }

    pub fn gate(&self) -> Gate {
        Gate { fence: self.clone(), fencing: Default::default() }
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Fencing {
    #[default]
    Free,
    Fenced,
    Locked,
}

/// Says whether one run may serve now. The gate is always open unless the run is fenced.
#[derive(Clone, Default)]
pub struct Gate {
    fence: SharedFence,
    fencing: watch::Sender<Fencing>,
}

impl Gate {
    pub fn set_fenced(&self, fenced: bool) {
        let fencing = if fenced { Fencing::Fenced } else { Fencing::Free };
        self.fencing.send_if_modified(|known| std::mem::replace(known, fencing) != fencing);
    }

    /// Call this when the run has left the assignment. If the run is fenced, no later lease lets it
    /// serve.
    pub fn lock(&self) {
        if *self.fencing.borrow() == Fencing::Fenced {
            self.fencing.send_replace(Fencing::Locked);
        }
    }

    pub fn is_open(&self) -> bool {
        // The fence is read first, since it may open just after this gate is locked.
        let shuts_at = self.fence.0.borrow().shuts_at();
        match *self.fencing.borrow() {
            Fencing::Free => true,
            Fencing::Fenced => now() < shuts_at,
            Fencing::Locked => false,
        }
    }

    pub async fn open(&self) {
        let mut fence = self.fence.0.subscribe();
        let mut fencing = self.fencing.subscribe();
        while !self.is_open() {
            tokio::select! {
                _ = fence.changed() => {}
                _ = fencing.changed() => {}
            }
        }
    }

    pub async fn shut(&self) {
        let mut fencing = self.fencing.subscribe();
        while self.is_open() {
            let is_fenced = *fencing.borrow() == Fencing::Fenced;
            let left = self.fence.0.borrow().shuts_at().saturating_sub(now());
            tokio::select! {
                () = sleep(left.min(CHECK_EVERY)), if is_fenced => {}
                _ = fencing.changed() => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use forkyard_catalog::LEASE;

    use super::*;

    #[tokio::test]
    async fn a_fenced_run_serves_only_under_a_lease_and_never_after_it_has_left() {
        let fence = SharedFence::default();
        let [free, fenced, left] = [(); 3].map(|()| fence.gate());
        let open = || [&free, &fenced, &left].map(Gate::is_open);
        let lease = |revision| Lease { granted: true, revision: Revision(revision), holds: 0 };
        [&fenced, &left].into_iter().for_each(|gate| gate.set_fenced(true));
        assert_eq!(open(), [true, false, false]);

        fence.renewed(now() + Duration::from_millis(50) - LEASE, lease(0));
        fenced.shut().await;
        fence.renewed(now(), lease(7));
        assert_eq!(open(), [true, false, false]);
        left.lock();
        tokio::join!(fenced.open(), async { fence.applied(Revision(7)) });
        assert_eq!(open(), [true, true, false]);
    }
}
