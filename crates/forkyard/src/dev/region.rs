//! The region's nodes: their places on its network, their configs, and their start.

use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::AsFd;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use forkyard_control::Peer;
use forkyard_net::{Host, Lan, Namespace, relay};
use forkyard_store::Location;
use forkyard_sys::namespace::{enter_on_spawn, private_mounts_on_spawn};
use serde::Serialize;
use tokio::net::TcpListener;

use super::Options;
use super::error::{Error, cannot};
use super::folder::{Folder, Identity, NodeEntry};
use super::processes::Processes;
use super::store_route::{StoreRoute, on_loopback};
use crate::bootstrap::{API_PORT, CONTROL_PORT, PROXY_PORT, WORKER_PORT};
use crate::node::config::NodeConfig;
use crate::node::traces;

/// Every node has an address of its own, so all can use the same port.
const METRICS_PORT: u16 = 7709;

const GATEWAY: &str = "gateway-1";
const DNS_PORT: u16 = 53;
const COLLECT_EVERY_SECONDS: u64 = 5;

pub struct Region {
    lan: Lan,
    offline: bool,
    pub controls: Vec<Node<forkyard_control::Config>>,
    pub gateway: Node<forkyard_gateway::Config>,
    /// There is always at least one worker.
    pub workers: Vec<Node<forkyard_worker::Config>>,
    started_nodes: BTreeMap<String, NodeEntry>,
}

pub struct Node<Role> {
    pub name: String,
    pub host: Host,
    pub config: NodeConfig<Role>,
}

impl Region {
    /// Makes the network and decides the configs. It writes nothing and starts nothing.
    pub async fn lay_out(
        options: &Options,
        folder: &Folder,
        identity: &Identity,
        store: &Location,
        api_port: u16,
    ) -> Result<Self, Error> {
        let lan = Lan::new().await?;
        // Control nodes come first, because Raft remembers their addresses between starts.
        let mut hosts = Vec::new();
        for id in 1..=u64::from(options.controls) {
            hosts.push((id, lan.add_host().await?));
        }
        let peers: Vec<_> = (hosts.iter())
            .map(|(id, host)| Peer { id: *id, address: at(host, CONTROL_PORT).to_string() })
            .collect();
        let addresses: Vec<_> = peers.iter().map(|peer| peer.address.clone()).collect();
        let controls = hosts.into_iter().map(|(id, host)| {
            let name = format!("control-{id}");
            let config = forkyard_control::Config {
                id,
                dir: folder.join(&name),
                node_certificate: folder.certificate_of(&name),
                listen: at(&host, CONTROL_PORT),
                peers: peers.clone(),
                compact_every: forkyard_control::Config::DEFAULT_COMPACT_EVERY,
                store: Some(store.clone()),
                collect_every_seconds: COLLECT_EVERY_SECONDS,
                backup_every_seconds: forkyard_control::Config::DEFAULT_BACKUP_EVERY_SECONDS,
                backups_kept: forkyard_control::Config::DEFAULT_BACKUPS_KEPT,
                catalog_mib: forkyard_control::Config::DEFAULT_CATALOG_MIB,
                join: false,
            };
            Node::new(name, host, config)
        });
        let controls = controls.collect();

        let host = lan.add_host().await?;
        let config = forkyard_gateway::Config {
            listen: at(&host, API_PORT),
            node_certificate: folder.certificate_of(GATEWAY),
            dir: folder.join(GATEWAY),
            tls_certificate: options.tls.then(|| folder.certificate_of("site")),
            tls_key: None,
            // Plain HTTP is safe, because the gateway's network is private and only loopback is
            // relayed to it.
            plain_http: !options.tls,
            controls: addresses.clone(),
            api_keys: vec![identity.api_key.clone()],
            token_secret: identity.token_secret.clone(),
            domain: Some(format!("{}:{api_port}", options.domain())),
            max_lifetime_seconds: None,
            wait_for_room_seconds: forkyard_gateway::Config::DEFAULT_WAIT_FOR_ROOM_SECONDS,
            store: Some(store.clone()),
            registries: forkyard_registry::Config {
                loopback: Some(format!("/proc/{}/ns/net", std::process::id()).into()),
                ..Default::default()
            },
        };
        let gateway = Node::new(GATEWAY.to_owned(), host, config);

        let mut workers = Vec::new();
        for number in 1..=options.workers {
            let name = format!("worker-{number}");
            let host = lan.add_host().await?;
            let mut config = forkyard_worker::Config::new(
                name.parse().map_err(cannot("name a worker"))?,
                folder.join(&name),
                folder.certificate_of(&name),
                at(&host, WORKER_PORT),
                at(&host, PROXY_PORT),
                addresses.clone(),
                store.clone(),
            );
            config.tied_to_pid = Some(std::process::id());
            config.egress.resolvers = Some(Vec::new());
            config.accelerator = options.accelerator.unwrap_or_default();
            config.cpu_baseline = options.cpu_baseline.clone();
            config.qemu = options.qemu.clone();
            config.firecracker = options.firecracker.clone();
            config.memory_mib = options.worker_memory_mib;
            config.cache_mib = options.cache_mib.unwrap_or(config.cache_mib);
            config.base_vcpus = options.base_vcpus.unwrap_or(config.base_vcpus);
            config.base_memory_mib = options.base_memory_mib.unwrap_or(config.base_memory_mib);
            let even_part = config.split_budget_mib(options.workers.into());
            config.memory_budget_mib = Some(options.worker_memory_budget_mib.unwrap_or(even_part));
            config.spill_mib = options.spill_mib;
            config.shrink_idle_seconds =
                options.shrink_idle_seconds.unwrap_or(config.shrink_idle_seconds);
            // In a config file, a relative path would start at the region's folder.
            config.template_cache = std::path::absolute(&config.template_cache)
                .map_err(cannot("find the template cache"))?;
            config.image = config.image.checked().map_err(|it| Error::Preflight(it.to_string()))?;
            if options.offline {
                config.image.max_age_days = 0;
            }
            workers.push(Node::new(name, host, config));
        }
        Ok(Self {
            lan,
            offline: options.offline,
            controls,
            gateway,
            workers,
            started_nodes: BTreeMap::new(),
        })
    }

