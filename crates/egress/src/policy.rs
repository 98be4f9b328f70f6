//! One sandbox's network policy, in the form that its worker enforces.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use forkyard_encryption::Headers;
use forkyard_model::{Destination, DomainPattern, Network};
use ipnet::IpNet;

pub struct Policy {
    network: Arc<Network>,
    pub(crate) headers: Headers,
    /// Whether the denied ranges add up to every address, however they are written.
    denies_all: bool,
}

impl Policy {
    pub fn new(network: Arc<Network>, headers: Headers) -> Self {
        let denied = network.deny.iter().filter_map(|destination| match destination {
            Destination::Range(range) => Some(*range),
            Destination::Domain(_) => None,
        });
        let denied = IpNet::aggregate(&denied.collect());
        let denies_all = denied.into_iter().any(|range| Destination::Range(range).is_everything());
        Self { network, headers, denies_all }
    }

    /// A policy that lets nothing out.
    pub fn closed() -> Self {
        Self::new(Network { internet: false, ..Network::default() }.into(), Headers::default())
    }

    pub(crate) fn admits(&self, address: Ipv4Addr, name: Option<&str>) -> bool {
        self.network.admits(Some(IpAddr::V4(address)), name)
    }

    /// Whether `name` may be looked up. A query reaches whoever owns the name, so it is allowed
    /// only if a connection to that owner could be.
    pub(crate) fn resolves(&self, name: &str) -> bool {
        let has_name = |it: &Destination| it.is_everything() || it.covers(None, Some(name));
        match self.denies_all {
            true => self.network.allow.iter().any(has_name),
            false => self.network.admits(None, Some(name)),
        }
    }

    pub(crate) fn allows_a_domain(&self) -> bool {
        self.network.allow.iter().any(|it| matches!(it, Destination::Domain(_)))
    }
}

/// Turns a guest's text into a name that policies can judge: in lower case, with no final dot.
/// Returns `None` for an address, and for a label with a dot or an escape in it, which could pass
/// for two labels.
pub fn plain_name(text: &str) -> Option<String> {
    let name = text.parse::<DomainPattern>().ok();
    name.filter(|name| !name.is_wildcard()).map(|name| name.to_string())
}

#[test]
fn a_name_resolves_only_if_its_owner_could_be_reached() {
    let resolved = |allow: &[&str], deny: &[&str]| {
        let parse = |list: &[&str]| list.iter().map(|text| text.parse().unwrap()).collect();
        let network = Network { allow: parse(allow), deny: parse(deny), ..Network::default() };
        let policy = Policy::new(network.into(), Headers::default());
        let names = ["X.a.test.", "b.test", r"b\.a.test"].into_iter().filter_map(plain_name);
        names.filter(|name| policy.resolves(name)).collect::<Vec<_>>().join(" ")
    };
    let halves = ["0.0.0.0/1", "128.0.0.0/1"];
    assert_eq!(resolved(&[], &["192.0.2.0/24"]), "x.a.test b.test");
    assert_eq!(resolved(&[], &["*.a.test"]), "b.test");
    assert_eq!(resolved(&["192.0.2.1"], &["0.0.0.0/0"]), "");
    assert_eq!(resolved(&["*.a.test"], &halves), "x.a.test");
    assert_eq!(resolved(&["0.0.0.0/0"], &halves), "x.a.test b.test");
    assert!(!Policy::closed().resolves("b.test"));
}
