//! Where the control nodes are: in `peers`, or else where the catalog says.

use std::collections::BTreeMap;
use std::sync::Arc;

use forkyard_rpc::{InvalidAddress, check_address, node_channel};
use forkyard_tls::{Credentials, Expected};
use parking_lot::Mutex;
use tonic::transport::Channel;

use crate::Config;
use crate::replica::Replica;

/// A kind of traffic between two nodes. Each lane has a connection of its own, so that a snapshot
/// in flight does not delay heartbeats and cause an election.
#[derive(Clone, Copy)]
pub enum Lane {
    Entries,
    Heartbeats,
}

pub struct Addresses {
    configured: BTreeMap<u64, String>,
    credentials: Credentials,
    replica: Arc<Replica>,
    /// Each node's channels, one for each lane, with the address that they were opened to.
    channels: Mutex<BTreeMap<u64, (String, [Channel; 2])>>,
}

impl Addresses {
    pub fn new(
        config: &Config,
        credentials: &Credentials,
        replica: Arc<Replica>,
    ) -> Result<Self, InvalidAddress> {
        let mut configured = BTreeMap::new();
        for peer in &config.peers {
            check_address(&peer.address)?;
            configured.insert(peer.id, peer.address.trim().to_owned());
        }
        Ok(Self {
            configured,
            credentials: credentials.clone(),
            replica,
            channels: Mutex::default(),
        })
    }

    pub fn of(&self, id: u64) -> Option<String> {
        let recorded = || self.replica.catalog().controls().get(&id).cloned().flatten();
        self.configured.get(&id).cloned().or_else(recorded)
    }

    /// Opens a new channel to whichever control node is at `address`.
    pub fn dial(&self, address: &str) -> Option<Channel> {
        node_channel(address, &self.credentials, Expected::CONTROL).ok()
    }

    pub fn channel(&self, id: u64, lane: Lane) -> Option<Channel> {
        let address = self.of(id)?;
        let mut channels = self.channels.lock();
        if channels.get(&id).is_none_or(|(made_for, _)| *made_for != address) {
            let lanes = [self.dial(&address)?, self.dial(&address)?];
            channels.insert(id, (address, lanes));
        }
        Some(channels.get(&id)?.1[lane as usize].clone())
    }
}
