//! Accepts connections, and hands on those whose handshake succeeds. None waits for another's.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use crate::handshake_log::log_refusal;
use crate::{Credentials, Expected, Link, stats};

const HANDSHAKE_WITHIN: Duration = Duration::from_secs(10);
/// A handshake past this limit ends the oldest, so that callers who say nothing cannot keep the
/// others out.
const MAX_HANDSHAKES: usize = 4096;

type Handshake<S> = Box<dyn Fn(TcpStream) -> BoxFuture<'static, io::Result<S>> + Send + Sync>;

pub struct Listener<S = Link> {
    tcp: TcpListener,
    /// Which certificate the listener shows, as its metrics label it.
    kind: &'static str,
    handshake: Handshake<S>,
    under_way: JoinSet<(io::Result<S>, SocketAddr)>,
    oldest_first: VecDeque<AbortHandle>,
    _expiry: AbortOnDropHandle<()>,
}

impl Listener {
    pub fn for_nodes(tcp: TcpListener, credentials: &Credentials, callers: Expected) -> Self {
        let expiry = credentials.report_expiry();
        let credentials = credentials.clone();
        let accept =
            move |socket| Link::accept(socket, credentials.clone(), callers.clone()).boxed();
        Self::new(tcp, "node", Box::new(accept), expiry)
    }
}

impl<S: Send + 'static> Listener<S> {
    pub(crate) fn new(
        tcp: TcpListener,
        kind: &'static str,
        handshake: Handshake<S>,
        report_expiry: impl Future<Output = ()> + Send + 'static,
    ) -> Self {
        stats::describe_handshakes(kind);
        let _expiry = AbortOnDropHandle::new(tokio::spawn(report_expiry));

        Self {
            tcp,
            kind,
            handshake,
            under_way: JoinSet::new(),
            oldest_first: VecDeque::new(),
            _expiry,
        }
    }

    pub async fn next(&mut self) -> (S, SocketAddr) {
        loop {
            tokio::select! {
                // axum's `accept` waits out a lack of file descriptors.
                (socket, from) = axum::serve::Listener::accept(&mut self.tcp) => self.begin(socket, from),
                Some(ended) = self.under_way.join_next() => {
                    let Ok((outcome, from)) = ended else { continue };
                    stats::count_handshake(self.kind, outcome.is_ok());
                    match outcome {
                        Ok(stream) => return (stream, from),
                        Err(error) => log_refusal(from, &error),
                    }
                }
            }
        }
    }

    fn begin(&mut self, socket: TcpStream, from: SocketAddr) {
        self.oldest_first.retain(|handshake| !handshake.is_finished());
        if self.oldest_first.len() >= MAX_HANDSHAKES
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            oldest.abort();
        }
        _ = socket.set_nodelay(true);
        let handshake = timeout(HANDSHAKE_WITHIN, (self.handshake)(socket));
        let outcome = handshake.map(move |it| (it.unwrap_or_else(|late| Err(late.into())), from));
        self.oldest_first.push_back(self.under_way.spawn(outcome));
    }
}

impl<S> axum::serve::Listener for Listener<S>
where
    S: tokio::io::AsyncRead + tokio::io::AsyncWrite + Unpin + Send + 'static,
{
    type Io = S;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (S, SocketAddr) {
        self.next().await
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.tcp.local_addr()
    }
}
