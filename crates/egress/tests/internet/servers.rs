//! The servers that stand in for the internet. Each notes what reaches it.

use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::Result;
use bytes::Bytes;
use forkyard_net::Namespace;
use hickory_resolver::proto::op::{Message, ResponseCode};
use hickory_resolver::proto::rr::rdata::TXT;
use hickory_resolver::proto::rr::{RData, Record, RecordType};
use http::{Request, Response};
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::PrivatePkcs8KeyDer;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio_rustls::TlsAcceptor;

pub const SITE: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 10);
pub const OTHER: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 20);
pub const NODE: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 9);
pub const RESOLVER: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 53);
pub const PRIVATE: Ipv4Addr = Ipv4Addr::new(192, 168, 7, 7);
pub const ECHO: u16 = 7;

#[derive(Clone, Default)]
pub struct Log(Arc<Mutex<Vec<String>>>);

impl Log {
    fn note(&self, line: String) {
        self.0.lock().push(line);
    }

    pub fn count(&self, words: &str) -> usize {
        self.0.lock().iter().filter(|line| line.contains(words)).count()
    }
}

/// Returns the root that vouches for every site but `liar.test`.
pub async fn start(internet: &Namespace, log: &Log) -> Result<String> {
    for address in [SITE, OTHER, NODE, RESOLVER, PRIVATE] {
        internet.netlink()?.add_address("lo", address, 32).await?;
        tokio::spawn(echo_datagrams(udp(internet, address, ECHO)?, log.clone()));
    }
    tokio::spawn(name_server(udp(internet, RESOLVER, 53)?, log.clone()));

    let mut root = CertificateParams::default();
    root.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    root.distinguished_name.push(DnType::CommonName, "the internet's root");
    let root = CertifiedIssuer::self_signed(root, KeyPair::generate()?)?;
    let key = KeyPair::generate()?;
    let sites =
        CertificateParams::new(["site.test", "api.site.test", "other.test"].map(String::from))?;
    let chain = vec![sites.signed_by(&key, &root)?.into()];
    let key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
    let tls = rustls::ServerConfig::builder_with_provider(default_provider().into());
    let tls = tls
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key)?;

    let tls = TlsAcceptor::from(Arc::new(tls));
    for port in [ECHO, 80, 443, 8080] {
        let listener = internet.listen((Ipv4Addr::UNSPECIFIED, port).into())?;
        tokio::spawn(accept(listener, tls.clone(), log.clone()));
    }
    Ok(root.pem())
}

pub fn udp(namespace: &Namespace, address: Ipv4Addr, port: u16) -> Result<UdpSocket> {
    let socket = namespace.run(|| std::net::UdpSocket::bind((address, port)))?;
    socket.set_nonblocking(true)?;
    Ok(UdpSocket::from_std(socket)?)
}

async fn echo_datagrams(socket: UdpSocket, log: Log) -> Result<()> {
    let mut payload = vec![0; 1 << 16];
    loop {
        let (length, from) = socket.recv_from(&mut payload).await?;
        log.note(format!("udp {} from {}", socket.local_addr()?, from.ip()));
        socket.send_to(&payload[..length], from).await?;
    }
}

async fn name_server(socket: UdpSocket, log: Log) -> Result<()> {
    let mut request = [0; 1500];
    loop {
        let (length, from) = socket.recv_from(&mut request).await?;
        let mut message = Message::from_vec(&request[..length])?.into_response();
        let query = message.queries[0].clone();
        let name = query.name.to_ascii().to_lowercase();
        log.note(format!("query {name}"));
        let data = match (name.as_str(), query.query_type) {
            (_, RecordType::TXT) => {
                Some(RData::TXT(TXT::try_new(std::iter::repeat_n([b'x'; 200], 4))?))
            }
            ("inside.site.test.", _) => Some(RData::A(PRIVATE.into())),
            ("other.test.", _) => Some(RData::A(OTHER.into())),
            ("absent.test.", _) => None,
            _ => Some(RData::A(SITE.into())),
        };
        match data {
            Some(data) => message.answers.push(Record::from_rdata(query.name, 60, data)),
            None => message.metadata.response_code = ResponseCode::NXDomain,
        }
        socket.send_to(&message.to_vec()?, from).await?;
    }
}

async fn accept(listener: TcpListener, tls: TlsAcceptor, log: Log) -> Result<()> {
    loop {
        let (stream, from) = listener.accept().await?;
        log.note(format!("tcp {} from {}", stream.local_addr()?, from.ip()));
        tokio::spawn(serve(stream, tls.clone(), log.clone()));
    }
}

async fn serve(stream: TcpStream, tls: TlsAcceptor, log: Log) -> Result<()> {
    match stream.local_addr()?.port() {
        ECHO => echo(stream).await.inspect_err(|_| log.note("echo was reset".into())),
        443 => website(tls.accept(stream).await?, log).await,
        _ => website(stream, log).await,
    }
}

async fn echo(stream: impl AsyncRead + AsyncWrite) -> Result<()> {
    let (mut from, mut to) = tokio::io::split(stream);
    tokio::io::copy(&mut from, &mut to).await?;
    Ok(to.shutdown().await?)
}

async fn website(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    log: Log,
) -> Result<()> {
    let service = service_fn(move |request: Request<Incoming>| {
        log.note(format!("request {} {:?}", request.uri(), request.headers()));
        std::future::ready(Ok::<_, Infallible>(page(request)))
    });
    Ok(http1::Builder::new()
        .serve_connection(TokioIo::new(stream), service)
        .with_upgrades()
        .await?)
}

fn page(mut request: Request<Incoming>) -> Response<Either<Incoming, Full<Bytes>>> {
    let head = Response::builder();
    let text = Either::Right("a page\n".into());
    let response = match request.uri().path() {
        "/echo" => head.body(Either::Left(request.into_body())),
        "/away" => head.status(302).header("location", "https://other.test/").body(text),
        "/upgrade" => {
            let upgrade = hyper::upgrade::on(&mut request);
            tokio::spawn(async { echo(TokioIo::new(upgrade.await?)).await });
            head.status(101).header("connection", "upgrade").header("upgrade", "echo").body(text)
        }
        _ => head.body(text),
    };
    response.expect("its headers are sound")
}
