//! The addresses that no guest reaches, whatever its own policy says.
//!
//! The narrowest range that contains an address decides. The host's and the nodes' addresses are
//! closed one by one, so opening the network that they are on does not open them.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use futures::future::join_all;
use ipnet::Ipv4Net;
use rustix::io::Errno;
use socket2::{Domain, Socket, Type};
use tokio::sync::watch;
use tokio::time::timeout;

const fn range(first: [u8; 4], prefix_len: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::from_octets(first), prefix_len)
}

/// The ranges that no operator can open: this host, multicast, and what is reserved or broadcast.
const NEVER: [Ipv4Net; 3] = [range([0; 4], 8), range([127, 0, 0, 0], 8), range([224, 0, 0, 0], 3)];

const PRIVATE: [Ipv4Net; 8] = [
    range([10, 0, 0, 0], 8),
    range([172, 16, 0, 0], 12),
    range([192, 168, 0, 0], 16),
    // Most clouds serve their metadata on link-local addresses. Others use the next three ranges.
    range([169, 254, 0, 0], 16),
    range([100, 64, 0, 0], 10),
    range([192, 0, 0, 0], 24),
    range([168, 63, 129, 16], 32),
    // This range is meant for benchmarks, and VPNs borrow it.
    range([198, 18, 0, 0], 15),
];

const LOOK_UP_EVERY: Duration = Duration::from_secs(30);
const LOOK_UP_DEADLINE: Duration = Duration::from_secs(5);

/// What a range says of its addresses. Between ranges of one width, the later variant wins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Verdict {
    Private,
    Opened,
    Closed,
}

pub struct Guard {
    ranges: Vec<(Ipv4Net, Verdict)>,
    /// The addresses of each node's host, and of the store's.
    nodes: watch::Sender<BTreeMap<String, Vec<IpAddr>>>,
}

impl Guard {
    pub fn new(open: &[Ipv4Net], closed: &[Ipv4Net]) -> Self {
        let lists =
            [(&PRIVATE[..], Verdict::Private), (open, Verdict::Opened), (closed, Verdict::Closed)];
        let ranges =
            lists.into_iter().flat_map(|(list, verdict)| list.iter().map(move |it| (*it, verdict)));
        Self { ranges: ranges.collect(), nodes: watch::Sender::default() }
    }

    pub fn permits(&self, address: Ipv4Addr) -> bool {
        if NEVER.iter().any(|range| range.contains(&address)) {
            return false;
        }
        let containing = self.ranges.iter().filter(|(range, _)| range.contains(&address));
        match containing.map(|(range, verdict)| (range.prefix_len(), *verdict)).max() {
            Some((32, Verdict::Opened)) => true,
            Some((_, Verdict::Private | Verdict::Closed)) => false,
            Some((_, Verdict::Opened)) | None => !self.is_node(address) && !may_be_local(address),
        }
    }

    fn is_node(&self, address: Ipv4Addr) -> bool {
        self.nodes.borrow().values().flatten().any(|node| node.to_canonical() == address)
    }

    pub fn set_nodes(&self, hosts: impl IntoIterator<Item = String>) {
        self.nodes.send_if_modified(|nodes| {
            let known = |host: String| {
                let literal = || host.parse::<IpAddr>().into_iter().collect();
                let addresses = nodes.get(&host).cloned().unwrap_or_else(literal);
                (host, addresses)
            };
            let next = hosts.into_iter().map(known).collect();
            std::mem::replace(nodes, next) != *nodes
        });
    }

    pub async fn look_up_nodes(&self) {
        let hosts: Vec<_> = self.nodes.borrow().keys().cloned().collect();
        join_all(hosts.into_iter().map(|host| self.look_up(host))).await;
    }