    pub fn first_worker(&self) -> &forkyard_worker::Config {
        &self.workers[0].config.role
    }

    /// The nodes that have been started.
    pub fn started_nodes(&self) -> &BTreeMap<String, NodeEntry> {
        &self.started_nodes
    }

    /// Starts every node and relay, and returns the API's address.
    pub async fn start(
        &mut self,
        api: TcpListener,
        route: StoreRoute,
        folder: &Folder,
        processes: &mut Processes,
    ) -> Result<SocketAddr, Error> {
        let nameserver = match self.connect_uplink().await {
            Err(error @ forkyard_net::Error::MissingSlirp) if route != StoreRoute::Uplink => {
                tracing::warn!("guests have no internet, because {error}");
                None
            }
            outcome => outcome?,
        };
        if let StoreRoute::Relay(store) = route {
            self.relay_to_nodes("the store", store)?;
        }
        let collector = traces::endpoint().and_then(|url| on_loopback(&url.trim().parse().ok()?));
        if let Some(collector) = collector {
            self.relay_to_nodes("the collector of traces", collector)?;
        }
        let write = |server| folder.write("resolv.conf", &format!("nameserver {server}\n"));
        let resolver = nameserver.map(write).transpose()?;
        self.started_nodes.extend([self
            .gateway
            .start("gateway", resolver.as_deref(), folder, processes)
            .await?]);
        let resolver = resolver.as_deref().filter(|_| route == StoreRoute::Uplink);
        for control in &self.controls {
            self.started_nodes
                .extend([control.start("control", resolver, folder, processes).await?]);
        }
        for worker in &self.workers {
            self.started_nodes
                .extend([worker.start("worker", resolver, folder, processes).await?]);
        }
        self.gateway.expose(api, API_PORT).map_err(cannot("relay the API"))
    }

