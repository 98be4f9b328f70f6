//! What a leader knows that is not in the log: workers' leases, what each has been sent, and the
//! requests that wait for room.
//!
//! All of it is in memory, and ends with the leadership. The next leader gives every worker a full
//! lease, and assumes that each has been sent its newest assignment.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use forkyard_catalog::{Assignment, Catalog, Leases, Planner, Rejection};
use forkyard_model::limits::MAX_REASON_CHARS;
use forkyard_model::{Incarnation, LayerId, Revision, WorkerName};
use forkyard_rpc::control::{AssignmentUpdate, Lease, Renew};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::now;
use crate::queue::SharedQueue;

/// An unbroken stretch of leading a quorum, within one term, and what the leader knows only during
/// it.
pub struct Leadership {
    began: Instant,
    pub queue: SharedQueue,
    leases: Mutex<Leases>,
    /// The newest assignment that each worker may have been sent, by this leader or any before.
    sent: Mutex<BTreeMap<WorkerName, Revision>>,
    /// The last assignment that this leader sent to each worker, and its tag.
    last_sent: Mutex<BTreeMap<WorkerName, (u64, Arc<Assignment>)>>,
}

impl Leadership {
    pub fn begin(catalog: &Catalog) -> Self {
        let sent = catalog.workers().map(|worker| (worker.offer.name.clone(), worker.revision));

        Self {
            began: Instant::now(),
            queue: SharedQueue::default(),
            leases: Mutex::default(),
            sent: Mutex::new(sent.collect()),
            last_sent: Mutex::default(),
        }
    }

    /// Records that `assignment` goes to a worker, and returns the update to send. The update has
    /// only the changes if `known` is the tag of the last one sent.
    pub fn record_sent(
        &self,
        worker: WorkerName,
        known: Option<u64>,
        assignment: Assignment,
    ) -> AssignmentUpdate {
        let tag = rand::random();
        let assignment = Arc::new(assignment);
        let mut sent = self.sent.lock();
        let newest = sent.entry(worker.clone()).or_default();
        *newest = assignment.revision.max(*newest);
        drop(sent);
        let last = self.last_sent.lock().insert(worker, (tag, assignment.clone()));
        let last = last.filter(|(tag, _)| Some(*tag) == known).map(|(_, last)| last);
        AssignmentUpdate { update: assignment.since(last.as_deref()), tag }
    }

    /// The time on the clock of the leases and of the queue.
    pub fn age(&self) -> Duration {
        self.began.elapsed()
    }

    pub fn sent_to(&self, worker: &WorkerName) -> Revision {
        self.sent.lock().get(worker).copied().unwrap_or_default()
    }

    pub fn renew(&self, worker: WorkerName, incarnation: Incarnation, cached: Option<&[LayerId]>) {
        self.leases.lock().renew(worker, incarnation, cached, self.began.elapsed());
    }

    pub fn grant(&self, catalog: &Catalog, renewal: Renew) -> Result<Lease, Rejection> {
        let Renew { caller, cached, refusing, memory } = renewal;
        let refusing = refusing.map(|why| why.chars().take(MAX_REASON_CHARS).collect());
        let mut leases = self.leases.lock();
        let age = self.began.elapsed();
        let worker = &caller.worker;
        let lease =
            leases.grant(catalog, worker, caller.incarnation, cached.as_deref(), refusing, age)?;
        leases.record_memory(worker, memory, now());
        Ok(lease)
    }

    pub fn plan<T>(&self, catalog: &Catalog, plan: impl FnOnce(Planner) -> T) -> T {
        let leases = &self.leases.lock();
        plan(Planner {
            catalog,
            leases,
            term_age: self.began.elapsed(),
            now: now(),
            promises: None,
        })
    }
}
