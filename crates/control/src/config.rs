//! A control node's configuration file.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::PathBuf;

use forkyard_store::Location;
use serde::{Deserialize, Serialize};

use crate::Error;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    pub id: u64,
    /// The folder for the log and the catalog. It belongs to `id` for good.
    pub dir: PathBuf,
    /// The node's file from `forkyard certs`, with the region's `ca.pem` beside it.
    pub node_certificate: PathBuf,
    /// The address that serves gateways, workers and the other control nodes.
    pub listen: SocketAddr,
    /// The nodes that form the region, this one included. Once the region is formed, the list only
    /// gives addresses, which override the catalog's. A node that joins needs no peers.
    #[serde(default)]
    pub peers: Vec<Peer>,
    /// The fewest log entries between two compactions.
    #[serde(default = "default_compact_every")]
    pub compact_every: u64,
    /// The object store, which must be the workers'. Without it, nothing is collected and no backup
    /// can be made.
    pub store: Option<Location>,
    /// How often the leader deletes from the store what nothing needs.
    #[serde(default = "default_collect_every_seconds")]
    pub collect_every_seconds: u64,
    /// How often the leader backs the catalog up into the store. With 0 it never does.
    #[serde(default = "default_backup_every_seconds")]
    pub backup_every_seconds: u64,
    /// How many automatic backups the leader keeps.
    #[serde(default = "default_backups_kept")]
    pub backups_kept: u64,
    /// The budget for all teams' rows in the catalog. Only the leader's setting has an effect.
    #[serde(default = "default_catalog_mib")]
    pub catalog_mib: u64,
    /// Whether the node waits to be added to a running region, and so never forms one.
    #[serde(default)]
    pub join: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Peer {
    pub id: u64,
    /// The node's `host:port`, spelled as in the configs of gateways and workers.
    pub address: String,
}

fn default_compact_every() -> u64 {
    Config::DEFAULT_COMPACT_EVERY
}

fn default_collect_every_seconds() -> u64 {
    Config::DEFAULT_COLLECT_EVERY_SECONDS
}

fn default_backup_every_seconds() -> u64 {
    Config::DEFAULT_BACKUP_EVERY_SECONDS
}

fn default_backups_kept() -> u64 {
    Config::DEFAULT_BACKUPS_KEPT
}

fn default_catalog_mib() -> u64 {
    Config::DEFAULT_CATALOG_MIB
}

impl Config {
    pub const DEFAULT_COMPACT_EVERY: u64 = 10_000;
    pub const DEFAULT_COLLECT_EVERY_SECONDS: u64 = 60;
    pub const DEFAULT_BACKUP_EVERY_SECONDS: u64 = 3600;
    pub const DEFAULT_BACKUPS_KEPT: u64 = 4;
    pub const DEFAULT_CATALOG_MIB: u64 = 1024;

    pub(crate) fn peer_ids(&self) -> BTreeSet<u64> {
        self.peers.iter().map(|peer| peer.id).collect()
    }

    pub fn check(&self) -> Result<(), Error> {
        let mut ids = BTreeSet::new();
        let mut addresses = BTreeSet::new();
        for peer in &self.peers {
            forkyard_rpc::check_address(&peer.address)?;
            if !ids.insert(peer.id) || !addresses.insert(peer.address.trim().to_lowercase()) {
                return Err(Error::RepeatedPeer { id: peer.id, address: peer.address.clone() });
            }
        }
        if !self.join && !ids.contains(&self.id) {
            return Err(Error::NotAPeer(self.id));
        }
        if self.compact_every == 0 {
            return Err(Error::CompactEvery);
        }
        for (key, value, range) in [
            ("collect_every_seconds", self.collect_every_seconds, 1..=86_400),
            ("backup_every_seconds", self.backup_every_seconds, 0..=7 * 86_400),
            ("backups_kept", self.backups_kept, 1..=48),
            ("catalog_mib", self.catalog_mib, 1..=16_384),
        ] {
            if !range.contains(&value) {
                return Err(Error::OutOfRange { key, value, range });
            }
        }
        Ok(())
    }
}
