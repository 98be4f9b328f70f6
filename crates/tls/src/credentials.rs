//! A node's certificate and key, with the `ca.pem` beside them and its latest renewal.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rustls::client::Resumption;
use rustls::pki_types::CertificateDer;
use rustls::version::TLS13;
use rustls::{ClientConfig, ServerConfig};
use tokio::sync::watch;

use crate::certificate::CertificateInfo;
use crate::files::{self, File};
use crate::renewer::Renewer;
use crate::trust::{Accepted, CertificateChecker, TRUST_FILE, Trust};
use crate::{BadCertificate, Error, Expected, Identity, provider, stats};

/// The longest sleep before a certificate's dates are checked again. A timer does not follow the
/// wall clock, which may be set.
pub(crate) const RECHECK_EVERY: Duration = Duration::from_secs(3600);

#[derive(Clone)]
pub struct Credentials {
    pub(crate) followed: watch::Receiver<Arc<Loaded>>,
    /// The file in which the node's renewal is kept.
    pub(crate) renewal: Option<Arc<Path>>,
}

pub(crate) struct Loaded {
    pub own: Accepted,
    /// The certificate in the node's file.
    pub original: CertificateDer<'static>,
    pub checker: CertificateChecker,
    /// Only a control node's file has the renewer's key.
    pub renewer: Option<Renewer>,
    pub client: Arc<ClientConfig>,
    pub server: Arc<ServerConfig>,
}

/// A node that has proved that it has its key, as the region's CA certified it.
#[derive(Clone)]
pub struct Peer(pub(crate) Arc<CertificateInfo>);

impl Peer {
    pub fn identity(&self) -> &Identity {
        &self.0.identity
    }
}

impl Credentials {
    pub fn expires(&self) -> SystemTime {
        self.current().own.shown.expires
    }

    /// Loads a node's files, and starts a task that reloads them when they change. Refuses a
    /// certificate that other nodes would refuse, or that is not of `role`.
    pub fn load(file: &Path, role: Expected) -> Result<Self, Error> {
        Self::follow(file, None, role)
    }

    /// Like [`Self::load`], for a node that keeps its renewal in `dir`.
    pub fn load_renewed(file: &Path, dir: &Path, role: Expected) -> Result<Self, Error> {
        let name = file.with_extension("renewed.pem");
        let renewal = absolute(&dir.join(name.file_name().unwrap_or_default()));
        Self::follow(file, Some(renewal.into()), role)
    }

    fn follow(file: &Path, renewal: Option<Arc<Path>>, role: Expected) -> Result<Self, Error> {
        let file = absolute(file);
        let kept = renewal.clone();
        let read = move || {
            let renewal = kept.as_deref().and_then(|it| File::read(it).ok()).unwrap_or_default();
            Ok([File::read(&file)?, File::read(&file.with_file_name(TRUST_FILE))?, renewal])
        };
        let followed = files::follow(read, move |files| Loaded::from(files, &role))?;
        Ok(Self { followed, renewal })
    }

    pub fn identity(&self) -> Identity {
        self.current().own.shown.identity.clone()
    }

    pub(crate) fn current(&self) -> Arc<Loaded> {
        self.followed.borrow().clone()
    }

    /// Keeps a metric of the expiry, and warns when it is near. A listener does that by itself.
    pub fn report_expiry(&self) -> impl Future<Output = ()> + use<> {
        stats::report_expiry("node", self.followed.clone(), |loaded| loaded.own.shown.expires)
    }

    /// Checks a peer's chain. Returns the peer, and a future that resolves once its certificate is
    /// no longer accepted.
    pub(crate) fn admit(
        &self,
        chain: Vec<CertificateDer<'static>>,
        expected: &Expected,
    ) -> Result<(Peer, impl Future<Output = BadCertificate> + use<>), BadCertificate> {
        let mut followed = self.followed.clone();
        let loaded = followed.borrow_and_update().clone();
        let Accepted { shown, original } = accept(&loaded.checker, &chain, expected)?;
        let invalidated = async move {
            loop {
                let left = shown.expires.duration_since(SystemTime::now()).unwrap_or_default();
                tokio::select! {
                    Ok(()) = followed.changed() => {}
                    () = tokio::time::sleep(left.min(RECHECK_EVERY) + Duration::from_secs(1)) => {}
                }
                let loaded = followed.borrow_and_update().clone();
                if let Err(flaw) = loaded.checker.accept(&chain) {
                    return flaw;
                }
            }
        };
        Ok((Peer(original.into()), invalidated))
    }
}

fn absolute(path: &Path) -> PathBuf {
    std::path::absolute(path).unwrap_or(path.to_owned())
}

fn accept(
    checker: &CertificateChecker,
    chain: &[CertificateDer],
    expected: &Expected,
) -> Result<Accepted, BadCertificate> {
    let accepted = checker.accept(chain)?;
    match expected.admits(&accepted.shown.identity) {
        true => Ok(accepted),
        false => Err(BadCertificate::OtherNode {
            found: accepted.shown.identity,
            expected: expected.clone(),
        }),
    }
}

/// Chooses the chain that this node shows. The saved renewal is used only if it is of this very
/// certificate and still good, so a file that an operator has replaced takes effect at once. A
/// control node can renew itself here, and so can start with an empty folder at any time.
fn chain_to_show(
    original: &CertificateDer<'static>,
    kept: &File,
    renewer: Option<&Renewer>,
    checker: &CertificateChecker,
) -> Vec<CertificateDer<'static>> {
    let kept = kept.certificates().ok().filter(|chain| chain.get(1) == Some(original));
    let renewed_now = std::iter::once_with(|| {
        let renewed = renewer?.renew(&checker.accept_original(original).ok()?).ok()?;
        Some(vec![renewed, original.clone()])
    });
    let mut choices = [kept, Some(vec![original.clone()])].into_iter().chain(renewed_now).flatten();
    choices.find(|chain| checker.accept(chain).is_ok()).unwrap_or_else(|| vec![original.clone()])
}

impl Loaded {
    fn from([node, trust, renewal]: &[File; 3], role: &Expected) -> Result<Self, Error> {
        let checker = Trust::read(trust)?.checker().ok_or_else(|| trust.lacks("CA"))?;
        let original = node.certificates()?.swap_remove(0);
        let key = node.key()?;
        let renewer = Renewer::in_file(node)?;
        let chain = chain_to_show(&original, renewal, renewer.as_ref(), &checker);
        let own = accept(&checker, &chain, role)
            .map_err(|flaw| Error::Flawed { file: node.path.clone(), flaw })?;
        let unsuited = |source| Error::Key { file: node.path.clone(), source };
        let mut client = ClientConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])?
            .with_root_certificates(checker.roots.clone())
            .with_client_auth_cert(chain.clone(), key.clone_key())
            .map_err(unsuited)?;
        let mut server = ServerConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(checker.verifier.clone())
            .with_single_cert(chain, key)
            .map_err(unsuited)?;
        // All nodes have one host name, so a ticket would mostly be offered to the wrong one.
        client.resumption = Resumption::disabled();
        server.send_tls13_tickets = 0;
        Ok(Self { own, original, checker, renewer, client: client.into(), server: server.into() })
    }
}
