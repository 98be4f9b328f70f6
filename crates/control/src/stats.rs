//! The control node's metrics.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use forkyard_catalog::{Catalog, RegionCounts};
use forkyard_model::Resources;
use metrics::{
    Unit, counter, describe_counter, describe_gauge, describe_histogram, gauge, histogram,
};
use openraft::LogIdOptionExt;
use openraft::async_runtime::WatchReceiver;
use tokio::sync::watch;

use crate::raft::Raft;
use crate::replica::Replica;

const SAMPLE_EVERY: Duration = Duration::from_millis(500);

const TERM: &str = "forkyard_raft_term";
const LEADER: &str = "forkyard_raft_leader";
const APPLIED: &str = "forkyard_raft_applied_index";
const COMMITTED: &str = "forkyard_raft_committed_index";
const COMMIT_DURATION: &str = "forkyard_raft_commit_duration_seconds";
const COMMIT_FAILURES: &str = "forkyard_raft_commit_failures_total";
const LAG: &str = "forkyard_raft_lag_entries";
const VOTERS: &str = "forkyard_raft_voters";
const SANDBOXES: &str = "forkyard_catalog_sandboxes";
const SNAPSHOTS: &str = "forkyard_catalog_snapshots";
const WORKERS: &str = "forkyard_catalog_workers";
const BYTES: &str = "forkyard_catalog_bytes";
const BACKUP_FAILING: &str = "forkyard_backup_failing";
const COLLECTION_PASSES: &str = "forkyard_collection_passes_total";
const COLLECTION_FAILURES: &str = "forkyard_collection_failures_total";
const COLLECTION_FAILING: &str = "forkyard_collection_failing";
const DELETED_OBJECTS: &str = "forkyard_collection_deleted_objects_total";
const DELETED_BYTES: &str = "forkyard_collection_deleted_bytes_total";
const QUEUE_REQUESTS: &str = "forkyard_queue_requests";
const QUEUE_MEMORY: &str = "forkyard_queue_memory_bytes";
const QUEUE_VCPUS: &str = "forkyard_queue_vcpus";
const QUEUE_WAIT: &str = "forkyard_queue_wait_seconds";
const QUEUE_EXITS: &str = "forkyard_queue_exits_total";

/// A team that has used this much of its share is named in the log. The alert has the same
/// threshold.
const NEARLY_FULL: f64 = 0.8;
const WARN_EVERY: Duration = Duration::from_secs(300);

pub fn committed(command: &'static str, took: Duration) {
    histogram!(COMMIT_DURATION, "command" => command).record(took);
}

pub fn failed_to_commit() {
    counter!(COMMIT_FAILURES).increment(1);
}

pub fn set_lag(entries: u64) {
    gauge!(LAG).set(entries as f64);
}

pub fn backup_round_ended(failed: bool) {
    gauge!(BACKUP_FAILING).set(u8::from(failed));
}

pub fn collection_round_ended(failed: bool) {
    gauge!(COLLECTION_FAILING).set(u8::from(failed));
    counter!(COLLECTION_FAILURES).increment(u64::from(failed));
}

pub fn collection_pass_ended() {
    counter!(COLLECTION_PASSES).increment(1);
}

pub fn collected(objects: usize, bytes: u64) {
    counter!(DELETED_OBJECTS).increment(objects as u64);
    counter!(DELETED_BYTES).increment(bytes);
}

/// What became of a request that found no room.
#[derive(Clone, Copy)]
pub enum QueueExit {
    Served,
    TimedOut,
    HungUp,
    QueueFull,
    NeverFits,
}

impl QueueExit {
    const ALL: [Self; 5] =
        [Self::Served, Self::TimedOut, Self::HungUp, Self::QueueFull, Self::NeverFits];

    fn counter(self) -> metrics::Counter {
        let outcome = match self {
            Self::Served => "served",
            Self::TimedOut => "timed_out",
            Self::HungUp => "hung_up",
            Self::QueueFull => "queue_full",
            Self::NeverFits => "never_fits",
        };
        counter!(QUEUE_EXITS, "outcome" => outcome)
    }
}

/// `waited` is `None` for a request that was not let into the queue.
pub fn left_queue(exit: QueueExit, waited: Option<Duration>) {
    exit.counter().increment(1);
    waited.into_iter().for_each(|waited| histogram!(QUEUE_WAIT).record(waited));
}

pub fn set_queue(requests: usize, wanted: Resources) {
    gauge!(QUEUE_REQUESTS).set(requests as f64);
    gauge!(QUEUE_MEMORY).set(wanted.memory_mib.saturating_mul(1 << 20) as f64);
    gauge!(QUEUE_VCPUS).set(wanted.vcpus as f64);
}

/// Describes the metrics of the queue, and starts each at zero.
pub fn describe_queue_metrics() {
    describe_gauge!(
        QUEUE_REQUESTS,
        "Creates, forks and resumes that wait for room on this leader."
    );
    describe_gauge!(QUEUE_MEMORY, "The memory that those requests want.");
    describe_gauge!(QUEUE_VCPUS, "The vCPUs that those requests want.");
    describe_histogram!(QUEUE_WAIT, Unit::Seconds, "How long each request waited for room.");
    describe_counter!(QUEUE_EXITS, "Requests that found no room, by what became of them.");
    set_queue(0, Resources::default());
    _ = histogram!(QUEUE_WAIT);
    QueueExit::ALL.into_iter().for_each(|exit| exit.counter().increment(0));
}

