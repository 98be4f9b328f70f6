//! Stands between a guest and a server whose domain has a header rule, with TLS to each.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use rustls::client::Resumption;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::server::NoServerSessionStorage;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::time::timeout;
use tokio_rustls::{TlsAcceptor, TlsConnector, client, server};

use crate::Error;
use crate::authority::Authority;
use crate::connection::Stream;

const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(30);
const PROTOCOL: &[u8] = b"http/1.1";

pub fn provider() -> Arc<CryptoProvider> {
    aws_lc_rs::default_provider().into()
}

pub struct Interceptor {
    pub authority: Authority,
    connector: TlsConnector,
}

impl Interceptor {
    pub fn new(authority: Authority, more_roots: &[PathBuf]) -> Result<Self, Error> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        for path in more_roots {
            let unusable = |why: String| Error::Roots { path: path.clone(), why };
            if path.is_relative() {
                return Err(unusable("give its whole path, from the root".into()));
            }
            let found = CertificateDer::pem_file_iter(path).and_then(Iterator::collect);
            let found: Vec<_> = found.map_err(|error| unusable(error.to_string()))?;
            if !matches!(roots.add_parsable_certificates(found), (1.., 0)) {
                return Err(unusable("it must hold certificates in PEM, all of them sound".into()));
            }
        }
        let config = ClientConfig::builder_with_provider(provider());
        let config = config.with_safe_default_protocol_versions()?;
        let mut config = config.with_root_certificates(roots).with_no_client_auth();
        config.alpn_protocols = vec![PROTOCOL.into()];
        // With resumption, one sandbox could resume another's TLS session.
        config.resumption = Resumption::disabled();
        Ok(Self { authority, connector: Arc::new(config).into() })
    }

    /// Makes both TLS handshakes. The guest's side is opened even if the server cannot prove that
    /// it is `name`, so that the guest can be told.
    pub async fn open<G: Stream, S: Stream>(
        &self,
        guest: G,
        server: S,
        name: &str,
    ) -> io::Result<(server::TlsStream<G>, io::Result<client::TlsStream<S>>)> {
        let acceptor = self.acceptor_for(name).map_err(io::Error::other)?;
        let name = ServerName::try_from(name.to_owned()).map_err(io::Error::other)?;
        let both =
            async { tokio::join!(acceptor.accept(guest), self.connector.connect(name, server)) };
        let (guest, server) = timeout(HANDSHAKE_DEADLINE, both).await?;
        Ok((guest?, server))
    }

    fn acceptor_for(&self, name: &str) -> Result<TlsAcceptor, Error> {
        let (certificate, key) = self.authority.issue_for(name)?;
        let config = ServerConfig::builder_with_provider(provider());
        let config = config.with_safe_default_protocol_versions()?.with_no_client_auth();
        let mut config = config.with_single_cert(vec![certificate], key)?;
        config.alpn_protocols = vec![PROTOCOL.into()];
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(Arc::new(config).into())
    }
}
