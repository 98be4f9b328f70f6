//! What a node finds out by asking the others: whether its region exists, whether it is still
//! in it, and how far the leader has come.

use std::time::Duration;

use forkyard_rpc::operator::{Detail, ask};
use futures::future::join_all;

use super::{ASK_WITHIN, Roster};
use crate::raft::{Addresses, Lane};
use crate::{Config, Error};

const LOOK_EVERY: Duration = Duration::from_secs(1);

/// For a node with no log. Call it before listening, or nodes that start together would wait for
/// each other.
pub async fn may_form(config: &Config, addresses: &Addresses) -> Result<bool, Error> {
    if config.join || region_exists(config, addresses).await {
        tracing::info!("waiting for a leader to fill this node's folder");
        return Ok(false);
    }
    match config.peers.len() {
        count if count.is_multiple_of(2) => Err(Error::EvenPeers(count)),
        _ => Ok(true),
    }
}

async fn region_exists(config: &Config, addresses: &Addresses) -> bool {
    let others = config.peers.iter().filter(|peer| peer.id != config.id);
    let channels = others.filter_map(|peer| addresses.channel(peer.id, Lane::Heartbeats));
    let reports = join_all(channels.map(|channel| ask(channel, Detail::Brief, ASK_WITHIN))).await;
    reports.iter().flatten().any(|report| report.cluster.is_some())
}

impl Roster {
    /// Raft tells a removed node nothing, and it would go on locating sandboxes in a catalog that
    /// no longer changes.
    pub async fn until_removed(&self) -> Error {
        loop {
            tokio::time::sleep(LOOK_EVERY).await;
            if self.node.leading().is_err() {
                let reports: Vec<_> = self.roll_call().await.into_values().flatten().collect();
                if reports.iter().any(|report| report.removed.contains(&self.id())) {
                    return Error::Removed(self.id());
                }
                self.sight(reports.iter().find(|report| report.leads));
                continue;
            }
            self.sight(Some(&self.brief()));
            if self.membership().get_joint_config().len() > 1
                && let Ok(_changing) = self.changing.try_lock()
            {
                _ = self.settle().await;
            }
        }
    }
}
