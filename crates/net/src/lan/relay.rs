//! Carries TCP from one namespace into another, with no route between them.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use crate::Namespace;

/// Connections past this are reset.
const MAX_CONNECTIONS: usize = 16_384;
const BUFFER_BYTES: usize = 64 << 10;
/// Accepting fails at once, again and again, while the process is out of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// Joins each connection that `listener` accepts to a new one, made inside `into`, to `to`.
///
/// A half-close passes through as one, and a failure on either side resets the other. It never
/// returns; dropping it ends its connections.
pub async fn relay(listener: TcpListener, into: Arc<Namespace>, to: SocketAddr) {
    let mut connections = JoinSet::new();
    loop {
        let accepted = listener.accept().await;
        while connections.try_join_next().is_some() {}
        match accepted {
            Ok((client, _)) if connections.len() >= MAX_CONNECTIONS => {
                tracing::warn!(%to, "refused a connection: a relay carries {MAX_CONNECTIONS}");
                let _ = client.set_zero_linger();
            }
            Ok((mut client, _)) => {
                let into = into.clone();
                connections.spawn(async move {
                    if let Err(error) = carry(&mut client, &into, to).await {
                        tracing::debug!(%to, %error, "a relayed connection failed");
                        let _ = client.set_zero_linger();
                    }
                });
            }
            Err(error) => {
                tracing::warn!(%to, %error, "a relay cannot accept a connection");
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

async fn carry(client: &mut TcpStream, into: &Namespace, to: SocketAddr) -> io::Result<()> {
    client.set_nodelay(true)?;
    let mut server = into.connect(to).await?;
    let copy =
        tokio::io::copy_bidirectional_with_sizes(client, &mut server, BUFFER_BYTES, BUFFER_BYTES);
    if let Err(error) = copy.await {
        server.set_zero_linger()?;
        return Err(error);
    }
    Ok(())
}
