//! The certificate that a gateway shows to its clients, from any CA.

use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use futures::FutureExt;
use rustls::ServerConfig;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use crate::files::{self, File};
use crate::{Error, Listener, certificate, provider, stats};

pub struct Site(watch::Receiver<Arc<Loaded>>);

struct Loaded {
    tls: TlsAcceptor,
    expires: SystemTime,
}

impl Site {
    /// Loads a certificate chain and its key, which may be one file, and starts a task that reloads
    /// them when they change.
    pub fn load(chain: &Path, key: &Path) -> Result<Self, Error> {
        let chain = chain.to_owned();
        let key = key.to_owned();
        files::follow(move || Ok([File::read(&chain)?, File::read(&key)?]), load).map(Self)
    }

    /// Accepts TLS connections, and offers HTTP/2 and HTTP/1.1.
    pub fn listen(self, tcp: TcpListener) -> Listener<TlsStream<TcpStream>> {
        let expiry = stats::report_expiry("site", self.0.clone(), |loaded| loaded.expires);
        let accept = move |socket| self.0.borrow().tls.accept(socket).boxed();
        Listener::new(tcp, "site", Box::new(accept), expiry)
    }
}

fn load([chain, key]: &[File; 2]) -> Result<Loaded, Error> {
    let certificates = chain.certificates()?;
    let expires =
        certificate::expiry(&certificates[0]).ok_or_else(|| chain.lacks("certificate"))?;
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(certificates, key.key()?)
        .map_err(|source| Error::Key { file: key.path.clone(), source })?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Loaded { tls: Arc::new(config).into(), expires })
}
