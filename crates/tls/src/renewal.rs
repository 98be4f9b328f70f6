//! How a node renews its own certificate.
//!
//! A renewal is for the key and the identity that the node has, and is shown together with the
//! certificate in the node's file. That file is never written: the renewal goes to the node's own
//! folder, from which it is loaded like any other change. A renewal contains nothing secret.

use std::convert::Infallible;
use std::path::Path;
use std::time::{Duration, SystemTime};

use forkyard_model::error_chain;
use rustls::pki_types::CertificateDer;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::certificate::CertificateInfo;
use crate::credentials::{Loaded, RECHECK_EVERY};
use crate::files::{self, PRIVATE};
use crate::{Credentials, Error, Peer, Role};

/// The shortest wait after an attempt to renew. It is longer than a node takes to load what it has
/// saved.
const MIN_RETRY_DELAY: Duration = Duration::from_secs(3);

impl Credentials {
    /// Whether the node's files have what renewal needs, which those of the first release lack.
    pub fn is_renewable(&self) -> bool {
        let loaded = self.current();
        let needs_key = loaded.own.shown.identity.role == Role::Control;
        loaded.checker.has_renewer && (loaded.renewer.is_some() || !needs_key)
    }

    /// A control node's answer to a peer that asks to be renewed, in DER.
    pub fn renewal_for(&self, peer: &Peer) -> Result<Vec<u8>, Error> {
        self.current().renew(&peer.0)
    }

    /// A control node's renewal of itself.
    pub fn own_renewal(&self) -> Result<Vec<u8>, Error> {
        let loaded = self.current();
        loaded.renew(&loaded.own.original)
    }

    /// Gets a renewal from `ask` whenever one is due, and saves it.
    pub async fn keep_renewed<F>(mut self, ask: impl Fn() -> F) -> Infallible
    where
        F: Future<Output = Result<Vec<u8>, String>>,
    {
        let Some(file) = self.renewal.clone() else { return std::future::pending().await };
        loop {
            let loaded = self.followed.borrow_and_update().clone();
            let until = |time: SystemTime| time.duration_since(SystemTime::now()).ok();
            let rest = match until(due(&loaded.own.shown)) {
                _ if !self.is_renewable() => RECHECK_EVERY,
                Some(wait) => wait,
                None => {
                    let file = file.clone();
                    let current = loaded.clone();
                    let renew = async {
                        let renewed = ask().await?;
                        let saved = spawn_blocking(move || current.save(renewed.into(), &file));
                        saved
                            .await
                            .map_err(|error| error.to_string())?
                            .map_err(|error| error_chain(&error))
                    };
                    match renew.await {
                        Ok(()) => tracing::info!("renewed this node's certificate"),
                        Err(error) => tracing::warn!(error, "cannot renew this node's certificate"),
                    }
                    until(loaded.own.shown.expires)
                        .map_or(RECHECK_EVERY, |left| MIN_RETRY_DELAY.max(left / 10))
                }
            };
            if let Ok(Err(_)) = timeout(rest.min(RECHECK_EVERY), self.followed.changed()).await {
                return std::future::pending().await;
            }
        }
    }
}

impl Loaded {
    fn renew(&self, original: &CertificateInfo) -> Result<Vec<u8>, Error> {
        let renewer = self.renewer.as_ref().filter(|_| self.checker.has_renewer);
        Ok(renewer.ok_or(Error::NoRenewer)?.renew(original)?.to_vec())
    }

    fn save(&self, renewed: CertificateDer<'static>, file: &Path) -> Result<(), Error> {
        let chain = [renewed, self.original.clone()];
        self.checker.accept(&chain).map_err(Error::Renewal)?;
        files::make_folder(file.parent().unwrap_or(file))?;
        files::write(file, &files::encode(chain.iter().map(files::block)), PRIVATE)
    }
}

/// A certificate is due when between a half and a third of its validity is left. Its key picks the
/// point, so that the certificates of nodes that were made together drift apart.
fn due(certificate: &CertificateInfo) -> SystemTime {
    let jitter =
        f64::from(certificate.key.last().copied().unwrap_or_default()) / f64::from(u8::MAX);
    certificate.expires - certificate.validity.mul_f64((2.0 + jitter) / 6.0)
}

#[test]
fn a_year_is_renewed_with_four_to_six_months_left() {
    let validity = crate::DEFAULT_VALIDITY;
    let expires = SystemTime::now();
    let days_left = |jitter| {
        let identity = "worker-1".parse().unwrap();
        let due = due(&CertificateInfo { identity, key: vec![jitter], expires, validity });
        expires.duration_since(due).unwrap().as_secs() / 86_400
    };
    assert_eq!([0, 128, 255].map(days_left), [121, 152, 182]);
}
