//! Connections from the host to a slot's guest.

use std::io;
use std::net::SocketAddr;
use std::sync::Weak;

use forkyard_agent_protocol::link::GUEST_IP;
use tokio::net::TcpStream;
use tokio_util::sync::CancellationToken;

use crate::Namespace;
use crate::slot::TAP;

/// Reaches the guest of one slot and never another's. It does not keep the slot alive.
#[derive(Clone, Debug)]
pub struct Dialer {
    namespace: Weak<Namespace>,
    ended: CancellationToken,
}

impl Dialer {
    pub(crate) fn new(namespace: Weak<Namespace>, ended: CancellationToken) -> Self {
        Self { namespace, ended }
    }

    /// Connects to `port` in the guest, with `TCP_NODELAY`.
    ///
    /// It fails with `NotConnected` once the slot is dropped, even if it was already waiting.
    pub async fn connect(&self, port: u16) -> io::Result<TcpStream> {
        let gone = || io::Error::new(io::ErrorKind::NotConnected, "the guest's network is gone");
        let connect = async {
            let guest = SocketAddr::from((GUEST_IP, port));
            let socket = self.namespace.upgrade().ok_or_else(gone)?.socket_for(guest)?;
            // Otherwise, once the TAP is gone, the default route would take what is meant for the
            // guest.
            socket.bind_device(Some(TAP.as_bytes()))?;
            socket.connect(guest).await
        };
        self.ended.run_until_cancelled(connect).await.ok_or_else(gone)?
    }

    /// Completes when the slot is dropped. A guest that is gone resets no connection, so whoever
    /// waits on one should wait on this too.
    pub async fn ended(&self) {
        self.ended.cancelled().await;
    }
}
