//! Sets up the worker, the guest and the internet, and acts for the guest.

use std::io::{self, ErrorKind};
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;
use forkyard_agent_protocol::egress::RESOLVER_IP;
use forkyard_agent_protocol::link::GUEST_IP;
use forkyard_egress::{Config, Egress, Policy};
use forkyard_encryption::{Keys, PlainRules};
use forkyard_model::{Network, TeamName};
use forkyard_net::{Lan, Slot, Slots};
use hickory_resolver::proto::op::{Message, Query};
use hickory_resolver::proto::rr::{Name, RecordType};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};
use tokio::sync::watch;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_util::task::AbortOnDropHandle;

use crate::guest::Guest;
use crate::servers::{self, ECHO, Log, RESOLVER};

pub const SEED: [u8; 32] = [7; 32];
pub const ALL: &str = "0.0.0.0/0";

pub struct World {
    pub egress: Arc<Egress>,
    pub log: Log,
    /// The root certificate of the real servers.
    pub root: String,
    pub worker_address: Ipv4Addr,
    pub may_act: Arc<AtomicBool>,
    pub guest: Guest,
    pub serving: Option<AbortOnDropHandle<()>>,
    policy: watch::Sender<Arc<Policy>>,
    slot: Slot,
}

/// Runs `test` in the worker's namespace, with a guest whose policy is the default.
pub fn with_world(config: Config, test: impl AsyncFnOnce(&mut World) -> Result<()>) -> Result<()> {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build();
    let (worker, internet) = runtime()?.block_on(async {
        let lan = Lan::new().await?;
        anyhow::Ok((lan.add_host().await?, lan.add_host().await?))
    })?;
    let run = async {
        worker.namespace().netlink()?.set_default_route(internet.address()).await?;
        let log = Log::default();
        let roots = tempfile::NamedTempFile::new()?;
        let root = servers::start(internet.namespace(), &log).await?;
        std::fs::write(&roots, &root)?;
        let resolvers = Some(vec![(RESOLVER, 53).into()]);
        let config = Config { resolvers, roots: vec![roots.path().into()], ..config };
        let slot = Slots::default().make().await?;
        let mut world = World {
            egress: Egress::new(config, &SEED)?.into(),
            log,
            root,
            worker_address: worker.address(),
            may_act: Arc::new(true.into()),
            guest: Guest::behind(&slot).await?,
            serving: None,
            policy: watch::Sender::new(Policy::closed().into()),
            slot,
        };
        world.set(&[], &[])?;
        world.serve().await;
        tokio::time::timeout(Duration::from_secs(120), test(&mut world)).await?
    };
    worker.namespace().run(|| Ok(runtime()?.block_on(run)))?
}

impl World {
    pub async fn serve(&mut self) {
        let outlet = self.slot.outlet().await;
        let may_act = self.may_act.clone();
        let may_act = move || may_act.load(Ordering::Relaxed);
        let serving = self.egress.clone().serve(outlet, self.policy.subscribe(), may_act);
        self.serving = Some(AbortOnDropHandle::new(tokio::spawn(serving)));
    }

    pub fn set(&self, allow: &[&str], deny: &[&str]) -> Result<()> {
        self.set_with_rules(allow, deny, &[])
    }

    /// Each rule is a domain, and the value of its `Authorization`.
    pub fn set_with_rules(
        &self,
        allow: &[&str],
        deny: &[&str],
        rules: &[(&str, &str)],
    ) -> Result<()> {
        let parse = |list: &[&str]| list.iter().map(|it| it.parse()).collect::<Result<_, _>>();
        let keys = Keys::parse(&Keys::generate())?;
        let team = TeamName::default();
        let mut plain = PlainRules::new();
        for (domain, value) in rules {
            plain.insert(domain.parse()?, vec![("Authorization".into(), value.to_string())]);
        }
        let rules = keys.seal_rules(&team, &plain)?;
        let headers = keys.open_headers(&team, &rules, &[].into())?;
        let network =
            Network { allow: parse(allow)?, deny: parse(deny)?, rules, ..Network::default() };
        self.policy.send_replace(Policy::new(network.into(), headers).into());
        Ok(())
    }

    pub async fn tcp(&self, address: Ipv4Addr, port: u16) -> io::Result<TcpStream> {
        self.guest.namespace.connect((address, port).into()).await
    }