    /// Updates one node's addresses. A name that does not resolve keeps the addresses that it had.
    async fn look_up(&self, host: String) {
        let found = timeout(LOOK_UP_DEADLINE, tokio::net::lookup_host((host.clone(), 0))).await;
        let Ok(Ok(found)) = found else {
            return tracing::warn!(host, "cannot look up a node, to keep guests from it");
        };
        self.nodes.send_if_modified(|nodes| {
            if let Some(addresses) = nodes.get_mut(&host) {
                *addresses = found.map(|address| address.ip()).collect();
            }
            false
        });
    }

    pub async fn follow_nodes(&self) {
        let mut nodes = self.nodes.subscribe();
        loop {
            self.look_up_nodes().await;
            _ = timeout(LOOK_UP_EVERY, nodes.changed()).await;
        }
    }
}

/// Whether an address may be this host's. The kernel is asked each time, since a host gains and
/// loses addresses. `IP_MULTICAST_IF` takes only an address that is local, whereas `bind` takes any
/// on a host with `ip_nonlocal_bind`.
fn may_be_local(address: Ipv4Addr) -> bool {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None);
    let taken = socket.and_then(|socket| socket.set_multicast_if_v4(&address));
    !taken.is_err_and(|error| Errno::from_io_error(&error) == Some(Errno::ADDRNOTAVAIL))
}

/// These tests only evaluate the rules, and send nothing.
#[cfg(test)]
mod tests {
    use super::*;

    fn guard(open: &[&str], closed: &[&str]) -> Guard {
        let parse = |all: &[&str]| all.iter().map(|it| it.parse().unwrap()).collect::<Vec<_>>();
        Guard::new(&parse(open), &parse(closed))
    }

    fn permitted<'a>(guard: &Guard, addresses: &'a str) -> Vec<&'a str> {
        addresses.split_whitespace().filter(|it| guard.permits(it.parse().unwrap())).collect()
    }

    #[test]
    fn by_default_only_public_addresses_are_permitted() {
        let inside = "0.0.0.0 0.1.2.3 10.0.0.1 10.255.255.255 100.64.0.0 100.100.100.200 127.0.0.1 \
            127.255.0.1 168.63.129.16 169.254.169.254 169.254.170.2 172.16.0.0 172.31.255.255 \
            192.0.0.192 192.168.1.1 198.19.0.1 224.0.0.1 239.255.255.250 240.0.0.1 255.255.255.255";
        let outside = "1.0.0.0 9.255.255.255 11.0.0.0 100.128.0.0 172.32.0.0 223.255.255.255";
        for guard in [guard(&[], &[]), guard(&["0.0.0.0/0"], &[])] {
            assert_eq!(permitted(&guard, inside), [""; 0]);
            assert_eq!(permitted(&guard, outside).join(" "), outside);
        }
    }

    #[test]
    fn the_narrowest_range_decides_and_loopback_never_opens() {
        let open = ["10.0.0.0/8", "10.9.9.0/24", "10.7.0.0/16", "10.1.0.3/32", "127.0.0.1/32"];
        let guard = guard(&open, &["10.9.0.0/16", "10.7.0.0/16", "203.0.113.0/24"]);
        guard.set_nodes(["10.1.0.2", "10.1.0.3", "::ffff:198.51.100.7"].map(String::from));
        let asked = "10.1.0.1 10.1.0.2 10.1.0.3 10.7.0.1 10.9.0.1 10.9.9.1 127.0.0.1 \
            198.51.100.7 203.0.113.1";
        assert_eq!(permitted(&guard, asked), ["10.1.0.1", "10.1.0.3", "10.9.9.1"]);
        guard.set_nodes([]);
        assert_eq!(permitted(&guard, "198.51.100.7"), ["198.51.100.7"]);
    }

    #[tokio::test]
    async fn a_node_that_is_known_by_name_keeps_its_address() {
        let guard = guard(&[], &[]);
        guard.set_nodes(["localhost".to_owned()]);
        assert!(!guard.is_node(Ipv4Addr::LOCALHOST));
        guard.look_up_nodes().await;
        guard.set_nodes(["localhost", "192.0.2.9"].map(String::from));
        assert!(guard.is_node(Ipv4Addr::LOCALHOST));
    }
}
