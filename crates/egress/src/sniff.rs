//! Finds the host name that a guest asks for, in the TLS hello or HTTP request that opens a
//! connection.

use std::io;
use std::time::Duration;

use http::uri::Authority;
use rustls::server::Acceptor;
use tokio::time::timeout;

use crate::connection::Connection;
use crate::policy::plain_name;

const MAX_BYTES: usize = 64 << 10;
const MAX_HEADERS: usize = 100;
/// How long a guest has to name a host, counted from its first byte.
const DEADLINE: Duration = Duration::from_secs(5);
const TLS_HANDSHAKE: u8 = 22;

#[derive(Debug, PartialEq)]
pub enum SniffedHost {
    Tls(String),
    Http(String),
    Nameless,
}

impl SniffedHost {
    /// Reads the host name. Call this once the guest has sent something, or has closed its side.
    /// The bytes that are read stay buffered in `guest`.
    pub async fn read(guest: &mut Connection) -> io::Result<Self> {
        let read = async {
            // Each try parses from the start, so the tries are bounded against a guest that sends a
            // byte at a time.
            for _ in 0..64 {
                if let Some(sniffed) = Self::parse(guest.ahead()) {
                    return Ok(sniffed);
                }
                if guest.ahead().len() >= MAX_BYTES || !guest.read_ahead().await? {
                    break;
                }
            }
            Ok(Self::Nameless)
        };
        timeout(DEADLINE, read).await.unwrap_or(Ok(Self::Nameless))
    }

    pub fn name(&self) -> Option<&str> {
        match self {
            Self::Tls(name) | Self::Http(name) => Some(name),
            Self::Nameless => None,
        }
    }

    /// Returns `None` if more bytes are needed.
    fn parse(bytes: &[u8]) -> Option<Self> {
        let named = match *bytes.first()? {
            TLS_HANDSHAKE => server_name(bytes)?.map(Self::Tls),
            _ => host(bytes)?.map(Self::Http),
        };
        Some(named.unwrap_or(Self::Nameless))
    }
}

fn server_name(mut bytes: &[u8]) -> Option<Option<String>> {
    let mut acceptor = Acceptor::default();
    while !bytes.is_empty() {
        match acceptor.read_tls(&mut bytes).map(|_| acceptor.accept()) {
            Ok(Ok(None)) => {}
            Ok(Ok(Some(it))) => return Some(it.client_hello().server_name().and_then(plain_name)),
            Ok(Err(_)) | Err(_) => return Some(None),
        }
    }
    None
}

fn host(bytes: &[u8]) -> Option<Option<String>> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    match request.parse(bytes) {
        Ok(httparse::Status::Partial) => None,
        Ok(httparse::Status::Complete(_)) => {
            let host = request.headers.iter().find(|it| it.name.eq_ignore_ascii_case("host"));
            let host = host.and_then(|host| Authority::try_from(host.value).ok());
            Some(host.and_then(|host| plain_name(host.host())))
        }
        Err(_) => Some(None),
    }
}

#[test]
fn a_name_is_found_only_in_a_whole_hello_or_request_head() {
    let client = rustls::ClientConfig::builder_with_provider(crate::intercept::provider());
    let client = client.with_safe_default_protocol_versions().unwrap();
    let client =
        client.with_root_certificates(rustls::RootCertStore::empty()).with_no_client_auth();
    let client = rustls::ClientConnection::new(client.into(), "API.test".try_into().unwrap());
    let mut hello = Vec::new();
    client.unwrap().write_tls(&mut hello).unwrap();

    let request = b"GET / HTTP/1.1\r\nhOST: Site.Test.:8080\r\n\r\n";
    let tls = SniffedHost::Tls("api.test".into());
    let http = SniffedHost::Http("site.test".into());
    for (bytes, sniffed) in [(&hello[..], tls), (&request[..], http)] {
        assert!((0..bytes.len()).all(|cut| SniffedHost::parse(&bytes[..cut]).is_none()));
        assert_eq!(SniffedHost::parse(bytes), Some(sniffed));
    }
    for other in [&b"SSH-2.0-x\r\n"[..], b"GET / HTTP/1.0\r\n\r\n", b"\x16\x03\x01\0\x04\x02\0\0\0"]
    {
        assert_eq!(SniffedHost::parse(other), Some(SniffedHost::Nameless));
    }
}