    pub async fn udp(&self, address: Ipv4Addr, port: u16) -> Result<UdpSocket> {
        let socket = servers::udp(&self.guest.namespace, GUEST_IP, 0)?;
        socket.connect((address, port)).await?;
        Ok(socket)
    }

    /// Whether TCP and UDP are both echoed from there. If not, both must be refused outright.
    pub async fn reaches(&self, address: Ipv4Addr) -> Result<bool> {
        let datagram = ask(&self.udp(address, ECHO).await?, b"hello").await;
        match (self.tcp(address, ECHO).await, datagram) {
            (Ok(mut stream), Ok(echo)) => Ok(echoes(&mut stream).await && echo == b"hello"),
            (Err(tcp), Err(udp)) if is_refusal(&tcp) && is_refusal(&udp) => Ok(false),
            mixed => anyhow::bail!("{address}: {mixed:?}"),
        }
    }

    pub async fn look_up(&self, name: &str, kind: RecordType) -> Result<Message> {
        let answer = ask(&self.udp(RESOLVER_IP, 53).await?, &query(name, kind)?).await?;
        Ok(Message::from_vec(&answer)?)
    }

    /// Resolves a name, and returns the response code followed by the addresses.
    pub async fn resolve(&self, name: &str) -> Result<String> {
        let answer = self.look_up(name, RecordType::A).await?;
        let addresses = answer.answers.iter().map(|record| format!(" {}", record.data));
        Ok(format!("{:?}{}", answer.metadata.response_code, addresses.collect::<String>()))
    }

    /// Connects with TLS, which succeeds only if the peer's certificate chains to `root`.
    pub async fn tls(
        &self,
        address: Ipv4Addr,
        name: &str,
        root: &str,
    ) -> Result<TlsStream<TcpStream>> {
        let mut roots = rustls::RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(root.as_bytes())?)?;
        let config = rustls::ClientConfig::builder_with_provider(default_provider().into());
        let config = config
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        let name = name.to_owned().try_into()?;
        let stream = self.tcp(address, 443).await?;
        Ok(TlsConnector::from(Arc::new(config)).connect(name, stream).await?)
    }
}

pub fn query(name: &str, kind: RecordType) -> Result<Vec<u8>> {
    Ok(Message::query().add_query(Query::query(Name::from_ascii(name)?, kind)).to_vec()?)
}

pub fn is_refusal(error: &io::Error) -> bool {
    error.kind() == ErrorKind::ConnectionRefused
}

pub async fn ask(socket: &UdpSocket, payload: &[u8]) -> io::Result<Vec<u8>> {
    socket.send(payload).await?;
    let mut answer = vec![0; 1 << 16];
    let length = socket.recv(&mut answer).await?;
    Ok(answer[..length].to_vec())
}

pub trait Stream: AsyncRead + AsyncWrite + Unpin {}
impl<T: AsyncRead + AsyncWrite + Unpin> Stream for T {}

pub async fn echoes(stream: &mut impl Stream) -> bool {
    stream.write_u8(7).await.is_ok() && stream.read_u8().await.is_ok_and(|byte| byte == 7)
}

pub async fn is_reset(stream: &mut impl Stream) -> bool {
    stream.read_u8().await.is_err_and(|error| error.kind() == ErrorKind::ConnectionReset)
}

/// Sends `text`, and returns what comes back up to and with `end`.
pub async fn exchange(stream: &mut impl Stream, text: &str, end: &str) -> io::Result<String> {
    stream.write_all(text.as_bytes()).await?;
    let mut answer = String::new();
    while !answer.ends_with(end) {
        answer.push(stream.read_u8().await?.into());
    }
    Ok(answer)
}

/// The status of the answer to a request with this head. Its body must be one line.
pub async fn status(stream: &mut impl Stream, head: &str) -> io::Result<String> {
    let answer = exchange(stream, &format!("{head}\r\n\r\n"), "\r\n\r\n").await?;
    exchange(stream, "", "\n").await?;
    Ok(answer[9..12].to_owned())
}

pub async fn get(stream: &mut impl Stream, host: &str, path: &str) -> io::Result<String> {
    status(stream, &format!("GET {path} HTTP/1.1\r\nHost: {host}")).await
}
