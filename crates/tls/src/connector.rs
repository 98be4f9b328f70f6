//! Opens links for an HTTP or gRPC client.

use std::error::Error;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use hyper::Uri;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioIo;

use crate::handshake_log::log_refusal;
use crate::{Credentials, Expected, Link};

/// A command may be silent for hours, so only TCP's probes can tell that its worker has vanished.
const PROBE_EVERY: Duration = Duration::from_secs(5);
const PROBES: u32 = 4;

/// Connects to other nodes. Its URIs have the scheme `http`, since that is what the client speaks
/// on the link.
#[derive(Clone)]
pub struct Connector {
    tcp: HttpConnector,
    credentials: Credentials,
    expected: Expected,
}

impl Connector {
    /// The peer's host has `within` to answer. A peer that is there but stalled is waited for.
    pub fn new(credentials: &Credentials, expected: Expected, within: Duration) -> Self {
        let mut tcp = HttpConnector::new();
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(within));
        tcp.set_keepalive(Some(PROBE_EVERY));
        tcp.set_keepalive_interval(Some(PROBE_EVERY));
        tcp.set_keepalive_retries(Some(PROBES));
        Self { tcp, credentials: credentials.clone(), expected }
    }
}

impl tower::Service<Uri> for Connector {
    type Response = TokioIo<Link>;
    type Error = Box<dyn Error + Send + Sync>;
    type Future = BoxFuture<'static, Result<TokioIo<Link>, Self::Error>>;

    fn poll_ready(&mut self, context: &mut Context) -> Poll<Result<(), Self::Error>> {
        self.tcp.poll_ready(context).map_err(Into::into)
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let socket = self.tcp.call(uri.clone());
        let credentials = self.credentials.clone();
        let expected = self.expected.clone();
        async move {
            let link = Link::connect(socket.await?.into_inner(), &credentials, &expected).await;
            let address = uri.authority().map_or("", |address| address.as_str());
            Ok(TokioIo::new(link.inspect_err(|error| log_refusal(address, error))?))
        }
        .boxed()
    }
}
