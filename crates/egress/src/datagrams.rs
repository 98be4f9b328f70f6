//! UDP and pings. Each flow has a connected socket of the worker's, so only its server can answer.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use forkyard_agent_protocol::egress::RESOLVER_IP;
use rustix::net::SendFlags;
use socket2::{Domain, Protocol, Socket, Type};
use tokio::io::Interest;
use tokio::net::UdpSocket;
use tokio::time::{Instant, timeout_at};

use crate::limits::take;
use crate::packet::Endpoints;
use crate::session::{Flow, Session, Task};
use crate::stats::{self, Refusal};
use crate::{Policy, dns};

const IDLE: Duration = Duration::from_secs(120);
/// DNS flows end sooner, since a resolver opens a flow for each query.
const IDLE_FOR_DNS: Duration = Duration::from_secs(10);
const MAX_DATAGRAM_BYTES: usize = 1 << 16;

/// Sends a guest's datagram on, or tells it that the port is closed.
pub fn send(session: &Arc<Session>, endpoints: Endpoints, payload: &[u8]) -> Option<Task> {
    let sent = match (*endpoints.remote.ip(), endpoints.remote.port()) {
        (RESOLVER_IP, dns::PORT) => dns::serve_datagram(session, endpoints, payload).map(Some),
        _ => forward(session, endpoints, payload),
    };
    sent.inspect_err(|_| session.outlet.send(&endpoints.unreachable())).ok()?
}

fn forward(
    session: &Arc<Session>,
    endpoints: Endpoints,
    payload: &[u8],
) -> io::Result<Option<Task>> {
    let known = session.flows.lock().get(&endpoints).cloned();
    let (flow, work) = match known {
        // The flow may not have seen a new policy yet.
        Some(_) if !session.policy().admits(*endpoints.remote.ip(), None) => Err(Refusal::Policy)?,
        Some(flow) => (flow, None),
        None => open(session, endpoints).map(|(flow, work)| (flow, Some(work)))?,
    };
    *flow.sent_at.lock() = Instant::now();
    if take(&session.limits.bytes, payload.len()).inspect_err(Refusal::count).is_ok()
        // The send goes straight to the kernel, since the runtime does not know yet that a new
        // socket is writable.
        && rustix::net::send(&flow.socket, payload, SendFlags::empty()).is_err_and(|error| error != rustix::io::Errno::AGAIN)
    {
        session.outlet.send(&endpoints.unreachable());
    }
    Ok(work)
}

fn open(session: &Arc<Session>, endpoints: Endpoints) -> io::Result<(Arc<Flow>, Task)> {
    session.check(*endpoints.remote.ip(), None)?;
    let permit = session.limits.open()?;
    // The kernel lets nothing but echo requests out of an ICMP socket of this type.
    let protocol = if endpoints.is_ping() { Protocol::ICMPV4 } else { Protocol::UDP };
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, Some(protocol))?;
    socket.connect(&endpoints.remote.into())?;
    socket.set_nonblocking(true)?;
    let flow = Arc::new(Flow {
        socket: UdpSocket::from_std(socket.into())?,
        sent_at: Instant::now().into(),
    });
    session.flows.lock().insert(endpoints, flow.clone());
    metrics::counter!(stats::CONNECTIONS).increment(1);

    let session = session.clone();
    let ours = flow.clone();
    let work = async move {
        let is_admitted = |policy: &Policy| policy.admits(*endpoints.remote.ip(), None);
        session.while_allowed(is_admitted, relay_replies(&session, endpoints, &ours)).await;
        session.flows.lock().remove(&endpoints);
        drop(permit);
    };
    Ok((flow, Box::pin(work)))
}

async fn relay_replies(session: &Session, endpoints: Endpoints, flow: &Flow) {
    let idle = if endpoints.remote.port() == dns::PORT { IDLE_FOR_DNS } else { IDLE };
    let receive = || {
        let mut payload = [0; MAX_DATAGRAM_BYTES];
        let length = rustix::io::read(&flow.socket, &mut payload[..])?;
        Ok(endpoints.datagram(&payload[..length]))
    };
    loop {
        let deadline = *flow.sent_at.lock() + idle;
        if deadline <= Instant::now() {
            return;
        }
        let received = flow.socket.async_io(Interest::READABLE | Interest::ERROR, receive);
        let Ok(received) = timeout_at(deadline, received).await else { continue };
        let packet = received.unwrap_or_else(|_| endpoints.unreachable());
        session.outlet.send(&packet);
        session.limits.bytes.consume(packet.len()).await;
    }
}
