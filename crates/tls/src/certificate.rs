//! What a certificate says, whether or not it is to be believed.

use std::time::{Duration, SystemTime};

use rustls::pki_types::{CertificateDer, UnixTime};
use webpki::{EndEntityCert, KeyUsage};

use crate::Identity;
use crate::error::system_time;

/// Every node's certificate has this host name, so that TLS checks no address.
pub const NODE_HOST: &str = "node.forkyard.invalid";
/// And a URI, of this and its identity.
pub const NODE_SCHEME: &str = "forkyard:";

pub struct Claims {
    pub identity: Identity,
    /// Its SubjectPublicKeyInfo.
    pub key: Vec<u8>,
    pub expires: SystemTime,
}

impl Claims {
    /// `None` unless it is a node's.
    pub fn of(der: &CertificateDer) -> Option<Self> {
        let certificate = EndEntityCert::try_from(der).ok()?;
        let named = certificate.valid_uri_names().find_map(|uri| uri.strip_prefix(NODE_SCHEME));
        Some(Self {
            identity: named?.parse().ok()?,
            key: certificate.subject_public_key_info().to_vec(),
            expires: expiry(der)?,
        })
    }
}

/// webpki tells the date only of a certificate that is past it.
pub fn expiry(der: &CertificateDer) -> Option<SystemTime> {
    let (certificate, never) = (EndEntityCert::try_from(der).ok()?, Duration::MAX);
    let (time, usage) = (UnixTime::since_unix_epoch(never), KeyUsage::server_auth());
    match certificate.verify_for_usage(&[], &[], &[], time, usage, None, None) {
        Err(webpki::Error::CertExpired { not_after, .. }) => Some(system_time(not_after)),
        _ => None,
    }
}
