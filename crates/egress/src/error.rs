//! Why a worker's egress cannot be set up.

use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use {} of `egress.roots`: {why}", path.display())]
    Roots { path: PathBuf, why: String },
    #[error("cannot set up guests' DNS")]
    Resolver(#[from] hickory_resolver::net::NetError),
    #[error("cannot make a certificate")]
    Certificate(#[from] rcgen::Error),
    #[error("cannot set up TLS")]
    Tls(#[from] rustls::Error),
}
