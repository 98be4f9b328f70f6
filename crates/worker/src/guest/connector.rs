//! Opens a bounded number of connections to one guest: to its agent, or through that to a port.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::body::Body;
use axum::http::{Request, StatusCode, Uri, header};
use forkyard_agent_protocol::link::AGENT_PORT;
use forkyard_agent_protocol::tunnel;
use forkyard_net::Dialer;
use forkyard_rpc::worker::{REFUSAL_BUSY, REFUSAL_NO_ANSWER, REFUSAL_PORT_CLOSED};
use futures::FutureExt;
use futures::future::{BoxFuture, Fuse, FusedFuture};
use hyper::client::conn::http1;
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::TokioIo;
use rustix::net::sockopt;
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::interim::too_many_interim_answers;

/// A guest that is busy or waiting for pages can be slow to accept.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(60);

const TUNNEL_HEAD_BYTES: usize = 8 << 10;
/// The kernel would let each socket's buffers grow to megabytes, out of memory that all the host's
/// sockets share.
const SOCKET_BUFFER_BYTES: usize = 256 << 10;
/// A guest that accepts none of what it is sent for this long loses the connection, whose client
/// may have left unnoticed. This is longer than a guest waits for the store or for room on the
/// disk.
const UNACKNOWLEDGED_TIMEOUT_MILLIS: u32 = 20 * 60 * 1000;

/// Opens connections to a guest's agent.
pub trait Dial: Clone + Send + Sync + 'static {
    fn agent(&self) -> impl Future<Output = io::Result<TcpStream>> + Send;
    /// A guest that dies resets no connection, so its end is watched for.
    fn ended(&self) -> impl Future<Output = ()> + Send;
}

impl Dial for Dialer {
    async fn agent(&self) -> io::Result<TcpStream> {
        let socket = self.connect(AGENT_PORT).await?;
        sockopt::set_socket_recv_buffer_size(&socket, SOCKET_BUFFER_BYTES)?;
        sockopt::set_socket_send_buffer_size(&socket, SOCKET_BUFFER_BYTES)?;
        sockopt::set_tcp_user_timeout(&socket, UNACKNOWLEDGED_TIMEOUT_MILLIS)?;
        Ok(socket)
    }

    async fn ended(&self) {
        Dialer::ended(self).await;
    }
}

/// One of the `REFUSAL_` words.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Refused(pub &'static str);

#[derive(Clone)]
pub struct Connector<D> {
    dialer: D,
    permits: Arc<Semaphore>,
}

impl<D: Dial> Connector<D> {
    pub fn new(dialer: D, max_connections: usize) -> Self {
        Self { dialer, permits: Semaphore::new(max_connections).into() }
    }

    async fn connect(self, port: u16) -> Result<GuestConnection, Refused> {
        let _permit =
            self.permits.clone().try_acquire_owned().map_err(|_| Refused(REFUSAL_BUSY))?;
        let io = TokioIo::new(self.dialer.agent().await.map_err(no_answer)?);
        let ended = async move { self.dialer.ended().await }.boxed().fuse();
        let stream = GuestConnection { io, ended, _permit };
        if port == AGENT_PORT { Ok(stream) } else { tunnel_to(port, stream).await }
    }
}

async fn tunnel_to(port: u16, stream: GuestConnection) -> Result<GuestConnection, Refused> {
    let mut request = Request::get(format!("{}?port={port}", tunnel::PATH))
        .header(header::CONNECTION, "upgrade")
        .header(header::UPGRADE, tunnel::PROTOCOL)
        .body(Body::empty())
        .map_err(no_answer)?;
    let interim_flood = too_many_interim_answers(&mut request);
    let (mut sender, connection) = http1::Builder::new()
        .max_buf_size(TUNNEL_HEAD_BYTES)
        .handshake(stream)
        .await
        .map_err(no_answer)?;
    let upgrade = async {
        let response = tokio::select! {
            response = sender.send_request(request) => response.map_err(no_answer)?,
            () = interim_flood => return Err(Refused(REFUSAL_NO_ANSWER)),
        };
        match response.status() {
            StatusCode::SWITCHING_PROTOCOLS => {
                hyper::upgrade::on(response).await.map_err(no_answer)
            }
            StatusCode::BAD_GATEWAY => Err(Refused(REFUSAL_PORT_CLOSED)),
            status => Err(no_answer(status)),
        }
    };
    // If the connection fails, so does the upgrade.
    let (upgraded, ()) = tokio::try_join!(upgrade, connection.with_upgrades().map(|_| Ok(())))?;
    let parts = upgraded.downcast::<GuestConnection>().map_err(no_answer)?;
    // An HTTP server never speaks first.
    if parts.read_buf.is_empty() { Ok(parts.io) } else { Err(Refused(REFUSAL_NO_ANSWER)) }
}

fn no_answer<E>(_: E) -> Refused {
    Refused(REFUSAL_NO_ANSWER)
}

impl<D: Dial> tower::Service<Uri> for Connector<D> {
    type Response = GuestConnection;
    type Error = Refused;
    type Future = BoxFuture<'static, Result<GuestConnection, Refused>>;

    fn poll_ready(&mut self, _: &mut Context) -> Poll<Result<(), Refused>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let connect = self.clone().connect(uri.port_u16().unwrap_or(AGENT_PORT));
        async { tokio::time::timeout(CONNECT_TIMEOUT, connect).await.map_err(no_answer)? }.boxed()
    }
}

/// A connection that counts against its guest's limit until it closes, pooled or upgraded.
pub struct GuestConnection {
    io: TokioIo<TcpStream>,
    ended: Fuse<BoxFuture<'static, ()>>,
    _permit: OwnedSemaphorePermit,
}

impl Connection for GuestConnection {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}

impl Read for GuestConnection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: ReadBufCursor,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_read(context, buffer)
    }
}

impl Write for GuestConnection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.io).poll_write(context, bytes);
        // Nothing else ends an upload that the guest has answered without reading.
        if written.is_pending()
            && (self.ended.is_terminated() || self.ended.poll_unpin(context).is_ready())
        {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        }
        written
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(context)
    }
}
