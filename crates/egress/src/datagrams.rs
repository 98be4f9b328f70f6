//! UDP and pings. Each flow has a connected socket of the worker's, so only its server can answer.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use forkyard_agent_protocol::egress::RESOLVER_IP;
use parking_lot::Mutex;
use rustix::net::SendFlags;
use socket2::{Domain, Protocol, Socket, Type};
use tokio::io::Interest;
use tokio::net::UdpSocket;
use tokio::time::{Instant, timeout_at};

use crate::allowance::take;
use crate::packet::Ends;
use crate::passage::{Passage, Work};
use crate::stats::{self, Refusal};
use crate::{Policy, dns};

const IDLE: Duration = Duration::from_secs(120);
/// A resolver opens a flow for each query.
const IDLE_FOR_DNS: Duration = Duration::from_secs(10);
const MAX_DATAGRAM_BYTES: usize = 1 << 16;

pub struct Flow {
    socket: UdpSocket,
    /// Only the guest keeps a flow alive.
    sent_at: Mutex<Instant>,
}

/// Sends a guest's datagram on, or tells it that the port is closed.
pub fn send(passage: &Arc<Passage>, ends: Ends, payload: &[u8]) -> Option<Work> {
    let sent = match (*ends.remote.ip(), ends.remote.port()) {
        (RESOLVER_IP, dns::PORT) => dns::serve_datagram(passage, ends, payload).map(Some),
        _ => forward(passage, ends, payload),
    };
    sent.inspect_err(|_| passage.outlet.send(&ends.unreachable())).ok()?
}

fn forward(passage: &Arc<Passage>, ends: Ends, payload: &[u8]) -> io::Result<Option<Work>> {
    let known = passage.flows.lock().get(&ends).cloned();
    let (flow, work) = match known {
        // The flow may not have seen a new policy yet.
        Some(_) if !passage.policy().admits(*ends.remote.ip(), None) => Err(Refusal::Policy)?,
        Some(flow) => (flow, None),
        None => open(passage, ends).map(|(flow, work)| (flow, Some(work)))?,
    };
    *flow.sent_at.lock() = Instant::now();
    if take(&passage.allowance.bytes, payload.len()).inspect_err(Refusal::count).is_ok()
        // Straight to the kernel, since the runtime does not know yet that a new socket has room.
        && rustix::net::send(&flow.socket, payload, SendFlags::empty()).is_err_and(|error| error != rustix::io::Errno::AGAIN)
    {
        passage.outlet.send(&ends.unreachable());
    }
    Ok(work)
}

fn open(passage: &Arc<Passage>, ends: Ends) -> io::Result<(Arc<Flow>, Work)> {
    passage.check(*ends.remote.ip(), None)?;
    let room = passage.allowance.open()?;
    // The kernel lets nothing but echo requests out of an ICMP socket of this type.
    let protocol = if ends.is_ping() { Protocol::ICMPV4 } else { Protocol::UDP };
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, Some(protocol))?;
    socket.connect(&ends.remote.into())?;
    socket.set_nonblocking(true)?;
    let flow = Arc::new(Flow {
        socket: UdpSocket::from_std(socket.into())?,
        sent_at: Instant::now().into(),
    });
    passage.flows.lock().insert(ends, flow.clone());
    metrics::counter!(stats::CONNECTIONS).increment(1);

    let (passage, ours) = (passage.clone(), flow.clone());
    let work = async move {
        let is_admitted = |policy: &Policy| policy.admits(*ends.remote.ip(), None);
        passage.as_long_as(is_admitted, bring_back(&passage, ends, &ours)).await;
        passage.flows.lock().remove(&ends);
        drop(room);
    };
    Ok((flow, Box::pin(work)))
}

async fn bring_back(passage: &Passage, ends: Ends, flow: &Flow) {
    let idle = if ends.remote.port() == dns::PORT { IDLE_FOR_DNS } else { IDLE };
    let receive = || {
        let mut payload = [0; MAX_DATAGRAM_BYTES];
        let length = rustix::io::read(&flow.socket, &mut payload[..])?;
        Ok(ends.datagram(&payload[..length]))
    };
    loop {
        let deadline = *flow.sent_at.lock() + idle;
        if deadline <= Instant::now() {
            return;
        }
        let received = flow.socket.async_io(Interest::READABLE | Interest::ERROR, receive);
        let Ok(received) = timeout_at(deadline, received).await else { continue };
        let packet = received.unwrap_or_else(|_| ends.unreachable());
        passage.outlet.send(&packet);
        passage.allowance.bytes.consume(packet.len()).await;
    }
}
