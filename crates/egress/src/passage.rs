//! One guest's traffic.
//!
//! A single future does all of it and spawns nothing. So one check, before each poll, holds back
//! every byte; dropping it ends every connection; and a guest can busy one thread at most.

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

use crate::allowance::Allowance;
use crate::datagrams::Flow;
use crate::packet::{Ends, Packet, Reader};
use crate::stats::Refusal;
use crate::{Egress, Policy, datagrams, streams};

const ASK_AGAIN_AFTER: Duration = Duration::from_millis(50);
/// Accepting fails at once, again and again, while the process is out of descriptors.
const AFTER_FAILURE: Duration = Duration::from_millis(200);
const MAX_REMEMBERED_ANSWERS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

/// What is left to do for a connection, a flow or a query.
pub type Work = BoxFuture<'static, ()>;

pub struct Passage {
    pub egress: Arc<Egress>,
    pub outlet: Outlet,
    pub allowance: Allowance,
    policy: watch::Receiver<Arc<Policy>>,
    /// Connections that the guest has asked for and that have not been accepted yet.
    pub expected: Mutex<HashMap<Ends, oneshot::Sender<TcpStream>>>,
    pub flows: Mutex<HashMap<Ends, Arc<Flow>>>,
    /// Addresses that the guest has been given for names.
    pub answers: Mutex<LruCache<Ipv4Addr, ()>>,
}

impl Passage {
    pub fn new(egress: Arc<Egress>, outlet: Outlet, policy: watch::Receiver<Arc<Policy>>) -> Self {
        let allowance = Allowance::new(&egress.config, egress.connections.clone());
        let (expected, flows) = Default::default();
        let answers = Mutex::new(LruCache::new(MAX_REMEMBERED_ANSWERS));
        Self { egress, outlet, allowance, policy, expected, flows, answers }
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

    /// Does `work`, unless or until a policy comes of which `holds` is false.
    pub async fn as_long_as<T>(
        &self,
        holds: impl Fn(&Policy) -> bool,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        let mut policy = self.policy.clone();
        tokio::select! {
            biased;
            () = async { drop(policy.wait_for(|policy| !holds(policy)).await) } => None,
            done = work => Some(done),
        }
    }

    pub async fn serve(self, may_act: impl Fn() -> bool) {
        let mut carry = pin!(Arc::new(self).carry());
        let mut step = |context: &mut std::task::Context| match may_act() {
            true => carry.as_mut().poll(context).map(|()| true),
            false => Poll::Ready(false),
        };
        while !poll_fn(&mut step).await {
            sleep(ASK_AGAIN_AFTER).await;
        }
    }

    async fn carry(self: Arc<Self>) {
        let mut work = FuturesUnordered::<Work>::new();
        let (mut packet, mut reader) = ([0; Outlet::MTU], Reader::default());
        let (mut read_at, mut accept_at) = (None, None);
        loop {
            tokio::select! {
                Some(()) = work.next() => {}
                accepted = after(accept_at, self.outlet.accept()) => {
                    accept_at = accepted.is_err().then(|| Instant::now() + AFTER_FAILURE);
                    accepted.into_iter().for_each(|stream| streams::hand_over(&self, stream));
                }
                length = after(read_at, self.outlet.receive(&mut packet)) => {
                    let packet = match length {
                        Ok(length) => &packet[..length],
                        Err(error) => return tracing::error!(%error, "the guest's way out is lost"),
                    };
                    let wait = self.allowance.packets.consume_duration(1);
                    read_at = (!wait.is_zero()).then(|| Instant::now() + wait);
                    work.extend(match reader.read(packet) {
                        Some(Packet::Opening { ends, sequence }) => {
                            streams::open(&self, ends, sequence, packet)
                        }
                        Some(Packet::Datagram { ends, payload }) => {
                            datagrams::send(&self, ends, payload)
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
