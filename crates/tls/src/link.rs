//! A connection between two nodes, each of which has accepted the other.
//!
//! Under TLS 1.3 a client finishes its handshake before the server has checked it. So the server
//! first sends its verdict: a length in one byte, and then the reason for a refusal, which is empty
//! if it accepts. A refusal is then a failure to connect, with its cause, and no request has been
//! sent.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures::FutureExt;
use futures::future::BoxFuture;
use hyper_util::client::legacy::connect::{Connected, Connection};
use rustls::AlertDescription;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use crate::certificate::NODE_HOST;
use crate::{BadCertificate, Credentials, Expected, Identity, Peer};

pub struct Link {
    stream: TlsStream<TcpStream>,
    peer: Peer,
    /// Resolves when the peer's certificate expires or is revoked, and is `None` after that.
    invalidated: Option<BoxFuture<'static, BadCertificate>>,
}

impl Link {
    /// If the nodes do not accept each other, the error is of the kind `PermissionDenied`.
    pub(crate) async fn connect(
        socket: TcpStream,
        credentials: &Credentials,
        expected: &Expected,
    ) -> io::Result<Self> {
        let tls = TlsConnector::from(credentials.current().client.clone());
        let host = NODE_HOST.try_into().map_err(io::Error::other)?;
        let mut stream = tls.connect(host, socket).await.map_err(explain)?.into();
        let (peer, invalidated) =
            check_peer(&stream, credentials, expected).map_err(peer_refused)?;
        let mut refusal = vec![0; stream.read_u8().await.map_err(explain)?.into()];
        stream.read_exact(&mut refusal).await?;
        if !refusal.is_empty() {
            let refusal = refusal.escape_ascii();
            return Err(denied(format!("the peer says that this node's certificate {refusal}")));
        }
        Ok(Self { stream, peer, invalidated: Some(invalidated) })
    }

    pub(crate) async fn accept(
        socket: TcpStream,
        credentials: Credentials,
        expected: Expected,
    ) -> io::Result<Self> {
        let tls = TlsAcceptor::from(credentials.current().server.clone());
        let mut stream = tls.accept(socket).await.map_err(explain)?.into();
        let checked = check_peer(&stream, &credentials, &expected);
        let refusal = checked.as_ref().err().map(BadCertificate::to_string).unwrap_or_default();
        let length = u8::try_from(refusal.len()).unwrap_or(u8::MAX);
        stream.write_all(&[&[length], &refusal.as_bytes()[..length.into()]].concat()).await?;
        stream.flush().await?;
        let (peer, invalidated) = checked.map_err(peer_refused)?;
        Ok(Self { stream, peer, invalidated: Some(invalidated) })
    }

    pub fn peer(&self) -> &Identity {
        self.peer.identity()
    }

    /// The peer, with what a renewal of its certificate needs.
    pub fn certified_peer(&self) -> &Peer {
        &self.peer
    }
}

fn check_peer(
    stream: &TlsStream<TcpStream>,
    credentials: &Credentials,
    expected: &Expected,
) -> Result<(Peer, BoxFuture<'static, BadCertificate>), BadCertificate> {
    let shown = stream.get_ref().1.peer_certificates().unwrap_or_default();
    let (peer, invalidated) = credentials.admit(shown.to_vec(), expected)?;
    Ok((peer, invalidated.boxed()))
}

fn denied(why: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, why.into())
}

fn peer_refused(flaw: BadCertificate) -> io::Error {
    denied(format!("the peer's certificate {flaw}"))
}

/// Puts what TLS says into an operator's words.
fn explain(error: io::Error) -> io::Error {
    use AlertDescription::{CertificateExpired, DecryptError, UnknownCA};
    use rustls::Error::*;
    match error.get_ref().and_then(|cause| cause.downcast_ref::<rustls::Error>()) {
        None => error,
        Some(fault @ InvalidCertificate(_)) => peer_refused(fault.clone().into()),
        Some(NoCertificatesPresented) => denied("the peer showed no certificate"),
        Some(InvalidMessage(_)) => denied("the peer does not speak TLS, so it is not a node"),
        Some(AlertReceived(UnknownCA | DecryptError)) => {
            denied("this node's certificate is from another CA than those in the peer's ca.pem")
        }
        Some(AlertReceived(CertificateExpired)) => {
            denied("by the peer's clock, this node's certificate has expired or is not valid yet")
        }
        Some(other) => denied(format!("TLS failed: {other}")),
    }
}

impl AsyncRead for Link {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        match self.invalidated.as_mut().map(|invalidated| invalidated.poll_unpin(context)) {
            Some(Poll::Pending) => Pin::new(&mut self.stream).poll_read(context, buffer),
            Some(Poll::Ready(flaw)) => {
                self.invalidated = None;
                let error = peer_refused(flaw);
                tracing::warn!(peer = %self.peer(), %error, "closed a connection");
                Poll::Ready(Err(error))
            }
            None => Poll::Ready(Err(io::ErrorKind::NotConnected.into())),
        }
    }
}

impl AsyncWrite for Link {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        slices: &[io::IoSlice],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

impl Connection for Link {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}
