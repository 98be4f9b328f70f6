//! The line on which the host's handshake arrives.
//!
//! Over TCP, each request has a connection of its own, so a capture breaks none. Only the worker
//! connects from the host's address: previews arrive through a tunnel, and so from the guest's own.

mod serial;

use std::io;
use std::net::Ipv4Addr;

use forkyard_guest::handshake::{OVER_TCP, Reply};
use forkyard_guest::link::{HANDSHAKE_PORT, HOST_IP};
use futures::future::OptionFuture;
use futures::{SinkExt, StreamExt};
use serial::{MAX_LINE_BYTES, Port};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::codec::{Framed, LinesCodec};

use crate::boot;
use crate::failure::{Doing, Failure};
use crate::server::PAUSE_AFTER_FAILED_ACCEPT;

pub enum Line {
    Serial(Port),
    Tcp { listener: TcpListener, host: Option<Framed<TcpStream, LinesCodec>> },
}

impl Line {
    pub async fn open() -> Result<Self, Failure> {
        if std::env::var_os(OVER_TCP).is_none() {
            let port = Port::new(boot::open_handshake_port()?);
            return Ok(Self::Serial(port.doing("watch the handshake port")?));
        }
        let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, HANDSHAKE_PORT)).await;
        Ok(Self::Tcp { listener: listener.doing("listen for the handshake")?, host: None })
    }

    /// Safe to cancel.
    pub async fn read_line(&mut self) -> io::Result<Vec<u8>> {
        let (listener, host) = match self {
            Self::Serial(port) => return port.read_line().await,
            Self::Tcp { listener, host } => (listener, host),
        };
        loop {
            tokio::select! {
                // The newest wins: one that was open in a snapshot may never say anything.
                accepted = listener.accept() => match accepted {
                    Ok((stream, peer)) if peer.ip() == HOST_IP => {
                        let lines = LinesCodec::new_with_max_length(MAX_LINE_BYTES);
                        *host = Some(Framed::new(stream, lines));
                    }
                    Ok(_) => {}
                    Err(_) => tokio::time::sleep(PAUSE_AFTER_FAILED_ACCEPT).await,
                },
                Some(line) = OptionFuture::from(host.as_mut().map(StreamExt::next)) => match line {
                    Some(Ok(line)) => return Ok(line.into_bytes()),
                    _ => *host = None,
                },
            }
        }
    }

    pub async fn send(&mut self, reply: &Reply) -> io::Result<()> {
        match self {
            Self::Serial(port) => port.send(reply),
            Self::Tcp { host, .. } => {
                if let Some(mut host) = host.take() {
                    // A worker that has died does not need it.
                    _ = host.send(serde_json::to_string(reply)?).await;
                }
                Ok(())
            }
        }
    }
}
