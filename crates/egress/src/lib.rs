//! Carries guests' traffic to the internet.
//!
//! No packet of a guest's is forwarded. The worker takes each one from the slot's
//! [`Outlet`](forkyard_net::Outlet). If the guard and the sandbox's policy allow it, the worker
//! sends the packet's contents on a socket of its own. So a policy is a value in memory that costs
//! a fork nothing, the host's firewall and routes are untouched, and a worker that is dead or
//! stalled passes nothing.

mod authority;
mod config;
mod connection;
mod datagrams;
mod dns;
mod error;
mod event_loop;
mod guard;
mod intercept;
mod limits;
mod packet;
mod policy;
mod requests;
mod session;
mod sniff;
mod stats;
mod streams;

use std::sync::Arc;

pub use config::{Config, ranges};
pub use error::Error;
use forkyard_net::Outlet;
pub use guard::Guard;
pub use policy::Policy;
use tokio::sync::{Semaphore, watch};

use crate::authority::Authority;
use crate::dns::Resolver;
use crate::intercept::Interceptor;
use crate::session::Session;

/// The state that all the runs of one worker share.
pub struct Egress {
    config: Config,
    guard: Guard,
    resolver: Resolver,
    interceptor: Interceptor,
    /// The worker's pool, with one permit for each connection beyond a sandbox's guaranteed few.
    connections: Arc<Semaphore>,
}

impl Egress {
    /// Workers with the same `seed` have the same certificate authority.
    pub fn new(config: Config, seed: &[u8; 32]) -> Result<Self, Error> {
        stats::describe();
        Ok(Self {
            guard: Guard::new(&config.open, &config.closed),
            resolver: Resolver::new(config.resolvers.as_deref())?,
            interceptor: Interceptor::new(Authority::derive(seed)?, &config.roots)?,
            connections: limits::pool(),
            config,
        })
    }

    /// The certificate authority that guests are to trust.
    pub fn authority(&self) -> forkyard_agent_protocol::egress::Authority {
        self.interceptor.authority.public.clone()
    }

    /// Keeps guests from these hosts, which replace those of the last call. An address takes effect
    /// at once, and a name after the next [`Egress::look_up_nodes`].
    pub fn set_nodes(&self, hosts: impl IntoIterator<Item = String>) {
        self.guard.set_nodes(hosts);
    }

    pub async fn look_up_nodes(&self) {
        self.guard.look_up_nodes().await;
    }

    /// Looks the nodes' names up periodically, and whenever they change. This never returns.
    pub async fn follow_nodes(&self) {
        self.guard.follow_nodes().await;
    }

    /// Carries one guest's traffic under the newest `policy`. Dropping the future resets the
    /// guest's connections.
    ///
    /// `may_act` is called each time that there is something to do. While it returns false, nothing
    /// passes and no connection is ended.
    pub async fn serve(
        self: Arc<Self>,
        outlet: Outlet,
        policy: watch::Receiver<Arc<Policy>>,
        may_act: impl Fn() -> bool,
    ) {
        event_loop::serve(Session::new(self, outlet, policy), may_act).await;
    }
}
