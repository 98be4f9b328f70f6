//! Which node goes on which host, and what they all share.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use anyhow::{Result, bail, ensure};
use forkyard_model::Accelerator;
use forkyard_store::Location;
use forkyard_tls::{Identity, Role};

use super::Options;
use crate::bootstrap::{self, API_PORT};

const MAX_HOSTS_A_ROLE: usize = 1000;

pub struct Plan {
    /// There is at least one node of each role.
    pub nodes: Vec<Node>,
    pub store: Location,
    pub accelerator: Accelerator,
    pub api_key: String,
    pub token_secret: String,
}

pub struct Node {
    pub identity: Identity,
    /// The node's number among those of its role, from 1.
    pub number: usize,
    pub host: IpAddr,
}

/// Parses one argument's IP addresses, which are separated by commas or white space.
pub fn addresses(list: &str) -> Result<Vec<IpAddr>, String> {
    let words = list.split(|c: char| c == ',' || c.is_whitespace()).filter(|word| !word.is_empty());
    let parse = |word: &str| match word.parse::<IpAddr>() {
        Ok(ip) if ip.is_unspecified() || ip.is_multicast() => {
            Err(format!("{ip} is not one host's; give the address that other nodes reach it by"))
        }
        Ok(ip) => Ok(ip),
        Err(_) => Err(format!(
            "{word:?} is not an IP address; give the one to listen on, with no port or prefix"
        )),
    };
    words.map(parse).collect()
}

impl Plan {
    pub fn of(options: &Options) -> Result<Self> {
        let controls = options.controls.concat();
        ensure!(
            matches!(controls.len(), 1 | 3 | 5 | 7),
            "--controls lists {} hosts; list 1, 3, 5 or 7, since most of them must agree",
            controls.len()
        );
        let gateways =
            if options.gateways.is_empty() { vec![controls[0]] } else { options.gateways.concat() };
        let workers = options.workers.concat();
        let mut nodes = Vec::new();
        for (role, hosts) in Role::ALL.into_iter().zip([controls, gateways, workers]) {
            let role = role.as_str();
            let count = hosts.len();
            ensure!(
                (1..=MAX_HOSTS_A_ROLE).contains(&count),
                "--{role}s lists {count} hosts; list 1 to {MAX_HOSTS_A_ROLE}"
            );
            let mut seen = BTreeSet::new();
            for (number, host) in (1..).zip(hosts) {
                ensure!(seen.insert(host), "--{role}s lists {host} twice; a host has one {role}");
                nodes.push(Node { identity: format!("{role}-{number}").parse()?, number, host });
            }
        }
        let find = |loopback| nodes.iter().find(|node| node.host.is_loopback() == loopback);
        if let (Some(inner), Some(outer)) = (find(true), find(false)) {
            bail!("{} cannot reach {}; give that host's own address", outer.host, inner.host);
        }
        ensure!(
            !options.store.is_folder(),
            "--store is the folder {}, which the nodes' hosts and users do not share; give a \
             bucket, as in s3://BUCKET/PREFIX",
            options.store
        );
        Ok(Self {
            nodes,
            store: options.store.clone(),
            accelerator: options.accelerator,
            api_key: bootstrap::new_api_key(),
            token_secret: bootstrap::new_token_secret(),
        })
    }

    pub fn all(&self, role: Role) -> impl Iterator<Item = &Node> {
        self.nodes.iter().filter(move |node| node.identity.role == role)
    }

    /// The first gateway's address.
    pub fn api(&self) -> SocketAddr {
        self.all(Role::Gateway).next().expect("there is one of each role").at(API_PORT)
    }

    pub fn names_by_host(&self) -> BTreeMap<IpAddr, Vec<String>> {
        let mut hosts = BTreeMap::<_, Vec<_>>::new();
        for node in &self.nodes {
            hosts.entry(node.host).or_default().push(node.identity.name.to_string());
        }
        hosts
    }
}

impl Node {
    pub fn at(&self, port: u16) -> SocketAddr {
        (self.host, port).into()
    }

    /// The node's metrics address. Each role has its own port, since roles may share a host.
    pub fn metrics(&self) -> SocketAddr {
        self.at(match self.identity.role {
            Role::Gateway => 7707,
            Role::Control => 7708,
            Role::Worker => 7709,
        })
    }
}
