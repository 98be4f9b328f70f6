//! TCP. Each connection of a guest's is joined to one of the worker's.
//!
//! One that is admitted by its address is made to that address before the guest's is accepted, so
//! the guest sees the server's own refusal. One that only a domain can admit is accepted first, to
//! learn the name, and is then made to where the worker finds that name: a guest cannot lend an
//! allowed name to another address.

use std::io;
use std::net::{SocketAddr, SocketAddrV4};
use std::sync::Arc;
use std::time::Duration;

use forkyard_agent_protocol::egress::RESOLVER_IP;
use forkyard_agent_protocol::link::GUEST_IP;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::copy_bidirectional_with_sizes;
use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::greeting::Greeting;
use crate::packet::Ends;
use crate::passage::{Passage, Work};
use crate::requests::Relay;
use crate::stats::{self, Refusal};
use crate::wire::Wire;
use crate::{Policy, dns};

pub const HTTP: u16 = 80;
pub const HTTPS: u16 = 443;
const BUFFER_BYTES: usize = 32 << 10;

const CONNECT_DEADLINE: Duration = Duration::from_secs(30);
/// For the guest to finish its handshake, and to name a domain if it must.
const GUEST_DEADLINE: Duration = Duration::from_secs(30);
const MAX_ADDRESSES_TRIED: usize = 3;
/// The slot answers a guest's own probes, so these find a server that has vanished.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(15));

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Resolver,
    ByAddress,
    ByName,
}

/// A connection of a guest's whose first segment the worker holds.
struct Opening {
    ends: Ends,
    sequence: u32,
    segment: Vec<u8>,
    accepted: oneshot::Receiver<TcpStream>,
}

pub fn open(passage: &Arc<Passage>, ends: Ends, sequence: u32, segment: &[u8]) -> Option<Work> {
    // The guest has sent it again.
    if passage.expected.lock().contains_key(&ends) {
        return None;
    }
    let admitted =
        choose(passage, ends.remote).and_then(|way| Ok((way, passage.allowance.open()?)));
    let refuse = |refusal: &Refusal| {
        refusal.count();
        passage.outlet.send(&ends.reset(sequence));
    };
    let (way, room) = admitted.inspect_err(refuse).ok()?;
    let (expect, accepted) = oneshot::channel();
    passage.expected.lock().insert(ends, expect);
    let (passage, opening) =
        (passage.clone(), Opening { ends, sequence, segment: segment.into(), accepted });
    Some(Box::pin(async move {
        if let Err(error) = carry(&passage, way, opening).await {
            tracing::debug!(%error, to = %ends.remote, "a guest's connection failed");
        }
        let mut expected = passage.expected.lock();
        // Otherwise it is that of a later connection between the same ports.
        if expected.get(&ends).is_some_and(oneshot::Sender::is_closed) {
            expected.remove(&ends);
        }
        drop(room);
    }))
}

/// Gives a connection that the outlet has accepted to the work that expects it, or resets it.
pub fn hand_over(passage: &Passage, stream: TcpStream) {
    _ = stream.set_zero_linger();
    if let (Ok(SocketAddr::V4(guest)), Ok(SocketAddr::V4(remote))) =
        (stream.peer_addr(), stream.local_addr())
        && *guest.ip() == GUEST_IP
        && let Some(expect) =
            passage.expected.lock().remove(&Ends { guest_port: guest.port(), remote })
    {
        _ = expect.send(stream);
    }
}

fn choose(passage: &Passage, remote: SocketAddrV4) -> Result<Way, Refusal> {
    if remote == SocketAddrV4::new(RESOLVER_IP, dns::PORT) {
        return Ok(Way::Resolver);
    }
    // On the web's ports any address will do, since a fork remembers answers that its parent had.
    let may_be_named = || {
        passage.policy().allows_a_domain()
            && ([HTTP, HTTPS].contains(&remote.port())
                || passage.answers.lock().contains(remote.ip()))
    };
    match passage.check(*remote.ip(), None) {
        Err(Refusal::Policy) if may_be_named() => Ok(Way::ByName),
        checked => checked.map(|()| Way::ByAddress),
    }
}

impl Opening {
    async fn accept(self, passage: &Passage) -> io::Result<Wire> {
        passage.outlet.send(&self.segment);
        Wire::new(timeout(GUEST_DEADLINE, self.accepted).await?.map_err(io::Error::other)?)
    }
}

