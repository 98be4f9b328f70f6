use std::fmt;
use std::net::SocketAddr;
use std::num::NonZeroU64;

use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    pub listen: SocketAddr,
    /// The `host:port` of every control node.
    pub controls: Vec<String>,
    /// Any of these opens the API.
    pub api_keys: Vec<String>,
    /// Access tokens derive from it, so every gateway of a region has the same one.
    pub token_secret: String,
    /// What preview URLs end in, with a port if need be. Without it, the `Host` of each request.
    pub domain: Option<String>,
    /// The longest timeout that a request may set.
    pub max_lifetime_seconds: Option<NonZeroU64>,
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config")
            .field("listen", &self.listen)
            .field("controls", &self.controls)
            .field("domain", &self.domain)
            .field("max_lifetime_seconds", &self.max_lifetime_seconds)
            .finish_non_exhaustive()
    }
}
