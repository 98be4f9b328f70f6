//! A TCP connection, to a guest or to a server.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::BytesMut;
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf, copy_bidirectional_with_sizes};
use tokio::net::TcpStream;

/// Without this limit, a peer that does not read would have the host buffer megabytes for each
/// connection.
const MAX_UNSENT_BYTES: u32 = 128 << 10;
const BUFFER_BYTES: usize = 32 << 10;

/// A connection that ends with a reset unless it has been shut down, even if the worker is killed.
/// So queued bytes are not sent after a policy has forbidden them, and nobody takes half a stream
/// for the whole.
pub struct Connection {
    stream: TcpStream,
    /// Bytes that have been read from the stream, and not yet given to this connection's reader.
    ahead: BytesMut,
}

impl Connection {
    pub fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_zero_linger()?;
        stream.set_nodelay(true)?;
        SockRef::from(&stream).set_tcp_notsent_lowat(MAX_UNSENT_BYTES)?;
        Ok(Self { stream, ahead: BytesMut::new() })
    }

    pub fn ahead(&self) -> &[u8] {
        &self.ahead
    }

    /// Reads more bytes into [`Connection::ahead`], and returns false if the stream has ended. This
    /// is safe to cancel.
    pub async fn read_ahead(&mut self) -> io::Result<bool> {
        self.ahead.reserve(2048);
        Ok(self.stream.read_buf(&mut self.ahead).await? > 0)
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        if self.ahead.is_empty() {
            return Pin::new(&mut self.stream).poll_read(context, buffer);
        }
        let length = self.ahead.len().min(buffer.remaining());
        buffer.put_slice(&self.ahead.split_to(length));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        SockRef::from(&self.stream).set_linger(None)?;
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

pub async fn splice(guest: &mut impl Stream, server: &mut impl Stream) -> io::Result<()> {
    copy_bidirectional_with_sizes(guest, server, BUFFER_BYTES, BUFFER_BYTES).await.map(drop)
}

pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Stream for T {}
