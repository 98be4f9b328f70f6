//! The state of one guest's traffic, which its connections, flows and queries share.
//!
//! Only the guest's one future, in `event_loop`, uses this state. It is in memory, so when the
//! worker dies the guest's connections are reset.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::num::NonZeroUsize;
use std::sync::Arc;

use forkyard_net::Outlet;
use futures::future::BoxFuture;
use lru::LruCache;
use parking_lot::Mutex;
use tokio::net::{TcpStream, UdpSocket};
use tokio::sync::{oneshot, watch};
use tokio::time::Instant;

use crate::limits::Limits;
use crate::packet::Endpoints;
use crate::stats::Refusal;
use crate::{Egress, Policy};

const MAX_REMEMBERED_ANSWERS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

/// The rest of the work for a connection, a flow or a query. The event loop polls it.
pub type Task = BoxFuture<'static, ()>;

/// A UDP flow, or a series of pings.
pub struct Flow {
    pub socket: UdpSocket,
    /// When the guest last sent. Only the guest's datagrams keep a flow alive.
    pub sent_at: Mutex<Instant>,
}

pub struct Session {
    pub egress: Arc<Egress>,
    pub outlet: Outlet,
    pub limits: Limits,
    policy: watch::Receiver<Arc<Policy>>,
    /// Connections that the guest has asked for and that have not been accepted yet.
    pub expected: Mutex<HashMap<Endpoints, oneshot::Sender<TcpStream>>>,
    pub flows: Mutex<HashMap<Endpoints, Arc<Flow>>>,
    /// Addresses that the guest has been given for names.
    pub answers: Mutex<LruCache<Ipv4Addr, ()>>,
}

impl Session {
    pub fn new(egress: Arc<Egress>, outlet: Outlet, policy: watch::Receiver<Arc<Policy>>) -> Self {
        let limits = Limits::new(&egress.config, egress.connections.clone());
        let expected = Mutex::default();
        let flows = Mutex::default();
        let answers = Mutex::new(LruCache::new(MAX_REMEMBERED_ANSWERS));
        Self { egress, outlet, limits, policy, expected, flows, answers }
    }

    pub fn policy(&self) -> Arc<Policy> {
        self.policy.borrow().clone()
    }

    /// Whether the guest may reach `address`, where it has asked for `name`.
    pub fn check(&self, address: Ipv4Addr, name: Option<&str>) -> Result<(), Refusal> {
        if !self.egress.guard.permits(address) {
            return Err(Refusal::Guard);
        }
        self.policy().admits(address, name).then_some(()).ok_or(Refusal::Policy)
    }

    /// Runs `work`, but gives up with `None` as soon as `is_allowed` is false of the newest policy.
    pub async fn while_allowed<T>(
        &self,
        is_allowed: impl Fn(&Policy) -> bool,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        let mut policy = self.policy.clone();
        tokio::select! {
            biased;
            () = async { drop(policy.wait_for(|policy| !is_allowed(policy)).await) } => None,
            done = work => Some(done),
        }
    }
}
