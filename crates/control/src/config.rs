use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::Error;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    pub id: u64,
    /// Holds the log and the catalog. It belongs to `id` for good.
    pub dir: PathBuf,
    /// Serves gateways, workers and the other control nodes.
    pub listen: SocketAddr,
    /// Every control node, this one included. The ids are fixed at the first start; the addresses
    /// may change.
    pub peers: Vec<Peer>,
    /// The fewest log entries between two compactions.
    #[serde(default = "default_compact_every")]
    pub compact_every: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Peer {
    pub id: u64,
    /// `host:port`, as gateways and workers spell it too.
    pub address: String,
}

fn default_compact_every() -> u64 {
    Config::DEFAULT_COMPACT_EVERY
}

impl Config {
    pub const DEFAULT_COMPACT_EVERY: u64 = 10_000;

    pub(crate) fn peer_ids(&self) -> BTreeSet<u64> {
        self.peers.iter().map(|peer| peer.id).collect()
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        let (mut ids, mut addresses) = (BTreeSet::new(), BTreeSet::new());
        for peer in &self.peers {
            if !ids.insert(peer.id) || !addresses.insert(peer.address.trim().to_lowercase()) {
                return Err(Error::RepeatedPeer { id: peer.id, address: peer.address.clone() });
            }
        }
        if !ids.contains(&self.id) {
            return Err(Error::NotAPeer(self.id));
        }
        if ids.len().is_multiple_of(2) {
            return Err(Error::EvenPeers(ids.len()));
        }
        if self.compact_every == 0 {
            return Err(Error::CompactEvery);
        }
        Ok(())
    }
}
