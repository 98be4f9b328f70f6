//! `/tunnel`: an upgrade to the raw bytes of a TCP port.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::num::NonZeroU16;
use std::sync::Arc;

use forkyard_agent_protocol::link::GUEST_IP;
use forkyard_agent_protocol::tunnel::PROTOCOL;
use http::header::{CONNECTION, UPGRADE};
use http::{HeaderValue, StatusCode};
use tokio::net::TcpStream;

use super::{Request, Response, parameter, refusal};

/// Where a server may listen. One that is bound to all addresses answers at the first two.
const ADDRESSES: [IpAddr; 3] =
    [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST), IpAddr::V4(GUEST_IP)];

/// An extension of a response: the stream to which the server joins the caller's connection once
/// the response is sent.
#[derive(Clone)]
pub struct TunnelTarget(pub Arc<TcpStream>);

pub async fn open(request: Request) -> Response {
    let Some(Ok(port)) = parameter(request.uri(), "port").map(|port| port.parse::<NonZeroU16>())
    else {
        return refusal(StatusCode::BAD_REQUEST, "the query needs a port from 1 to 65535".into());
    };
    let offered = request.headers().get(UPGRADE).map(HeaderValue::as_bytes);
    if !offered.is_some_and(|offered| offered.eq_ignore_ascii_case(PROTOCOL.as_bytes())) {
        let cure = format!("send the headers 'Connection: upgrade' and 'Upgrade: {PROTOCOL}'");
        return refusal(StatusCode::BAD_REQUEST, cure);
    }
    let Some(target) = connect(port.get()).await else {
        let message = format!("the port is not open: nothing in the sandbox listens on {port}");
        return refusal(StatusCode::BAD_GATEWAY, message);
    };
    let mut response = Response::default();
    *response.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("upgrade"));
    response.headers_mut().insert(UPGRADE, HeaderValue::from_static(PROTOCOL));
    response.extensions_mut().insert(TunnelTarget(target.into()));
    response
}

async fn connect(port: u16) -> Option<TcpStream> {
    // If the guest has given up its address, a connection to that would leave the machine.
    let own = ADDRESSES.into_iter().filter(|&address| {
        address.is_loopback() || std::net::UdpSocket::bind((address, 0)).is_ok()
    });
    for address in own {
        // A socket connects to itself if the kernel happens to give it the closed port it asks for.
        if let Ok(stream) = TcpStream::connect((address, port)).await
            && stream.local_addr().is_ok_and(|local| local != (address, port).into())
        {
            let _ = stream.set_nodelay(true);
            return Some(stream);
        }
    }
    None
}
