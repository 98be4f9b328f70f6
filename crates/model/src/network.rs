//! What a sandbox's owner lets it reach. This policy only narrows what the worker allows any guest.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};

use serde::{Deserialize, Serialize};

use crate::limits::{
    MAX_DESTINATIONS, MAX_DNS_SERVERS, MAX_RULE_BYTES, MAX_RULE_DOMAINS, MAX_RULE_HEADERS,
    MAX_RULE_SECRETS,
};
use crate::{Destination, DomainPattern, InvalidSpec, Sealed, SecretRef};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Network {
    /// Without internet access, every destination that `allow` leaves out is denied.
    pub internet: bool,
    /// A destination that is in both `allow` and `deny` is allowed.
    pub allow: Vec<Destination>,
    pub deny: Vec<Destination>,
    /// These servers are allowed too, if `allow` has a domain.
    pub dns_servers: Vec<Ipv4Addr>,
    pub rules: Rules,
}

/// The headers that are set in a guest's HTTPS requests to each domain. They grant no access.
pub type Rules = BTreeMap<DomainPattern, Vec<HeaderRule>>;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct HeaderRule {
    /// The header's name, in lower case.
    pub name: String,
    /// The header's value, which has its secrets' placeholders and not their values.
    pub value: Sealed,
    pub secrets: BTreeSet<SecretRef>,
}

impl Default for Network {
    fn default() -> Self {
        Self {
            internet: true,
            allow: Vec::new(),
            deny: Vec::new(),
            dns_servers: Vec::new(),
            rules: Rules::new(),
        }
    }
}

impl Network {
    pub fn allowed(&self) -> impl Iterator<Item = Destination> {
        let has_domain = self.allow.iter().any(|it| matches!(it, Destination::Domain(_)));
        let servers = self.dns_servers.iter().filter(move |_| has_domain);
        let servers = servers.map(|server| Destination::Range(IpAddr::from(*server).into()));
        self.allow.iter().cloned().chain(servers)
    }

    /// Whether a destination that is in neither list is denied. An allow list alone would otherwise
    /// mean nothing.
    pub fn denies_the_rest(&self) -> bool {
        !self.internet
            || self.deny.iter().any(Destination::is_everything)
            || (self.deny.is_empty() && !self.allow.is_empty())
    }

    /// Whether traffic may go to `address` under `name`, where either may be unknown.
    pub fn admits(&self, address: Option<IpAddr>, name: Option<&str>) -> bool {
        self.allowed().any(|it| it.is_everything() || it.covers(address, name))
            || !(self.denies_the_rest() || self.deny.iter().any(|it| it.covers(address, name)))
    }

    pub fn headers(&self) -> impl Iterator<Item = &HeaderRule> {
        self.rules.values().flatten()
    }

    /// The secrets that the header rules name, which need not exist.
    pub fn secrets(&self) -> BTreeSet<SecretRef> {
        self.headers().flat_map(|header| header.secrets.iter().copied()).collect()
    }

    /// The approximate length of the policy's text.
    pub fn bytes(&self) -> usize {
        let length = |destination: &Destination| match destination {
            Destination::Range(_) => size_of::<IpAddr>(),
            Destination::Domain(pattern) => pattern.as_str().len(),
        };
        self.allow.iter().chain(&self.deny).map(length).sum::<usize>() + self.rule_bytes()
    }

    fn rule_bytes(&self) -> usize {
        let headers = self.headers().map(|header| header.name.len() + header.value.plain_bytes());
        self.rules.keys().map(|domain| domain.as_str().len()).chain(headers).sum()
    }

    pub fn check(&self) -> Result<(), InvalidSpec> {
        let most_headers = self.rules.values().map(Vec::len).max().unwrap_or(0);
        for (field, count, limit) in [
            ("network.allowOut", self.allow.len(), MAX_DESTINATIONS),
            ("network.denyOut", self.deny.len(), MAX_DESTINATIONS),
            ("network.dnsServers", self.dns_servers.len(), MAX_DNS_SERVERS),
            ("network.rules", self.rules.len(), MAX_RULE_DOMAINS),
            ("one domain's list of headers", most_headers, MAX_RULE_HEADERS),
            ("the list of secrets that network.rules name", self.secrets().len(), MAX_RULE_SECRETS),
        ] {
            if count > limit {
                return Err(InvalidSpec::TooMany { field, count, limit });
            }
        }
        match self.rule_bytes() {
            0..=MAX_RULE_BYTES => Ok(()),
            bytes => {
                Err(InvalidSpec::TooLarge { field: "network.rules", bytes, limit: MAX_RULE_BYTES })
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn network(allow: &[&str], deny: &[&str]) -> Network {
        let parse = |list: &[&str]| list.iter().map(|text| text.parse().unwrap()).collect();
        Network { allow: parse(allow), deny: parse(deny), ..Network::default() }
    }

    fn reaches(network: &Network, address: &str) -> bool {
        network.admits(address.parse().ok(), None)
    }

    #[test]
    fn allow_beats_deny_and_deny_beats_the_default() {
        let some = network(&["192.0.2.1", "a.b.test"], &["192.0.2.0/24", "*.b.test"]);
        assert!(reaches(&some, "192.0.2.1") && reaches(&some, "198.51.100.1"));
        assert!(!reaches(&some, "192.0.2.2") && !reaches(&some, "::ffff:192.0.2.2"));
        assert!(some.admits(None, Some("a.b.test")) && !some.admits(None, Some("c.b.test")));
    }

    #[test]
    fn the_rest_is_denied_in_three_ways_and_by_ipv6_too() {
        let off = Network { internet: false, ..network(&["192.0.2.1"], &["a.test"]) };
        for only in [off, network(&["192.0.2.1"], &["0.0.0.0/0"]), network(&["192.0.2.1"], &[])] {
            assert!(reaches(&only, "192.0.2.1"));
            assert!(!reaches(&only, "192.0.2.2") && !reaches(&only, "2001:db8::1"));
            assert!(!only.admits(None, Some("b.test")));
        }
    }

    #[test]
    fn dns_servers_are_opened_only_beside_a_domain() {
        let dns_servers = vec![Ipv4Addr::new(192, 0, 2, 53)];
        let with = |allow| Network { dns_servers: dns_servers.clone(), ..network(&[allow], &[]) };
        assert!(reaches(&with("a.test"), "192.0.2.53"));
        assert!(!reaches(&with("192.0.2.1"), "192.0.2.53"));
    }
}
