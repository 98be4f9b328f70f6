//! One guest's traffic.
//!
//! A single future owns all of the session's state, and spawns nothing. So one check before each
//! poll can stop every byte, dropping the future ends every connection, and a guest can keep at
//! most one thread busy. The state is in memory: when the worker dies, the guest's connections are
//! reset.

use std::collections::HashMap;
use std::future::poll_fn;
use std::net::Ipv4Addr;
use std::num::NonZeroUsize;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use forkyard_net::Outlet;
use futures::StreamExt;
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use lru::LruCache;
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, sleep, sleep_until};

use crate::datagrams::Flow;
use crate::limits::Limits;
use crate::packet::{Endpoints, Packet, Reader};
use crate::stats::Refusal;
use crate::{Egress, Policy, datagrams, streams};

const RECHECK_AFTER: Duration = Duration::from_millis(50);
/// The wait after a failed accept, which would otherwise spin while the process is out of
/// descriptors.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(200);
const MAX_REMEMBERED_ANSWERS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

/// The rest of the work for a connection, a flow or a query. The session's future polls it.
pub type Task = BoxFuture<'static, ()>;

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

    pub async fn serve(self, may_act: impl Fn() -> bool) {
        let mut run = pin!(Arc::new(self).run());
        let mut step = |context: &mut std::task::Context| match may_act() {
            true => run.as_mut().poll(context).map(|()| true),
            false => Poll::Ready(false),
        };
        while !poll_fn(&mut step).await {
            sleep(RECHECK_AFTER).await;
        }
    }

    async fn run(self: Arc<Self>) {
        let mut work = FuturesUnordered::<Task>::new();
        let mut packet = [0; Outlet::MTU];
        let mut reader = Reader::default();
        let mut read_at = None;
        let mut accept_at = None;
        loop {
            tokio::select! {
                Some(()) = work.next() => {}
                accepted = after(accept_at, self.outlet.accept()) => {
                    accept_at = accepted.is_err().then(|| Instant::now() + ACCEPT_BACKOFF);
                    accepted.into_iter().for_each(|stream| streams::hand_over(&self, stream));
                }
                length = after(read_at, self.outlet.receive(&mut packet)) => {
                    let packet = match length {
                        Ok(length) => &packet[..length],
                        Err(error) => return tracing::error!(%error, "the guest's way out is lost"),
                    };
                    let wait = self.limits.packets.consume_duration(1);
                    read_at = (!wait.is_zero()).then(|| Instant::now() + wait);
                    work.extend(match reader.read(packet) {
                        Some(Packet::Syn { endpoints, sequence }) => {
                            streams::open(&self, endpoints, sequence, packet)
                        }
                        Some(Packet::Datagram { endpoints, payload }) => {
                            datagrams::send(&self, endpoints, payload)
                        }
                        None => None,
                    });
                }
            }
        }
    }
}

async fn after<T>(moment: Option<Instant>, work: impl Future<Output = T>) -> T {
    if let Some(moment) = moment {
        sleep_until(moment).await;
    }
    work.await
}
