//! TCP. Each connection of a guest's is joined to one of the worker's.
//!
//! When a connection is admitted by its address, the worker connects to that address before it
//! accepts the guest's connection, so the guest sees the server's own refusal. When only a domain
//! can admit a connection, the worker accepts it first, to learn the name, and then connects to
//! where it finds that name itself. So a guest cannot lend an allowed name to another address.

use std::io;
use std::net::{SocketAddr, SocketAddrV4};
use std::sync::Arc;
use std::time::Duration;

use forkyard_agent_protocol::egress::RESOLVER_IP;
use forkyard_agent_protocol::link::GUEST_IP;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::connection::{Connection, splice};
use crate::packet::Endpoints;
use crate::requests::Relay;
use crate::session::{Session, Task};
use crate::sniff::SniffedHost;
use crate::stats::{self, Refusal};
use crate::{Policy, dns};

pub const HTTP: u16 = 80;
pub const HTTPS: u16 = 443;

const CONNECT_DEADLINE: Duration = Duration::from_secs(30);
/// How long a guest has to finish its handshake, and to name a domain if it must.
const GUEST_DEADLINE: Duration = Duration::from_secs(30);
const MAX_ADDRESSES_TRIED: usize = 3;
/// The slot answers a guest's own probes, so the worker's probes must find a server that has
/// vanished.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(15));

#[derive(Clone, Copy, PartialEq)]
enum Admission {
    Resolver,
    ByAddress,
    ByName,
}

/// A guest's connection whose SYN the worker has kept back from the slot's kernel.
struct PendingConnection {
    endpoints: Endpoints,
    sequence: u32,
    segment: Vec<u8>,
    accepted: oneshot::Receiver<TcpStream>,
}

pub fn open(
    session: &Arc<Session>,
    endpoints: Endpoints,
    sequence: u32,
    segment: &[u8],
) -> Option<Task> {
    // The guest has retransmitted its SYN.
    if session.expected.lock().contains_key(&endpoints) {
        return None;
    }
    let admitted = choose(session, endpoints.remote)
        .and_then(|admission| Ok((admission, session.limits.open()?)));
    let refuse = |refusal: &Refusal| {
        refusal.count();
        session.outlet.send(&endpoints.reset(sequence));
    };
    let (admission, permit) = admitted.inspect_err(refuse).ok()?;
    let (expect, accepted) = oneshot::channel();
    session.expected.lock().insert(endpoints, expect);
    let session = session.clone();
    let pending = PendingConnection { endpoints, sequence, segment: segment.into(), accepted };
    Some(Box::pin(async move {
        if let Err(error) = run(&session, admission, pending).await {
            tracing::debug!(%error, to = %endpoints.remote, "a guest's connection failed");
        }
        let mut expected = session.expected.lock();
        // An entry whose channel is still open belongs to a later connection between the same
        // ports.
        if expected.get(&endpoints).is_some_and(oneshot::Sender::is_closed) {
            expected.remove(&endpoints);
        }
        drop(permit);
    }))
}

/// Gives a connection that the outlet has accepted to the task that expects it, or resets it.
pub fn hand_over(session: &Session, stream: TcpStream) {
    _ = stream.set_zero_linger();
    if let (Ok(SocketAddr::V4(guest)), Ok(SocketAddr::V4(remote))) =
        (stream.peer_addr(), stream.local_addr())
        && *guest.ip() == GUEST_IP
        && let Some(expect) =
            session.expected.lock().remove(&Endpoints { guest_port: guest.port(), remote })
    {
        _ = expect.send(stream);
    }
}

fn choose(session: &Session, remote: SocketAddrV4) -> Result<Admission, Refusal> {
    if remote == SocketAddrV4::new(RESOLVER_IP, dns::PORT) {
        return Ok(Admission::Resolver);
    }
    // On the web's ports any address will do, since a fork remembers answers that its parent had.
    let may_be_named = || {
        session.policy().allows_a_domain()
            && ([HTTP, HTTPS].contains(&remote.port())
                || session.answers.lock().contains(remote.ip()))
    };
    match session.check(*remote.ip(), None) {
        Err(Refusal::Policy) if may_be_named() => Ok(Admission::ByName),
        checked => checked.map(|()| Admission::ByAddress),
    }
}

impl PendingConnection {
    async fn accept(self, session: &Session) -> io::Result<Connection> {
        session.outlet.send(&self.segment);
        Connection::new(timeout(GUEST_DEADLINE, self.accepted).await?.map_err(io::Error::other)?)
    }
}