/// Describes the metrics of collection and of automatic backups, and starts each at zero.
pub fn describe_store_metrics() {
    describe_counter!(COLLECTION_PASSES, "Listings of the store that the collector finished.");
    describe_counter!(
        COLLECTION_FAILURES,
        "Rounds of the collector that failed, and will be made again."
    );
    describe_counter!(DELETED_OBJECTS, "Objects that the collector deleted from the store.");
    describe_counter!(DELETED_BYTES, "The size of those objects.");
    describe_gauge!(
        COLLECTION_FAILING,
        "1 if the last round that this node made as leader failed."
    );
    describe_gauge!(
        BACKUP_FAILING,
        "1 if the last automatic backup that this node tried as leader failed."
    );
    gauge!(COLLECTION_FAILING).set(0);
    gauge!(BACKUP_FAILING).set(0);
    for name in [COLLECTION_PASSES, COLLECTION_FAILURES, DELETED_OBJECTS, DELETED_BYTES] {
        counter!(name).increment(0);
    }
}

/// Keeps the gauges of Raft and of the catalog up to date.
pub async fn report<T>(
    raft: &Raft,
    replica: &Replica,
    budget_bytes: u64,
    mut leadership: watch::Receiver<Option<T>>,
) -> Infallible {
    describe_gauge!(TERM, "The Raft term that this node is in.");
    describe_gauge!(LEADER, "1 while this node leads a quorum, else 0.");
    describe_gauge!(APPLIED, "The last log entry in this node's catalog.");
    describe_gauge!(COMMITTED, "The last log entry that this node knows to be committed.");
    describe_histogram!(COMMIT_DURATION, Unit::Seconds, "From proposing a command to applying it.");
    describe_gauge!(
        SANDBOXES,
        "Sandboxes that are running, paused, or unknown on a silent worker."
    );
    describe_gauge!(SNAPSHOTS, "Snapshots that are pending on one worker, or durable.");
    describe_gauge!(WORKERS, "Workers that are answering, or silent.");
    describe_counter!(COMMIT_FAILURES, "Proposals that no quorum was seen to commit in time.");
    describe_gauge!(
        LAG,
        "Entries that the leader had applied a second ago, and this node has not."
    );
    describe_gauge!(VOTERS, "Control nodes that vote, by this node's log.");
    describe_gauge!(
        BYTES,
        "All teams' rows and their budget; the largest team's rows and its share."
    );
    counter!(COMMIT_FAILURES).increment(0);
    set_lag(0);
    let mut warned = None;
    loop {
        gauge!(LEADER).set(u8::from(leadership.borrow_and_update().is_some()));
        let raft = raft.metrics().borrow_watched().clone();
        gauge!(TERM).set(raft.current_term as f64);
        gauge!(APPLIED).set(raft.last_applied.index().unwrap_or(0) as f64);
        gauge!(COMMITTED).set(raft.local_committed.index().unwrap_or(0) as f64);
        gauge!(VOTERS).set(raft.membership_config.membership().voter_ids().count() as f64);
        count_rows(&replica.catalog());
        report_catalog_bytes(&replica.catalog(), budget_bytes, &mut warned);
        _ = tokio::time::timeout(SAMPLE_EVERY, leadership.changed()).await;
    }
}

fn count_rows(catalog: &Catalog) {
    let RegionCounts { paused, unknown, pending_snapshots, silent_workers } =
        catalog.region_counts();
    for (name, state, count) in [
        (SANDBOXES, "running", catalog.sandboxes().len() - unknown - paused),
        (SANDBOXES, "unknown", unknown),
        (SANDBOXES, "paused", paused),
        (SNAPSHOTS, "durable", catalog.snapshots().len() - pending_snapshots),
        (SNAPSHOTS, "pending", pending_snapshots),
        (WORKERS, "answering", catalog.workers().len() - silent_workers),
        (WORKERS, "silent", silent_workers),
    ] {
        gauge!(name, "state" => state).set(count as f64);
    }
}

/// Reports how much of the catalog's budget is used. Only the log names the largest team, since a
/// label for each team would add a thousand series.
fn report_catalog_bytes(catalog: &Catalog, budget: u64, warned: &mut Option<Instant>) {
    let largest = catalog.largest_team();
    let bytes = largest.map_or(0, |(_, bytes)| bytes);
    let share = forkyard_catalog::share_of(budget, catalog.bytes() - bytes);
    for (of, bytes) in
        [("teams", catalog.bytes()), ("budget", budget), ("largest_team", bytes), ("share", share)]
    {
        gauge!(BYTES, "of" => of).set(bytes as f64);
    }
    if let Some((team, _)) = largest.filter(|_| bytes as f64 > share as f64 * NEARLY_FULL)
        && warned.is_none_or(|at| at.elapsed() > WARN_EVERY)
    {
        *warned = Some(Instant::now());
        tracing::warn!(%team, bytes, share, "a team has used most of its share of the catalog");
    }
}
