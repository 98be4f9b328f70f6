//! Connection settings that every node shares.

use std::error::Error;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use forkyard_tls::{Connector, Credentials, Expected};
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tonic::transport::{Channel, Endpoint, Server};

/// The largest message is a Raft snapshot or a full worker's assignment.
pub const MAX_MESSAGE_BYTES: usize = 1 << 30;

/// How many calls one connection may have open. Every waiting child and every long poll is one.
pub(crate) const MAX_CALLS: u32 = 16_384;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);

/// Pings end a long call to a peer that has stalled or been cut off. A handshake may take as long
/// as both of these together.
const PING_EVERY: Duration = Duration::from_secs(2);
const PING_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a node's address: expected host:port")]
pub struct InvalidAddress(pub(crate) String);

fn endpoint(address: &str) -> Result<Endpoint, InvalidAddress> {
    Endpoint::from_shared(format!("http://{}", address.trim()))
        .ok()
        .filter(|endpoint| endpoint.uri().port().is_some() && endpoint.uri().path() == "/")
        .ok_or_else(|| InvalidAddress(address.to_owned()))
}

pub fn check_address(address: &str) -> Result<(), InvalidAddress> {
    endpoint(address).map(drop)
}

/// A channel to `host:port` that connects on first use and again after a failure. Keep it, since
/// connecting costs a handshake.
pub fn node_channel(
    address: &str,
    credentials: &Credentials,
    peer: Expected,
) -> Result<Channel, InvalidAddress> {
    Ok(endpoint(address)?
        .connect_timeout(PING_EVERY + PING_TIMEOUT)
        .http2_keep_alive_interval(PING_EVERY)
        .keep_alive_timeout(PING_TIMEOUT)
        .connect_with_connector_lazy(Connector::new(credentials, peer, CONNECT_TIMEOUT)))
}

/// Whether a call failed because the peer's host says that nothing listens there.
pub fn is_refusal(error: &(dyn Error + 'static)) -> bool {
    std::iter::successors(Some(error), |&error| error.source())
        .filter_map(|cause| cause.downcast_ref::<io::Error>())
        .any(|cause| cause.kind() == io::ErrorKind::ConnectionRefused)
}

pub fn unix_channel(path: PathBuf) -> Channel {
    let connect = tower::service_fn(move |_| {
        let path = path.clone();
        async move { UnixStream::connect(path).await.map(TokioIo::new) }
    });
    Endpoint::from_static("http://localhost").connect_with_connector_lazy(connect)
}

/// A gRPC server for a Unix socket. Other nodes are served by [`crate::serve`].
pub fn server() -> Server {
    Server::builder().max_concurrent_streams(Some(MAX_CALLS))
}
