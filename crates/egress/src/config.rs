//! The `[egress]` table of a worker's config.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::num::NonZeroU32;
use std::path::PathBuf;

use ipnet::Ipv4Net;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};

use crate::dns;

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Ranges that guests may reach although they are private, or are the host's or a node's.
    #[serde(deserialize_with = "ranges")]
    pub open: Vec<Ipv4Net>,
    /// More ranges that no guest reaches.
    #[serde(deserialize_with = "ranges")]
    pub closed: Vec<Ipv4Net>,
    /// The DNS servers that answer for guests. The default is those in the host's resolv.conf.
    #[serde(deserialize_with = "servers")]
    pub resolvers: Option<Vec<SocketAddr>>,
    /// PEM files of root certificates, besides the host's, for checking the servers that header
    /// rules apply to.
    pub roots: Vec<PathBuf>,
    /// Each sandbox's bandwidth, in both directions together. The limits below are also for each
    /// sandbox.
    pub megabits_per_second: NonZeroU32,
    /// How many TCP connections and UDP flows may be open at one time.
    pub connections: NonZeroU32,
    pub connections_per_second: NonZeroU32,
    pub queries_per_second: NonZeroU32,
}

impl Default for Config {
    fn default() -> Self {
        let limit = |limit| NonZeroU32::new(limit).expect("no default is zero");
        Self {
            open: Vec::new(),
            closed: Vec::new(),
            resolvers: None,
            roots: Vec::new(),
            megabits_per_second: limit(1000),
            connections: limit(1024),
            connections_per_second: limit(500),
            queries_per_second: limit(500),
        }
    }
}

/// Reads a config's list of addresses and ranges.
pub fn ranges<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Ipv4Net>, D::Error> {
    let parse = |text: &String| {
        let text = text.trim();
        let range = text.parse().or_else(|_| text.parse::<Ipv4Addr>().map(Ipv4Net::from));
        range.map_err(|_| D::Error::custom(format!("{text:?} is not an IPv4 address or range")))
    };
    Vec::deserialize(from)?.iter().map(parse).collect()
}

fn servers<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Vec<SocketAddr>>, D::Error> {
    let parse = |text: &String| {
        let text = text.trim();
        let server =
            text.parse().or_else(|_| text.parse().map(|ip: IpAddr| (ip, dns::PORT).into()));
        server.map_err(|_| D::Error::custom(format!("{text:?} is not an IP address or IP:port")))
    };
    Option::<Vec<_>>::deserialize(from)?.map(|all| all.iter().map(parse).collect()).transpose()
}

#[test]
fn addresses_are_taken_as_people_write_them_or_refused_by_name() {
    let config: Config = toml::from_str(
        "open = [' 10.1.2.3', '10.2.0.0/16']\nresolvers = ['10.0.0.2', '[fd00::1]:5353']",
    )
    .unwrap();
    let config: Config = toml::from_str(&toml::to_string(&config).unwrap()).unwrap();
    assert_eq!(format!("{:?}", config.open), "[10.1.2.3/32, 10.2.0.0/16]");
    assert_eq!(format!("{:?}", config.resolvers), "Some([10.0.0.2:53, [fd00::1]:5353])");
    for (wrong, reason) in [
        ("closed = ['fd00::/8']", "\"fd00::/8\" is not an IPv4"),
        ("resolvers = ['dns.test']", "\"dns.test\" is not an IP"),
        ("connections = 0", "nonzero"),
    ] {
        let error = toml::from_str::<Config>(wrong).unwrap_err().to_string();
        assert!(error.contains(reason), "{error}");
    }
}
