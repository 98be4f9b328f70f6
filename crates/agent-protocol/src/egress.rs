//! What a guest knows of its way to the internet.

use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

/// No device has this address. It is off the link, so queries follow the default route, to the
/// worker.
pub const RESOLVER_IP: Ipv4Addr = Ipv4Addr::new(10, 255, 255, 53);

/// The certificate authority of the proxy that adds headers.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Authority {
    /// The fingerprint of the authority's key. Workers' certificates for one key differ in their
    /// signatures, and any will do.
    pub fingerprint: String,
    pub pem: String,
}
