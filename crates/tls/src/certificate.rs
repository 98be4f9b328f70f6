//! What a certificate says, whether or not it is trusted.

use std::time::{Duration, SystemTime};

use rustls::pki_types::{CertificateDer, UnixTime};
use webpki::{EndEntityCert, KeyUsage};

use crate::Identity;
use crate::error::system_time;

pub const DAY: Duration = Duration::from_secs(86_400);
/// A certificate is valid from this long before it was made, for a host whose clock is behind.
pub const BACKDATED: Duration = DAY;

/// Every node's certificate has this host name, so that TLS checks no address.
pub const NODE_HOST: &str = "node.forkyard.invalid";
/// Every node's certificate also has a URI, which is this scheme followed by the node's identity.
pub const NODE_SCHEME: &str = "forkyard:";

#[derive(Clone)]
pub struct CertificateInfo {
    pub identity: Identity,
    /// The certificate's SubjectPublicKeyInfo.
    pub key: Vec<u8>,
    pub expires: SystemTime,
    /// The time from when the certificate was made until it expires.
    pub validity: Duration,
}

impl CertificateInfo {
    /// Returns `None` unless the certificate is a node's.
    pub fn of(der: &CertificateDer) -> Option<Self> {
        let certificate = EndEntityCert::try_from(der).ok()?;
        let named = certificate.valid_uri_names().find_map(|uri| uri.strip_prefix(NODE_SCHEME));
        let made = beginning(der)? + BACKDATED;
        let expires = expiry(der)?;
        Some(Self {
            identity: named?.parse().ok()?,
            key: certificate.subject_public_key_info().to_vec(),
            expires,
            validity: expires.duration_since(made).unwrap_or_default(),
        })
    }
}

pub fn expiry(der: &CertificateDer) -> Option<SystemTime> {
    date_missed(der, Duration::MAX)
}

fn beginning(der: &CertificateDer) -> Option<SystemTime> {
    date_missed(der, Duration::ZERO)
}

/// webpki tells a certificate's date only when it is asked about a time on the wrong side of it.
fn date_missed(der: &CertificateDer, since_1970: Duration) -> Option<SystemTime> {
    let certificate = EndEntityCert::try_from(der).ok()?;
    let time = UnixTime::since_unix_epoch(since_1970);
    let usage = KeyUsage::server_auth();
    match certificate.verify_for_usage(&[], &[], &[], time, usage, None, None) {
        Err(
            webpki::Error::CertExpired { not_after: date, .. }
            | webpki::Error::CertNotValidYet { not_before: date, .. },
        ) => Some(system_time(date)),
        _ => None,
    }
}
