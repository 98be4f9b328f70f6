//! Where the control nodes are: in `peers`, or else where the catalog says.

use std::collections::BTreeMap;
use std::sync::Arc;

use forkyard_rpc::{InvalidAddress, tcp_channel};
use parking_lot::Mutex;
use tonic::transport::Channel;

use crate::Config;
use crate::replica::Replica;

/// Each has a connection of its own, so that a snapshot in flight does not cause an election.
#[derive(Clone, Copy)]
pub enum Lane {
    Entries,
    Heartbeats,
}

pub struct Addresses {
    configured: BTreeMap<u64, String>,
    replica: Arc<Replica>,
    /// With the address that they were made for.
    channels: Mutex<BTreeMap<u64, (String, [Channel; 2])>>,
}

impl Addresses {
    pub fn new(config: &Config, replica: Arc<Replica>) -> Result<Self, InvalidAddress> {
        let mut configured = BTreeMap::new();
        for peer in &config.peers {
            tcp_channel(&peer.address)?;
            configured.insert(peer.id, peer.address.trim().to_owned());
        }
        Ok(Self { configured, replica, channels: Mutex::default() })
    }

    pub fn of(&self, id: u64) -> Option<String> {
        let recorded = || self.replica.catalog().controls().get(&id).cloned().flatten();
        self.configured.get(&id).cloned().or_else(recorded)
    }

    pub fn channel(&self, id: u64, lane: Lane) -> Option<Channel> {
        let address = self.of(id)?;
        let mut channels = self.channels.lock();
        if channels.get(&id).is_none_or(|(made_for, _)| *made_for != address) {
            let lanes = [tcp_channel(&address).ok()?, tcp_channel(&address).ok()?];
            channels.insert(id, (address, lanes));
        }
        Some(channels.get(&id)?.1[lane as usize].clone())
    }
}
