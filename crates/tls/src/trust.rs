//! `ca.pem`: the CAs that a region's nodes trust, and the keys that are revoked.
//!
//! A key is revoked, not a certificate, so that all the certificates ever made for it go at once.
//! The list needs no signature, since whoever can change it can change the CAs too.

use std::sync::Arc;
use std::time::UNIX_EPOCH;

use pem::Pem;
use rustls::RootCertStore;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;

use crate::certificate::{self, CertificateInfo};
use crate::files::{self, File};
use crate::renewer::Renewer;
use crate::{BadCertificate, Error};

pub const TRUST_FILE: &str = "ca.pem";

const REVOKED: &str = "REVOKED KEY";

#[derive(Clone, Default)]
pub struct Trust {
    /// The region's own CAs, and their renewers.
    pub authorities: Vec<CertificateDer<'static>>,
    pub revoked: Vec<Vec<u8>>,
}

impl Trust {
    pub fn read(file: &File) -> Result<Self, Error> {
        let blocks = pem::parse_many(&file.bytes).map_err(|_| file.lacks("certificate"))?;
        let revoked = blocks.into_iter().filter(|block| block.tag() == REVOKED);
        let revoked = revoked.map(Pem::into_contents).collect();
        Ok(Self { authorities: file.certificates()?, revoked })
    }

    pub fn encode(&self) -> String {
        let revoked = self.revoked.iter().map(|key| Pem::new(REVOKED, key.clone()));
        files::encode(self.authorities.iter().map(files::block).chain(revoked))
    }

    /// Returns `None` if one of the CAs is malformed, or if all are renewers.
    pub fn checker(self) -> Option<CertificateChecker> {
        let mut own = self.authorities.clone();
        own.retain(|der| !Renewer::is_certificate_of_one(der));
        let has_renewer = own.len() < self.authorities.len();
        let (roots, verifier) = verifier_for(self.authorities)?;
        Some(CertificateChecker {
            roots,
            verifier,
            has_renewer,
            own: verifier_for(own)?.1,
            revoked: self.revoked,
        })
    }
}

type Verifier = Arc<dyn ClientCertVerifier>;

fn verifier_for(authorities: Vec<CertificateDer>) -> Option<(Arc<RootCertStore>, Verifier)> {
    let mut roots = RootCertStore::empty();
    authorities.into_iter().try_for_each(|der| roots.add(der)).ok()?;
    let roots = Arc::new(roots);
    let verifier = WebPkiClientVerifier::builder_with_provider(roots.clone(), crate::provider());
    Some((roots, verifier.build().ok()?))
}

pub struct CertificateChecker {
    pub roots: Arc<RootCertStore>,
    /// This verifier trusts the renewers too, so a handshake alone does not make a peer a node.
    pub verifier: Verifier,
    pub has_renewer: bool,
    /// This verifier trusts only the region's own CAs.
    own: Verifier,
    revoked: Vec<Vec<u8>>,
}

pub struct Accepted {
    pub shown: CertificateInfo,
    /// The certificate that the region's own CA signed. It is the same as `shown`, unless that is a
    /// renewal.
    pub original: CertificateInfo,
}

impl CertificateChecker {
    /// `chain` is a certificate from the region's own CA, or a renewal followed by one.
    pub fn accept(&self, chain: &[CertificateDer]) -> Result<Accepted, BadCertificate> {
        let (first, rest) = chain.split_first().ok_or(BadCertificate::NotANode)?;
        let verify = |by: &Verifier| by.verify_client_cert(first, &[], UnixTime::now());
        let original = match (verify(&self.own).map_err(BadCertificate::from), rest.first()) {
            (Ok(_), _) => self.unrevoked(first)?,
            (Err(BadCertificate::OtherAuthority), Some(second)) => {
                verify(&self.verifier)?;
                self.accept_original(second)?
            }
            (Err(flaw), _) => return Err(flaw),
        };
        let shown = CertificateInfo::of(first).ok_or(BadCertificate::NotANode)?;
        match (&shown.identity, &shown.key) == (&original.identity, &original.key) {
            true => Ok(Accepted { shown, original }),
            false => Err(BadCertificate::NotARenewal),
        }
    }

    /// Accepts a certificate from the region's own CA even after it has expired.
    pub fn accept_original(
        &self,
        certificate: &CertificateDer,
    ) -> Result<CertificateInfo, BadCertificate> {
        let expires = certificate::expiry(certificate).ok_or(BadCertificate::NotANode)?;
        let last_second = expires.duration_since(UNIX_EPOCH).unwrap_or_default();
        self.own.verify_client_cert(certificate, &[], UnixTime::since_unix_epoch(last_second))?;
        self.unrevoked(certificate)
    }

    fn unrevoked(&self, certificate: &CertificateDer) -> Result<CertificateInfo, BadCertificate> {
        let info = CertificateInfo::of(certificate).ok_or(BadCertificate::NotANode)?;
        if self.revoked.contains(&info.key) { Err(BadCertificate::Revoked) } else { Ok(info) }
    }
}