    /// Lets each node reach a server on this machine's loopback, at the same address.
    fn relay_to_nodes(&self, what: &str, server: SocketAddr) -> Result<(), Error> {
        let outside = Arc::new(Namespace::current()?);
        let others = self.controls.iter().map(|control| &control.host).chain([&self.gateway.host]);
        for host in others.chain(self.workers.iter().map(|worker| &worker.host)) {
            let inside = host.namespace().listen(server);
            let inside = inside.map_err(cannot(format!("relay {what} at {server}")))?;
            tokio::spawn(relay(inside, outside.clone(), server));
        }
        Ok(())
    }

    /// Gives the nodes, and so their guests, a route to the internet. Returns that route's DNS
    /// server.
    async fn connect_uplink(&mut self) -> Result<Option<Ipv4Addr>, forkyard_net::Error> {
        if self.offline {
            return Ok(None);
        }
        // From a worker's namespace, this machine looks like any other on the internet, so its
        // addresses are closed to guests by name.
        let machine = Namespace::current()?.netlink()?.addresses().await?;
        let uplink = self.lan.uplink().await?;
        let nameserver = uplink.dns();
        // `Processes` reaps and ends the uplink's process, so the uplink's drop must not kill that
        // pid.
        std::mem::forget(uplink);
        for egress in self.workers.iter_mut().map(|worker| &mut worker.config.role.egress) {
            egress.resolvers = Some(vec![(nameserver, DNS_PORT).into()]);
            egress.closed = machine.iter().copied().map(Into::into).collect();
        }
        Ok(Some(nameserver))
    }
}

impl<Role: Serialize> Node<Role> {
    fn new(name: String, host: Host, role: Role) -> Self {
        Self { name, config: NodeConfig { metrics_listen: at(&host, METRICS_PORT), role }, host }
    }

    async fn start(
        &self,
        role: &str,
        resolver: Option<&Path>,
        folder: &Folder,
        processes: &mut Processes,
    ) -> Result<(String, NodeEntry), Error> {
        let name = &self.name;
        folder.certify(name)?;
        let config = toml::to_string(&self.config).map_err(cannot(format!("configure {name}")))?;
        let config = folder.write(&format!("{name}.toml"), &config)?;
        let start = async {
            let mut command = this_program(resolver)?;
            let log = folder.open_log(name)?;
            command.args([role, "--config"]).arg(config).stdout(log.try_clone()?).stderr(log);
            enter_on_spawn(&mut command, self.host.namespace().as_fd())?;
            let pid = processes.spawn(name, command)?;
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
            io::Result::Ok(NodeEntry {
                pid,
                metrics: format!("http://{}/metrics", self.expose(listener, METRICS_PORT)?),
            })
        };
        Ok((name.clone(), start.await.map_err(cannot(format!("start {name}")))?))
    }

    /// Relays one of the node's ports from `listener`, and returns the address that reaches it.
    fn expose(&self, listener: TcpListener, port: u16) -> io::Result<SocketAddr> {
        let address = listener.local_addr()?;
        tokio::spawn(relay(listener, self.host.namespace().clone(), at(&self.host, port)));
        Ok(address)
    }
}

/// A command that runs this binary in a mount namespace of its own, whose mounts end with the
/// process, and with `resolver` as its resolv.conf.
fn this_program(resolver: Option<&Path>) -> io::Result<Command> {
    let program = std::env::current_exe()?;
    let mut command = match resolver {
        None => Command::new(program),
        Some(resolver) => {
            let mut shell = Command::new("sh");
            shell.args(["-c", r#"mount --bind "$0" /etc/resolv.conf && exec "$@""#]);
            shell.arg(resolver).arg(program);
            shell
        }
    };
    private_mounts_on_spawn(&mut command);
    Ok(command)
}

fn at(host: &Host, port: u16) -> SocketAddr {
    (host.address(), port).into()
}
