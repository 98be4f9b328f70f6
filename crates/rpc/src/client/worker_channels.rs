//! One connection to each worker, kept so that a start waits for no handshake.

use std::num::NonZeroUsize;

use forkyard_model::WorkerName;
use forkyard_tls::{Credentials, Expected};
use lru::LruCache;
use parking_lot::Mutex;
use tonic::transport::Channel;

use crate::{InvalidAddress, node_channel};

pub const MAX_KNOWN_WORKERS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

pub struct WorkerChannels {
    credentials: Credentials,
    channels: Mutex<LruCache<(WorkerName, String), Channel>>,
}

impl WorkerChannels {
    pub fn new(credentials: &Credentials) -> Self {
        let channels = Mutex::new(LruCache::new(MAX_KNOWN_WORKERS));
        Self { credentials: credentials.clone(), channels }
    }

    /// Returns a channel that reaches the named worker or fails, whoever listens at `address`.
    pub fn channel(&self, name: &WorkerName, address: &str) -> Result<Channel, InvalidAddress> {
        let open = || node_channel(address, &self.credentials, Expected::Worker(name.clone()));
        self.channels.lock().try_get_or_insert((name.clone(), address.to_owned()), open).cloned()
    }
}
