//! `ca.pem`: the CAs that a region's nodes believe, and the keys that they no longer do.
//!
//! A key is revoked, not a certificate, so that all that were ever made for it go at once. The list
//! needs no signature, since whoever can change it can change the CAs too.

use std::sync::Arc;

use pem::{EncodeConfig, LineEnding, Pem};
use rustls::RootCertStore;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;

use crate::certificate::Claims;
use crate::files::File;
use crate::{Error, Flaw};

pub const TRUST_FILE: &str = "ca.pem";

const REVOKED: &str = "REVOKED KEY";

#[derive(Clone, Default)]
pub struct Trust {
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
        let authorities = self.authorities.iter().map(|der| Pem::new("CERTIFICATE", der.to_vec()));
        let revoked = self.revoked.iter().map(|key| Pem::new(REVOKED, key.clone()));
        let blocks: Vec<_> = authorities.chain(revoked).collect();
        pem::encode_many_config(&blocks, EncodeConfig::new().set_line_ending(LineEnding::LF))
    }

    /// `None` if one of the CAs is malformed.
    pub fn judge(self) -> Option<Judge> {
        let mut roots = RootCertStore::empty();
        self.authorities.into_iter().try_for_each(|der| roots.add(der)).ok()?;
        let roots = Arc::new(roots);
        let verifier =
            WebPkiClientVerifier::builder_with_provider(roots.clone(), crate::provider());
        Some(Judge { roots, verifier: verifier.build().ok()?, revoked: self.revoked })
    }
}

pub struct Judge {
    pub roots: Arc<RootCertStore>,
    pub verifier: Arc<dyn ClientCertVerifier>,
    revoked: Vec<Vec<u8>>,
}

impl Judge {
    pub fn accept(&self, certificate: &CertificateDer) -> Result<Claims, Flaw> {
        self.verifier.verify_client_cert(certificate, &[], UnixTime::now())?;
        let claims = Claims::of(certificate).ok_or(Flaw::NotANode)?;
        if self.revoked.contains(&claims.key) { Err(Flaw::Revoked) } else { Ok(claims) }
    }
}
