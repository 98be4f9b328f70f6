//! A proxy on loopback for one pull. It connects only to addresses that the guard permits, after
//! any redirect and whatever a name resolves to, and it bounds what comes back.

use std::fs::File;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use forkyard_egress::Guard;
use forkyard_model::error_chain;
use forkyard_net::Namespace;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, lookup_host};
use tokio_util::task::AbortOnDropHandle;
use url::Url;

use crate::Config;

const MAX_HEAD_BYTES: usize = 64 << 10;
const MAX_CONNECTIONS: usize = 16;

pub struct GuardedProxy {
    address: SocketAddr,
    rules: Arc<Rules>,
    _task: AbortOnDropHandle<()>,
}

struct Rules {
    guard: Guard,
    loopback: Option<Namespace>,
    bytes_left: AtomicU64,
    /// The first failure is kept here, since the client learns only that its proxy has hung up.
    first_failure: OnceLock<String>,
}

pub fn is_loopback(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost")
        || host.parse::<Ipv4Addr>().is_ok_and(|it| it.is_loopback())
}

impl GuardedProxy {
    pub async fn open(config: &Config, bytes: u64) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let address = listener.local_addr()?;
        let rules = Arc::new(Rules::of(config, bytes)?);
        let serve = {
            let rules = rules.clone();
            async move {
                let mut connections = FuturesUnordered::new();
                loop {
                    tokio::select! {
                        Ok((client, _)) = listener.accept(), if connections.len() < MAX_CONNECTIONS => connections.push(rules.relay(client)),
                        Some(_) = connections.next() => {}
                        else => return,
                    }
                }
            }
        };
        Ok(Self { address, rules, _task: AbortOnDropHandle::new(tokio::spawn(serve)) })
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// Sets how many more bytes may come back from servers.
    pub fn allow(&self, bytes: u64) {
        self.rules.bytes_left.store(bytes, Ordering::Relaxed);
    }

    pub fn explain(&self, error: &(dyn std::error::Error + 'static)) -> String {
        let cause = self.rules.first_failure.get().cloned().unwrap_or_else(|| error_chain(error));
        cause.chars().take(1000).collect()
    }
}

impl Rules {
    fn of(config: &Config, bytes: u64) -> io::Result<Self> {
        let loopback = config.loopback.as_ref().map(File::open).transpose()?.map(Namespace::from);
        let guard = Guard::new(&config.open, &config.closed);
        Ok(Self { guard, loopback, bytes_left: bytes.into(), first_failure: OnceLock::new() })
    }

    fn permits(&self, address: IpAddr) -> bool {
        match address.to_canonical() {
            IpAddr::V4(address) if address.is_loopback() => self.loopback.is_some(),
            IpAddr::V4(address) => self.guard.permits(address),
            IpAddr::V6(_) => false,
        }
    }

    fn record_failure(&self, cause: String) -> io::Error {
        _ = self.first_failure.set(cause.clone());
        io::Error::other(cause)
    }

    async fn connect(&self, host: &str, port: u16) -> io::Result<TcpStream> {
        let mut found: Vec<SocketAddr> = match host.eq_ignore_ascii_case("localhost") {
            true => vec![(Ipv4Addr::LOCALHOST, port).into()],
            false => lookup_host((host, port)).await?.collect(),
        };
        found.retain(|address| self.permits(address.ip()));
        match (found.first(), &self.loopback) {
            (None, _) => Err(io::Error::other(
                "it has no public IPv4 address; an operator can open its range under `[registries]` in the gateways' config",
            )),
            (Some(first), Some(namespace)) if first.ip().is_loopback() => {
                namespace.connect(*first).await
            }
            _ => {
                found.retain(|address| !address.ip().to_canonical().is_loopback());
                TcpStream::connect(&found[..]).await
            }
        }
    }

    /// Relays one of the client's connections. Whatever follows its first request goes to the one
    /// server that was checked.
    async fn relay(&self, mut client: TcpStream) -> io::Result<()> {
        let mut head = Vec::new();
        let (is_tunnel, target) = loop {
            if client.read_buf(&mut head).await? == 0 || head.len() > MAX_HEAD_BYTES {
                return Ok(());
            }
            let mut headers = [httparse::EMPTY_HEADER; 64];
            let mut request = httparse::Request::new(&mut headers);
            if request.parse(&head).map_err(io::Error::other)?.is_complete() {
                break (
                    request.method == Some("CONNECT"),
                    request.path.unwrap_or_default().to_owned(),
                );
            }
        };
        let url = Url::parse(&if is_tunnel { format!("https://{target}") } else { target })
            .map_err(io::Error::other)?;
        let host = url.host_str().unwrap_or_default();
        let port = url.port_or_known_default().unwrap_or_default();
        let mut server = self
            .connect(host, port)
            .await
            .map_err(|error| self.record_failure(format!("cannot reach {host}:{port}: {error}")))?;
        match is_tunnel {
            true => client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?,
            false => server.write_all(&head).await?,
        }
        let (mut from_client, mut to_client) = client.split();
        let (mut from_server, mut to_server) = server.split();
        let answers = async {
            let mut buffer = vec![0; 64 << 10];
            while let length @ 1.. = from_server.read(&mut buffer).await? {
                let counted =
                    self.bytes_left.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| {
                        left.checked_sub(length as u64)
                    });
                counted.map_err(|_| {
                    self.record_failure(format!("{host} sends more than an image has"))
                })?;
                to_client.write_all(&buffer[..length]).await?;
            }
            Ok(())
        };
        tokio::select! {
            answered = answers => answered,
            asked = tokio::io::copy(&mut from_client, &mut to_server) => asked.map(drop),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Image, Login};

    /// This test only evaluates the rules, and sends nothing.
    #[test]
    fn only_public_and_opened_addresses_are_permitted() {
        let config = Config { open: vec!["10.1.0.0/16".parse().unwrap()], ..Config::default() };
        let rules = Rules::of(&config, 0).unwrap();
        let permits = |address: &str| rules.permits(address.parse().unwrap());
        assert!(["203.0.113.9", "10.1.2.3"].map(permits) == [true; 2]);
        assert!(
            ["127.0.0.1", "::ffff:127.0.0.1", "10.2.0.1", "169.254.169.254", "::1"].map(permits)
                == [false; 5]
        );
    }

    #[tokio::test]
    async fn loopback_must_be_opened_and_an_endless_manifest_is_cut_off() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let name = format!("{}/endless", listener.local_addr().unwrap());
        tokio::spawn(async move {
            while let Ok((mut client, _)) = listener.accept().await {
                tokio::spawn(async move {
                    _ = client.read(&mut [0; 4096]).await;
                    _ = client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await;
                    tokio::io::copy(&mut tokio::io::repeat(b' '), &mut client).await
                });
            }
        });
        let failure = async |config| {
            let pull =
                async { Image::find(&config, &name, &Login::Anonymous).await?.manifest().await };
            pull.await.err().unwrap().to_string()
        };
        assert!(failure(Config::default()).await.contains("has no public IPv4 address"));
        let opened = Config { loopback: Some("/proc/self/ns/net".into()), ..Config::default() };
        assert!(failure(opened).await.contains("sends more than an image has"));
    }
}