async fn run(
    session: &Arc<Session>,
    admission: Admission,
    pending: PendingConnection,
) -> io::Result<()> {
    let (guest, server, address, sniffed) = match admission {
        Admission::Resolver => {
            return dns::serve_stream(session, pending.accept(session).await?).await;
        }
        Admission::ByAddress => by_address(session, pending).await?,
        Admission::ByName => by_name(session, pending).await?,
    };
    let name = sniffed.name();
    let port = address.port();
    let takes_headers = |policy: &Policy| match &sniffed {
        SniffedHost::Tls(name) => port == HTTPS && policy.headers.covers(name),
        SniffedHost::Http(_) | SniffedHost::Nameless => false,
    };
    let is_intercepted = takes_headers(&session.policy());
    let is_allowed = |policy: &Policy| {
        policy.admits(*address.ip(), name)
            // Where the guest chose the address, the name that it gave proves nothing.
            && (admission == Admission::ByName || policy.admits(*address.ip(), None))
            // A connection that has come under a header rule ends, so that the guest's next request
            // gets the headers.
            && (is_intercepted || !takes_headers(policy))
    };
    let join = async {
        let mut guest = guest;
        let mut server = session.limits.bytes.clone().limit(server);
        let relay = |name: &str| Relay::new(session.clone(), name, port, is_intercepted);
        match &sniffed {
            SniffedHost::Tls(name) if is_intercepted => {
                let (guest, server) = session.egress.interceptor.open(guest, server, name).await?;
                relay(name).run(guest, server).await
            }
            // A later request could name another site on the same server.
            SniffedHost::Http(name) if admission == Admission::ByName => {
                relay(name).run(guest, Ok(server)).await
            }
            _ => splice(&mut guest, &mut server).await,
        }
    };
    session.while_allowed(is_allowed, Box::pin(join)).await.ok_or(Refusal::Policy)?
}

/// The guest's connection, the server's connection, the server's address, and the host that the
/// guest asked for.
type Opened = (Connection, Connection, SocketAddrV4, SniffedHost);

async fn by_address(session: &Session, pending: PendingConnection) -> io::Result<Opened> {
    let PendingConnection { endpoints, sequence, .. } = pending;
    let is_admitted = |policy: &Policy| policy.admits(*endpoints.remote.ip(), None);
    let server = session.while_allowed(is_admitted, dial(endpoints.remote, CONNECT_DEADLINE)).await;
    let server = server.unwrap_or_else(|| Err(Refusal::Policy.into()));
    let mut server = server.inspect_err(|_| session.outlet.send(&endpoints.reset(sequence)))?;
    let accept_guest = async {
        let mut guest = pending.accept(session).await?;
        let guest_is_first = [HTTP, HTTPS].contains(&endpoints.remote.port())
            && tokio::select! {
                sent = guest.read_ahead() => sent?,
                sent = server.read_ahead() => sent.map(|_| false)?,
            };
        let sniffed = match guest_is_first {
            true => SniffedHost::read(&mut guest).await?,
            false => SniffedHost::Nameless,
        };
        Ok((guest, server, endpoints.remote, sniffed))
    };
    session.while_allowed(is_admitted, accept_guest).await.ok_or(Refusal::Policy)?
}

async fn by_name(session: &Session, pending: PendingConnection) -> io::Result<Opened> {
    let asked = pending.endpoints.remote;
    let mut guest = pending.accept(session).await?;
    timeout(GUEST_DEADLINE, guest.read_ahead()).await??;
    let sniffed = SniffedHost::read(&mut guest).await?;
    let name = sniffed.name().filter(|name| session.policy().resolves(name));
    let name = name.ok_or(Refusal::Policy)?;

    let mut addresses = session.egress.resolver.addresses(name).await;
    addresses.sort_by_key(|address| address != asked.ip());
    let mut failure = io::ErrorKind::NotFound.into();
    for address in addresses.into_iter().take(MAX_ADDRESSES_TRIED) {
        // The address that is checked is the one that is dialled, so a name cannot be rebound to a
        // closed address.
        let address = SocketAddrV4::new(address, asked.port());
        let dialled = async {
            session.check(*address.ip(), Some(name))?;
            dial(address, CONNECT_DEADLINE / MAX_ADDRESSES_TRIED as u32).await
        };
        match dialled.await {
            Ok(server) => return Ok((guest, server, address, sniffed)),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

async fn dial(server: SocketAddrV4, deadline: Duration) -> io::Result<Connection> {
    let stream = timeout(deadline, TcpStream::connect(server)).await??;
    SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE)?;
    metrics::counter!(stats::CONNECTIONS).increment(1);
    Connection::new(stream)
}
