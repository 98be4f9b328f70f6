//! The TCP listener and its connections.
//!
//! The server owns every connection's task, so that a fork can end them all before it answers the
//! handshake. Commands belong to no connection and outlive theirs.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use rustix::net::sockopt::set_socket_linger;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::api::{Api, TunnelTarget};

/// Further connections wait in the listener's queue, which takes as many again.
const MAX_CONNECTIONS: usize = 4096;
/// The limit on a request's head, and on what one connection buffers in each direction.
const BUFFER_BYTES: usize = 128 << 10;
const TUNNEL_BYTES: usize = 16 << 10;
const PAUSE_AFTER_FAILED_ACCEPT: Duration = Duration::from_millis(50);

pub struct Server {
    listener: TcpListener,
    api: Api,
    connections: JoinSet<()>,
    abort: CancellationToken,
}

impl Server {
    pub fn bind(address: SocketAddr, api: Api) -> io::Result<Self> {
        let socket = TcpSocket::new_v4()?;
        // Accepted sockets inherit this option.
        socket.set_nodelay(true)?;
        socket.bind(address)?;
        let listener = socket.listen(MAX_CONNECTIONS as u32)?;
        Ok(Self { listener, api, connections: JoinSet::new(), abort: CancellationToken::new() })
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    /// Accepts connections. Dropping the future loses none.
    pub async fn serve(&mut self) -> Infallible {
        loop {
            let accepted = tokio::select! {
                accepted = self.listener.accept(), if self.connections.len() < MAX_CONNECTIONS => accepted,
                Some(_) = self.connections.join_next() => continue,
            };
            match accepted {
                Ok((stream, _)) => {
                    self.connections.spawn(handle_connection(
                        stream,
                        self.api.clone(),
                        self.abort.clone(),
                    ));
                }
                Err(_) => tokio::time::sleep(PAUSE_AFTER_FAILED_ACCEPT).await,
            }
        }
    }

    /// Resets every connection, those still queued too: a request that the parent had not read yet
    /// must not run in the child as well. From here on they do nothing but close, so that need not
    /// delay the handshake.
    pub fn abort_connections(&mut self) {
        std::mem::take(&mut self.abort).cancel();
        while let Ok(queued) = rustix::net::accept(&self.listener) {
            let _ = set_socket_linger(queued, Some(Duration::ZERO));
        }
    }
}

async fn handle_connection(mut stream: TcpStream, api: Api, abort: CancellationToken) {
    let reset = tokio::select! {
        biased;
        // The peer is on the parent's link, so an orderly close would retransmit for minutes.
        () = abort.cancelled() => true,
        () = serve_requests(&mut stream, api) => false,
    };
    if reset {
        let _ = set_socket_linger(&stream, Some(Duration::ZERO));
    }
}

/// Answers requests, and then carries the tunnel that the last one has opened, if it has.
async fn serve_requests(stream: &mut TcpStream, api: Api) {
    let target = Mutex::new(None);
    let service = service_fn(|request| async {
        let mut response = api.answer(request).await;
        *target.lock() = response.extensions_mut().remove::<TunnelTarget>();
        Ok::<_, Infallible>(response)
    });
    let mut connection = http1::Builder::new()
        .auto_date_header(false)
        .max_buf_size(BUFFER_BYTES)
        .serve_connection(TokioIo::new(&mut *stream), service);
    let answered = (&mut connection).await;
    let early = connection.into_parts().read_buf;
    let target = target.into_inner().and_then(|TunnelTarget(stream)| Arc::into_inner(stream));
    if let (Ok(()), Some(target)) = (answered, target) {
        join(stream, &early, target).await;
    }
}

/// A server may answer and hang up before it has read all of a request, so its answer is passed on
/// even though writing to it has failed.
async fn join(caller: &mut TcpStream, early: &[u8], mut target: TcpStream) {
    let (from_caller, to_caller) = caller.split();
    let (from_far, to_far) = target.split();
    let request = async {
        let mut from_caller = early.chain(from_caller);
        copy_then_shut_down(&mut from_caller, to_far).await;
        // A close with bytes unread would be a reset, which can overtake the answer.
        tokio::io::copy(&mut from_caller, &mut tokio::io::sink()).await
    };
    let _ = tokio::join!(request, copy_then_shut_down(from_far, to_caller));
}

async fn copy_then_shut_down(from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) {
    let _ = tokio::io::copy_buf(&mut BufReader::with_capacity(TUNNEL_BYTES, from), &mut to).await;
    let _ = to.shutdown().await;
}
