//! Decides whether a node with no log founds a region.
//!
//! An empty folder may be new or emptied, and the node cannot tell which. Whatever a region has
//! committed is on another node too, so a node founds one only after every other node in `peers` has
//! said that it has nothing. Otherwise it waits to be filled.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use futures::future::join_all;
use tokio::time::{Instant, sleep};

use super::{OperatorService, report_of};
use crate::node::Node;
use crate::raft::Filling;
use crate::{Config, Error};

const ASK_EVERY: Duration = Duration::from_millis(100);
const WARN_EVERY: Duration = Duration::from_secs(30);

/// How long a lone founder listens before it founds a region. It has nobody to ask, but its region
/// may have grown. In this time a leader would send it several heartbeats, and a node with no
/// leader would ask for its vote.
const LISTEN_ALONE: Duration = Duration::from_secs(2);

impl OperatorService {
    pub async fn found_if_new(&self, config: &Config) -> Result<Infallible, Error> {
        if self.filling.is_under_way() {
            let is_empty = self.brief_report().last_index.is_none();
            if is_empty && !config.join && is_new(config, &self.node, &self.filling).await? {
                self.filling.found(config.peer_ids()).await?;
            } else {
                tracing::info!("waiting for a leader to fill this node's folder");
            }
        }
        std::future::pending().await
    }
}

async fn is_new(config: &Config, node: &Node, filling: &Filling) -> Result<bool, Error> {
    let mut unheard: BTreeSet<_> = &config.peer_ids() - &[config.id].into();
    if unheard.is_empty() {
        sleep(LISTEN_ALONE).await;
    }
    let mut last_warned = Instant::now();
    while !filling.has_heard_of_a_region() && filling.is_under_way() {
        if unheard.is_empty() {
            return Ok(true);
        }
        let reports = join_all(unheard.iter().map(|id| report_of(node, *id))).await;
        for report in reports.into_iter().flatten() {
            // Entry 0 is a founder's proposal of the members, which is the same on all.
            if report.cluster.is_some() || report.last_index > Some(0) {
                return Ok(false);
            }
            unheard.remove(&report.id);
        }
        if config.peers.len().is_multiple_of(2) {
            return Err(Error::EvenPeers(config.peers.len()));
        }
        if !unheard.is_empty() {
            if last_warned.elapsed() > WARN_EVERY {
                last_warned = Instant::now();
                tracing::warn!(nodes = ?unheard, "a new region needs all of its `peers`; start these");
            }
            sleep(ASK_EVERY).await;
        }
    }
    Ok(false)
}

/// Waits until every voter votes, so that a new region survives a failure from its first commit.
pub async fn until_all_founders_vote(node: &Node) {
    let voters = node.membership().voter_ids().collect::<Vec<_>>();
    for id in voters.into_iter().filter(|id| id != node.raft.node_id()) {
        while !report_of(node, id).await.is_ok_and(|report| !report.filling) {
            sleep(ASK_EVERY).await;
        }
    }
}
