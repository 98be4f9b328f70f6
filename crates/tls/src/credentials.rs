//! A node's certificate and key, with the `ca.pem` beside them.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rustls::client::Resumption;
use rustls::pki_types::CertificateDer;
use rustls::version::TLS13;
use rustls::{ClientConfig, ServerConfig};
use tokio::sync::watch;

use crate::certificate::Claims;
use crate::files::{self, File};
use crate::trust::{Judge, TRUST_FILE, Trust};
use crate::{Error, Expected, Flaw, Identity, provider};

/// A timer does not follow the wall clock, which may be set.
const JUDGE_EVERY: Duration = Duration::from_secs(3600);

#[derive(Clone)]
pub struct Credentials(watch::Receiver<Arc<Loaded>>);

pub(crate) struct Loaded {
    own: Claims,
    judge: Judge,
    pub client: Arc<ClientConfig>,
    pub server: Arc<ServerConfig>,
}

impl Credentials {
    pub fn expires(&self) -> SystemTime {
        self.current().own.expires
    }

    /// Refuses a certificate that other nodes would, or that is not `role`'s. From here on a task
    /// follows the files.
    pub fn load(file: &Path, role: Expected) -> Result<Self, Error> {
        let file = std::path::absolute(file).unwrap_or(file.to_owned());
        let trust = file.with_file_name(TRUST_FILE);
        files::follow([file, trust], move |files| Loaded::from(files, &role)).map(Self)
    }

    pub fn identity(&self) -> Identity {
        self.current().own.identity.clone()
    }

    pub(crate) fn current(&self) -> Arc<Loaded> {
        self.0.borrow().clone()
    }

    /// Keeps a metric of the expiry, and warns when it is near. A listener does that by itself.
    pub fn report_expiry(&self) -> impl Future<Output = ()> + use<> {
        files::report_expiry("node", self.0.clone(), |loaded| loaded.own.expires)
    }

    /// Who a peer is, and a future that resolves once its certificate is no longer accepted.
    pub(crate) fn admit(
        &self,
        certificate: CertificateDer<'static>,
        expected: &Expected,
    ) -> Result<(Identity, impl Future<Output = Flaw> + use<>), Flaw> {
        let mut followed = self.0.clone();
        let loaded = followed.borrow_and_update().clone();
        let Claims { identity, expires, .. } = accept(&loaded.judge, &certificate, expected)?;
        let lapse = async move {
            loop {
                let left = expires.duration_since(SystemTime::now()).unwrap_or_default();
                tokio::select! {
                    Ok(()) = followed.changed() => {}
                    () = tokio::time::sleep(left.min(JUDGE_EVERY) + Duration::from_secs(1)) => {}
                }
                let loaded = followed.borrow_and_update().clone();
                if let Err(flaw) = loaded.judge.accept(&certificate) {
                    return flaw;
                }
            }
        };
        Ok((identity, lapse))
    }
}

fn accept(judge: &Judge, der: &CertificateDer, expected: &Expected) -> Result<Claims, Flaw> {
    let claims = judge.accept(der)?;
    match expected.admits(&claims.identity) {
        true => Ok(claims),
        false => Err(Flaw::OtherNode { found: claims.identity, expected: expected.clone() }),
    }
}

impl Loaded {
    fn from([node, trust]: &[File; 2], role: &Expected) -> Result<Self, Error> {
        let judge = Trust::read(trust)?.judge().ok_or_else(|| trust.lacks("CA"))?;
        let (chain, key) = (node.certificates()?, node.key()?);
        let own = accept(&judge, &chain[0], role)
            .map_err(|flaw| Error::Flawed { file: node.path.clone(), flaw })?;
        let unsuited = |source| Error::Key { file: node.path.clone(), source };
        let mut client = ClientConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])?
            .with_root_certificates(judge.roots.clone())
            .with_client_auth_cert(chain.clone(), key.clone_key())
            .map_err(unsuited)?;
        let mut server = ServerConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(judge.verifier.clone())
            .with_single_cert(chain, key)
            .map_err(unsuited)?;
        // All nodes have one host name, so a ticket would mostly be offered to the wrong one.
        (client.resumption, server.send_tls13_tickets) = (Resumption::disabled(), 0);
        Ok(Self { own, judge, client: client.into(), server: server.into() })
    }
}