async fn carry(passage: &Arc<Passage>, way: Way, opening: Opening) -> io::Result<()> {
    let (guest, server, address, greeting) = match way {
        Way::Resolver => return dns::serve_stream(passage, opening.accept(passage).await?).await,
        Way::ByAddress => by_address(passage, opening).await?,
        Way::ByName => by_name(passage, opening).await?,
    };
    let (name, port) = (greeting.name(), address.port());
    let takes_headers = |policy: &Policy| match &greeting {
        Greeting::Tls(name) => port == HTTPS && policy.headers.covers(name),
        Greeting::Http(_) | Greeting::Nameless => false,
    };
    let is_intercepted = takes_headers(&passage.policy());
    let holds = |policy: &Policy| {
        policy.admits(*address.ip(), name)
            // Where the guest chose the address, the name that it gave proves nothing.
            && (way == Way::ByName || policy.admits(*address.ip(), None))
            // One that has come under a rule ends, so that the guest's next request has its headers.
            && (is_intercepted || !takes_headers(policy))
    };
    let join = async {
        let (mut guest, mut server) = (guest, passage.allowance.bytes.clone().limit(server));
        let relay = |name: &str| Relay::new(passage.clone(), name, port, is_intercepted);
        match &greeting {
            Greeting::Tls(name) if is_intercepted => {
                let (guest, server) = passage.egress.interceptor.open(guest, server, name).await?;
                relay(name).carry(guest, server).await
            }
            // A later request could name another site on the same server.
            Greeting::Http(name) if way == Way::ByName => {
                relay(name).carry(guest, Ok(server)).await
            }
            _ => splice(&mut guest, &mut server).await,
        }
    };
    passage.as_long_as(holds, Box::pin(join)).await.ok_or(Refusal::Policy)?
}

pub async fn splice(guest: &mut impl Stream, server: &mut impl Stream) -> io::Result<()> {
    copy_bidirectional_with_sizes(guest, server, BUFFER_BYTES, BUFFER_BYTES).await.map(drop)
}

pub trait Stream: tokio::io::AsyncRead + tokio::io::AsyncWrite + Unpin + Send + 'static {}
impl<T: tokio::io::AsyncRead + tokio::io::AsyncWrite + Unpin + Send + 'static> Stream for T {}

/// The guest's side, the server's, where that is, and what the guest has asked it for.
type Opened = (Wire, Wire, SocketAddrV4, Greeting);

async fn by_address(passage: &Passage, opening: Opening) -> io::Result<Opened> {
    let Opening { ends, sequence, .. } = opening;
    let is_admitted = |policy: &Policy| policy.admits(*ends.remote.ip(), None);
    let server = passage.as_long_as(is_admitted, dial(ends.remote, CONNECT_DEADLINE)).await;
    let server = server.unwrap_or_else(|| Err(Refusal::Policy.into()));
    let mut server = server.inspect_err(|_| passage.outlet.send(&ends.reset(sequence)))?;
    let meet = async {
        let mut guest = opening.accept(passage).await?;
        let guest_is_first = [HTTP, HTTPS].contains(&ends.remote.port())
            && tokio::select! {
                sent = guest.read_ahead() => sent?,
                sent = server.read_ahead() => sent.map(|_| false)?,
            };
        let greeting = match guest_is_first {
            true => Greeting::read(&mut guest).await?,
            false => Greeting::Nameless,
        };
        Ok((guest, server, ends.remote, greeting))
    };
    passage.as_long_as(is_admitted, meet).await.ok_or(Refusal::Policy)?
}

async fn by_name(passage: &Passage, opening: Opening) -> io::Result<Opened> {
    let asked = opening.ends.remote;
    let mut guest = opening.accept(passage).await?;
    timeout(GUEST_DEADLINE, guest.read_ahead()).await??;
    let greeting = Greeting::read(&mut guest).await?;
    let name = greeting.name().filter(|name| passage.policy().resolves(name));
    let name = name.ok_or(Refusal::Policy)?;

    let mut addresses = passage.egress.resolver.addresses(name).await;
    addresses.sort_by_key(|address| address != asked.ip());
    let mut failure = io::ErrorKind::NotFound.into();
    for address in addresses.into_iter().take(MAX_ADDRESSES_TRIED) {
        // What is checked is what is dialled, so a name cannot be turned to a closed address.
        let address = SocketAddrV4::new(address, asked.port());
        let dialled = async {
            passage.check(*address.ip(), Some(name))?;
            dial(address, CONNECT_DEADLINE / MAX_ADDRESSES_TRIED as u32).await
        };
        match dialled.await {
            Ok(server) => return Ok((guest, server, address, greeting)),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

async fn dial(server: SocketAddrV4, deadline: Duration) -> io::Result<Wire> {
    let stream = timeout(deadline, TcpStream::connect(server)).await??;
    SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE)?;
    metrics::counter!(stats::CONNECTIONS).increment(1);
    Wire::new(stream)
}
