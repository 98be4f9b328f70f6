//! Decides when the log is cut back to a snapshot of the catalog.
//!
//! A snapshot costs in proportion to the catalog, so a large one is taken that much less often, and
//! a commit costs the same in a region of any size.

use std::convert::Infallible;
use std::time::Duration;

use openraft::LogIdOptionExt;
use openraft::async_runtime::WatchReceiver;

use super::{Raft, Transfers};
use crate::replica::Replica;
use crate::storage::Log;

const CHECK_EVERY: Duration = Duration::from_millis(100);
/// Commits wait while entries are purged, so each step purges only this many more entries than were
/// added since the last.
const PURGE_STEP: u64 = 1024;
/// A step also purges about this many bytes at most, since the entries of a restore have megabytes
/// each.
const PURGE_STEP_BYTES: usize = 16 << 20;

pub async fn compact_when_due(
    raft: &Raft,
    replica: &Replica,
    log: &Log,
    transfers: &Transfers,
    least_entries: u64,
) -> Infallible {
    let mut seen = None;
    loop {
        tokio::time::sleep(CHECK_EVERY).await;
        let [applied, stored, purged] = {
            let metrics = raft.data_metrics();
            let metrics = metrics.borrow_watched();
            [metrics.last_applied, metrics.snapshot, metrics.purged].map(|id| id.next_index())
        };
        let added = applied.saturating_sub(seen.replace(applied).unwrap_or(applied));
        // The last few entries are kept, so that a follower that is a little behind does not need
        // the whole snapshot.
        let keep_from = stored.saturating_sub(least_entries / 10).min(purged + added + PURGE_STEP);
        if keep_from > purged
            && !transfers.are_under_way()
            // A log that cannot be read stops Raft.
            && let Ok(keep_from) = log.end_of_prefix(purged..keep_from, PURGE_STEP_BYTES).await
        {
            _ = raft.trigger().purge_log(keep_from - 1).await;
        }
        let rows = {
            let catalog = replica.catalog();
            catalog.sandboxes().len() + catalog.snapshots().len()
        };
        if applied.saturating_sub(stored) >= least_entries.max(rows as u64) {
            // Raft ignores this while a snapshot is being built. If Raft has stopped, the node is
            // about to.
            _ = raft.trigger().snapshot().await;
        }
    }
}
