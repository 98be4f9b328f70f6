//! The handshake over TCP.
//!
//! Each request has a connection of its own, so a capture breaks none. Only the worker connects from
//! the host's address: previews arrive through a tunnel, and so from the guest's own.

use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::OwnedFd;

use forkyard_agent_protocol::handshake::Reply;

use super::port::Port;
use super::watch;

pub struct Listener {
    socket: TcpListener,
    host: Ipv4Addr,
    connection: Option<Port>,
}

impl Listener {
    pub fn new(socket: TcpListener, host: Ipv4Addr) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self { socket, host, connection: None })
    }

    /// A new connection is added to the epoll set `changes`.
    pub fn try_read_line(&mut self, changes: &OwnedFd) -> Option<Vec<u8>> {
        // The newest connection wins: one that was open in a snapshot may never say anything.
        while let Ok((stream, peer)) = self.socket.accept() {
            if peer.ip() == self.host
                && stream.set_nonblocking(true).and_then(|()| watch(changes, &stream)).is_ok()
            {
                self.connection = Some(Port::new(OwnedFd::from(stream).into()));
            }
        }
        self.connection.as_mut()?.try_read_line().unwrap_or_else(|_| {
            self.connection = None;
            None
        })
    }

    pub fn send(&mut self, reply: &Reply) {
        // A worker that has died does not need the reply.
        self.connection.take_if(|connection| connection.send(reply).is_err());
    }
}
