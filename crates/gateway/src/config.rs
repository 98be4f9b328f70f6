//! A gateway's config file, and the checks of its values.

use std::fmt;
use std::net::SocketAddr;
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::time::Duration;

use forkyard_rpc::control::MAX_PATIENCE;
use forkyard_store::Location;
use forkyard_tls::Site;
use http::uri::Authority;
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::keyring::Keyring;
use crate::tokens::TokenKey;

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    pub listen: SocketAddr,
    /// The node's certificate from `forkyard certs`, with the region's `ca.pem` beside it.
    pub node_certificate: PathBuf,
    /// The folder that the renewed node certificate is kept in. Nothing else is written there.
    #[serde(default = "default_dir")]
    pub dir: PathBuf,
    /// The certificate chain that clients see, in PEM, with the gateway's own certificate first.
    pub tls_certificate: Option<PathBuf>,
    /// The key of `tls_certificate`, unless it is in the same file.
    pub tls_key: Option<PathBuf>,
    /// Allows the gateway to go without `tls_certificate` although `listen` is not on loopback.
    #[serde(default)]
    pub plain_http: bool,
    /// The `host:port` of every control node.
    pub controls: Vec<String>,
    /// The operator's API keys. They have every scope, and belong to the team `default`.
    pub api_keys: Vec<String>,
    /// The secret that access tokens derive from. Every gateway of a region must have the same one.
    pub token_secret: String,
    /// The domain that preview URLs end in, with a port if need be. The default is the `Host` of
    /// each request.
    pub domain: Option<String>,
    /// The longest that a sandbox may run, counted from its creation or its last resume.
    pub max_lifetime_seconds: Option<NonZeroU64>,
    /// How long a create, a fork or a resume waits for room. With 0 it is refused at once.
    #[serde(default = "default_wait_for_room_seconds")]
    pub wait_for_room_seconds: u64,
    /// The same object store that the workers use. Without one, this gateway builds no template and
    /// serves no volume's files.
    pub store: Option<Location>,
    #[serde(default)]
    pub registries: forkyard_registry::Config,
}

fn default_dir() -> PathBuf {
    "/var/lib/forkyard/gateway".into()
}

fn default_wait_for_room_seconds() -> u64 {
    Config::DEFAULT_WAIT_FOR_ROOM_SECONDS
}

impl Config {
    /// E2B's SDKs make four attempts within one timeout of 60 s. Four such waits leave time for the
    /// last attempt to start its sandbox, or to bring back the reason for its refusal.
    pub const DEFAULT_WAIT_FOR_ROOM_SECONDS: u64 = 12;

    /// Refuses the values that starting a gateway would refuse, without listening on anything.
    pub fn check(&self) -> Result<(), Error> {
        keys(self)?;
        wait_for_room(self)?;
        self.controls.iter().try_for_each(|address| forkyard_rpc::check_address(address))?;
        self.domain.as_deref().map(domain).transpose()?;
        site(self).map(drop)
    }
}

pub fn keys(config: &Config) -> Result<(Keyring, TokenKey), Error> {
    let tokens = TokenKey::new(&config.token_secret).ok_or(Error::TokenSecret)?;
    Ok((Keyring::new(&config.api_keys, &tokens).ok_or(Error::ApiKeys)?, tokens))
}

pub fn wait_for_room(config: &Config) -> Result<Duration, Error> {
    let wait = Duration::from_secs(config.wait_for_room_seconds);
    (wait <= MAX_PATIENCE).then_some(wait).ok_or(Error::WaitForRoom(config.wait_for_room_seconds))
}

pub fn site(config: &Config) -> Result<Option<Site>, Error> {
    match (&config.tls_certificate, &config.tls_key) {
        (None, None) if config.plain_http || config.listen.ip().to_canonical().is_loopback() => {
            Ok(None)
        }
        (None, None) => Err(Error::PlainHttp(config.listen)),
        (None, Some(_)) => Err(Error::KeyAlone),
        (Some(chain), key) => {
            Site::load(chain, key.as_ref().unwrap_or(chain)).map(Some).map_err(Error::Site)
        }
    }
}

pub fn domain(text: &str) -> Result<Authority, Error> {
    let domain = text.trim().to_ascii_lowercase().parse::<Authority>().ok();
    let in_a_name = |c: char| c.is_ascii_alphanumeric() || "-.".contains(c);
    let is_usable = |domain: &Authority| {
        domain.host().starts_with(|c: char| c.is_ascii_alphanumeric())
            && domain.host().chars().all(in_a_name)
            && !domain.as_str().contains('@')
            && (domain.port_u16().is_some() || domain.as_str() == domain.host())
    };
    domain.filter(is_usable).ok_or_else(|| Error::Domain(text.to_owned()))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_domain_is_a_host_and_perhaps_a_port() {
        assert_eq!(domain(" Example.com:8443\r\n").unwrap().as_str(), "example.com:8443");
        for text in ["", "https://a.b", "a.b/", "*.a.b", ".a.b", "me@a.b", "a.b:x", "a.b:70000"] {
            assert!(domain(text).is_err(), "{text}");
        }
    }
}
