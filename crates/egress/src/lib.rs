//! Guests' way to the internet.
//!
//! No packet of a guest's is forwarded. The worker takes each from the slot's
//! [`Outlet`](forkyard_net::Outlet), and if the guard and the sandbox's policy allow it, carries its
//! contents on a socket of its own. So a policy is a value in memory that costs a fork nothing, the
//! host's firewall and routes are untouched, and a worker that is dead or stalled passes nothing.

mod authority;
mod config;
mod connection;
mod datagrams;
mod dns;
mod error;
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

/// What the runs of one worker share.
pub struct Egress {
    config: Config,
    guard: Guard,
    resolver: Resolver,
    interceptor: Interceptor,
    /// One permit for each connection past a sandbox's own few.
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

    /// For guests to trust.
    pub fn authority(&self) -> forkyard_agent_protocol::egress::Authority {
        self.interceptor.authority.public.clone()
    }

    /// Keeps guests from these hosts, in place of those of the last call. An address holds at once,
    /// and a name after the next [`Egress::look_up_nodes`].
    pub fn set_nodes(&self, hosts: impl IntoIterator<Item = String>) {
        self.guard.set_nodes(hosts);
    }

    pub async fn look_up_nodes(&self) {
        self.guard.look_up_nodes().await;
    }

    /// Looks the nodes' names up now and then, and whenever they change. It never returns.
    pub async fn follow_nodes(&self) {
        self.guard.follow_nodes().await;
    }

    /// Carries one guest's traffic under the newest `policy`, until this is dropped, which resets
    /// its connections.
    ///
    /// `may_act` is asked each time that there is something to do. While it says no, nothing passes
    /// and no connection is ended.
    pub async fn serve(
        self: Arc<Self>,
        outlet: Outlet,
        policy: watch::Receiver<Arc<Policy>>,
        may_act: impl Fn() -> bool,
    ) {
        Session::new(self, outlet, policy).serve(may_act).await;
    }
}
