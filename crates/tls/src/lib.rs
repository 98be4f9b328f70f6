//! A region's certificates, and the connections that they open. `docs/tls.md` describes both.
//!
//! A node's certificate gives its role and its name, and no address, so a node can move. A [`Link`]
//! between two nodes exists only once each has accepted the other's certificate, and ends when that
//! certificate expires or is revoked.

mod authority;
mod certificate;
mod connector;
mod credentials;
mod error;
mod files;
mod handshake_log;
mod identity;
mod link;
mod listener;
mod profile;
mod renewal;
mod renewer;
mod site;
mod stats;
mod trust;

pub use authority::{Authority, DEFAULT_VALIDITY, Issued, SITE_VALIDITY};
pub use connector::Connector;
pub use credentials::{Credentials, Peer};
pub use error::{BadCertificate, Error};
pub use identity::{Expected, Identity, InvalidIdentity, Role};
pub use link::Link;
pub use listener::Listener;
pub use site::Site;

fn provider() -> std::sync::Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::aws_lc_rs::default_provider().into()
}
