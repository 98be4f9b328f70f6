//! Decides when the log is cut back to a snapshot of the catalog.
//!
//! A snapshot costs in proportion to the catalog, so a large one is taken that much less often, and
//! a commit costs the same in a region of any size.

use std::convert::Infallible;
use std::time::Duration;

use openraft::LogIdOptionExt;
use openraft::async_runtime::WatchReceiver;

use crate::node::Node;

const LOOK_EVERY: Duration = Duration::from_millis(100);

pub async fn compact_when_due(node: &Node, least_entries: u64) -> Infallible {
    loop {
        tokio::time::sleep(LOOK_EVERY).await;
        let entries = {
            let metrics = node.raft.data_metrics();
            let metrics = metrics.borrow_watched();
            metrics.last_applied.next_index().saturating_sub(metrics.snapshot.next_index())
        };
        let rows = {
            let catalog = node.replica.catalog();
            catalog.sandboxes().len() + catalog.snapshots().len()
        };
        if entries >= least_entries.max(rows as u64) {
            // It is ignored while one is being built. If Raft has stopped, so will the node.
            _ = node.raft.trigger().snapshot().await;
        }
    }
}
