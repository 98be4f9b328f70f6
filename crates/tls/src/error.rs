use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use humantime::format_rfc3339_seconds as date;
use rustls::CertificateError;
use rustls::pki_types::UnixTime;

use crate::{Expected, Identity};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {}", file.display())]
    Read { file: PathBuf, source: io::Error },
    #[error("cannot write {}", file.display())]
    Write { file: PathBuf, source: io::Error },
    #[error("{} holds no usable {what} in PEM", file.display())]
    Lacks { file: PathBuf, what: &'static str },
    #[error("the certificate in {} {flaw}", file.display())]
    Flawed { file: PathBuf, flaw: BadCertificate },
    #[error("the key in {} does not suit its certificate", file.display())]
    Key { file: PathBuf, source: rustls::Error },
    #[error("{} has no ca.key; give the folder in which the region's CA was made", .0.display())]
    NoAuthority(PathBuf),
    #[error("{0} has no certificate here; `forkyard certs ls` lists those that have")]
    UnknownNode(String),
    #[error("{0} cannot be added, since that name is taken; choose another")]
    NameTaken(Identity),
    #[error("{0:?} is not a host name or an IP address")]
    Host(String),
    #[error("{0} still has a certificate from an earlier CA; run `forkyard certs renew` first")]
    NotRenewed(Identity),
    #[error(
        "this control node has no key to renew certificates with; run `forkyard certs renew`, and \
         copy its file and ca.pem to each node"
    )]
    NoRenewer,
    #[error("the renewed certificate {0}")]
    Renewal(BadCertificate),
    #[error("cannot make a certificate")]
    Make(#[from] rcgen::Error),
    #[error("cannot set up TLS")]
    SetUp(#[from] rustls::Error),
}

impl Error {
    pub(crate) fn lacks(file: &Path, what: &'static str) -> Self {
        Self::Lacks { file: file.to_owned(), what }
    }
}

/// Why a certificate is not accepted. Its text completes "the certificate ...".
#[derive(Debug, thiserror::Error)]
pub enum BadCertificate {
    #[error("is from another CA than those in this node's ca.pem")]
    OtherAuthority,
    #[error("expired at {}; renew it with `forkyard certs renew`", date(*.0))]
    Expired(SystemTime),
    #[error("is not valid until {}; check the clocks", date(*.0))]
    Early(SystemTime),
    #[error("has been revoked")]
    Revoked,
    #[error("is not a node's; make one with `forkyard certs add`")]
    NotANode,
    #[error("is not a renewal of the one that comes with it")]
    NotARenewal,
    #[error("is that of {found}, not of {expected}")]
    OtherNode { found: Identity, expected: Expected },
    #[error("is not valid: {0}")]
    Other(rustls::Error),
}

pub(crate) fn system_time(time: UnixTime) -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(time.as_secs())
}

impl From<rustls::Error> for BadCertificate {
    fn from(error: rustls::Error) -> Self {
        use CertificateError::*;
        let rustls::Error::InvalidCertificate(fault) = &error else { return Self::Other(error) };
        match fault {
            UnknownIssuer | BadSignature => Self::OtherAuthority,
            ExpiredContext { not_after, .. } => Self::Expired(system_time(*not_after)),
            NotValidYetContext { not_before, .. } => Self::Early(system_time(*not_before)),
            NotValidForNameContext { .. } | InvalidPurposeContext { .. } => Self::NotANode,
            _ => Self::Other(error),
        }
    }
}
