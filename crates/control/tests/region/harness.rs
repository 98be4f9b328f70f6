//! Real control nodes on loopback, each in a runtime of its own so that it can be stopped dead.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use forkyard_catalog::{
    Addresses, Assignment, Filter, NewSandbox, Offer, RENEW_EVERY, Rejection, Sandbox, Source,
};
use forkyard_control::{Config, Error, Peer};
use forkyard_model::*;
use forkyard_rpc::control::control_client::ControlClient;
use forkyard_rpc::control::*;
use forkyard_rpc::operator::{Detail, Report, ask};
use forkyard_rpc::{ControlError, Leader, node_channel};
use forkyard_tls::{Authority, Credentials, Expected};
use parking_lot::Mutex;
use tempfile::TempDir;
use tokio::sync::oneshot;
use tonic::transport::Channel;

pub const HOUR: Duration = Duration::from_secs(3600);
const SHAPE: Shape = Shape { vcpus: 1, memory_mib: 512, disk_mib: 1024 };

type Running = (oneshot::Sender<()>, JoinHandle<Result<(), Error>>);

pub struct Nodes {
    pub configs: Vec<Config>,
    /// A client with a gateway's certificate.
    pub client: Leader,
    workers: Mutex<BTreeMap<WorkerName, Leader>>,
    authority: Authority,
    running: Vec<Option<Running>>,
    _dir: TempDir,
}

impl Nodes {
    pub fn start(count: u16, compact_every: u64) -> Self {
        // Each region has a loopback address of its own, so that no other test can take a port
        // while its node is down.
        static REGIONS: AtomicU8 = AtomicU8::new(1);
        let [.., high, low] = std::process::id().to_be_bytes();
        let host = Ipv4Addr::new(127, high, low, REGIONS.fetch_add(1, Ordering::Relaxed));
        let listen = |id| SocketAddr::from((host, 27_100 + id));
        let peer = |id: u16| Peer { id: id.into(), address: listen(id).to_string() };
        let peers: Vec<_> = (1..=count).map(peer).collect();
        let dir = TempDir::new().expect("a temporary folder");
        let authority = Authority::create_or_open(&dir.path().join("certs")).expect("a CA");
        let control = credentials(&authority, "control").identity().name;
        let config = |id: u16| Config {
            node_certificate: authority.file_of(&control),
            id: id.into(),
            dir: dir.path().join(id.to_string()),
            listen: listen(id),
            peers: peers.clone(),
            compact_every,
            store: None,
            collect_every_seconds: Config::DEFAULT_COLLECT_EVERY_SECONDS,
            backup_every_seconds: Config::DEFAULT_BACKUP_EVERY_SECONDS,
            backups_kept: Config::DEFAULT_BACKUPS_KEPT,
            catalog_mib: Config::DEFAULT_CATALOG_MIB,
            join: false,
        };
        let addresses: Vec<_> = peers.iter().map(|peer| peer.address.clone()).collect();
        let mut nodes = Self {
            configs: (1..=count).map(config).collect(),
            client: Leader::new(&addresses, &credentials(&authority, "gateway"))
                .expect("valid addresses"),
            workers: Mutex::default(),
            authority,
            running: (0..count).map(|_| None).collect(),
            _dir: dir,
        };
        nodes.resume_all();
        nodes
    }

    /// Starts a node that waits to be added, and knows no other.
    pub fn joining_node(&mut self) -> usize {
        self.joining_node_with_id(self.configs.len() as u64 + 1)
    }

    pub fn joining_node_with_id(&mut self, id: u64) -> usize {
        let node = self.configs.len();
        let first = self.configs[0].clone();
        let listen = (first.listen.ip(), first.listen.port() + node as u16).into();
        let dir = first.dir.with_file_name((node + 1).to_string());
        self.configs.push(Config { id, dir, listen, peers: vec![], join: true, ..first });
        self.running.push(None);
        self.resume(node);
        node
    }

    /// Waits for the node to answer.
    pub async fn report(&self, node: usize) -> Report {
        let channel = self.channel("gateway", node);
        eventually(async || ask(channel.clone(), Detail::Full, HOUR).await.ok()).await
    }

    pub fn resume(&mut self, node: usize) {
        let config = self.configs[node].clone();
        let (stop, stopped) = oneshot::channel();
        let thread = std::thread::spawn(move || {
            tokio::runtime::Runtime::new().expect("a runtime").block_on(async {
                tokio::select! {
                    outcome = forkyard_control::run(config, Default::default()) => outcome,
                    _ = stopped => Ok(()),
                }
            })
        });
        self.running[node] = Some((stop, thread));
    }

    pub fn resume_all(&mut self) {
        (0..self.configs.len()).for_each(|node| self.resume(node));
    }

    pub fn stop(&mut self, node: usize) {
        if let Some((stop, thread)) = self.running[node].take() {
            drop(stop);
            thread.join().expect("no panic").expect("no fatal error");
        }
    }

    pub fn stop_all(&mut self) {
        (0..self.configs.len()).for_each(|node| self.stop(node));
    }

    /// The error with which a node stops by itself.
    pub async fn failure(&mut self, node: usize) -> Error {
        let (_stop, thread) = self.running[node].take().expect("a running node");
        eventually(async || thread.is_finished().then_some(())).await;
        thread.join().expect("no panic").expect_err("a fatal error")
    }

    pub fn direct(&self, node: usize) -> ControlClient<Channel> {
        ControlClient::new(self.channel("gateway", node))
    }

    pub fn credentials(&self, node: &str) -> Credentials {
        credentials(&self.authority, node)
    }

    pub fn channel(&self, caller: &str, node: usize) -> Channel {
        let address = self.configs[node].listen.to_string();
        node_channel(&address, &self.credentials(caller), Expected::CONTROL).expect("an address")
    }

    pub fn as_worker(&self, name: &WorkerName) -> Leader {
        let addresses: Vec<_> = self.configs.iter().map(|it| it.listen.to_string()).collect();
        let new = || {
            Leader::new(&addresses, &self.credentials(&format!("worker:{name}")))
                .expect("addresses")
        };
        self.workers.lock().entry(name.clone()).or_insert_with(new).clone()
    }

    pub async fn leader(&self) -> usize {
        eventually(async || {
            for node in 0..self.configs.len() {
                if self.direct(node).region(()).await.is_ok_and(|reply| reply.get_ref().is_ok()) {
                    return Some(node);
                }
            }
            None
        })
        .await
    }

    /// Waits until the node's own catalog has each of `sandboxes`.
    pub async fn wait_until_it_has(&self, node: usize, sandboxes: &[Sandbox]) {
        let mut direct = self.direct(node);
        for sandbox in sandboxes {
            let get = Get { id: sandbox.id.clone() };
            let found =
                eventually(async || direct.locate(get.clone()).await.ok()?.into_inner().ok());
            assert_eq!(&found.await.sandbox, sandbox);
        }
    }

    /// Registers a worker that offers `base` and has room for `room` sandboxes, and keeps its lease.
    pub async fn worker(&self, name: &str, room: u64) -> Caller {
        let caller = self.worker_without_renewals(name, room).await;
        let client = self.as_worker(&caller.worker);
        let renew = Renew { caller: caller.clone(), cached: None, refusing: None, memory: None };
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(RENEW_EVERY / 4).await;
                _ = client.renew(renew.clone()).await;
            }
        });
        caller
    }

    pub async fn worker_without_renewals(&self, name: &str, room: u64) -> Caller {
        let cluster = self.client.region(()).await.expect("a leader").cluster;
        let offer = offer(name, room);
        let caller = Caller { cluster, worker: offer.name.clone(), incarnation: offer.incarnation };
        let client = self.as_worker(&caller.worker);
        client.register(Register { offer, cluster }).await.expect("registered");
        let template = AddTemplate {
            caller: caller.clone(),
            name: TemplateName::base(),
            snapshot: SnapshotId(rand::random()),
            shape: SHAPE,
            layers: vec![],
            edition: None,
        };
        client.add_template(template).await.expect("a template");
        caller
    }

    pub async fn create(&self, count: usize) -> Vec<Sandbox> {
        let mut sandboxes = Vec::new();
        for _ in 0..count {
            sandboxes.push(self.client.create(create()).await.expect("a sandbox").sandbox);
        }
        sandboxes
    }

    pub async fn publish(&self, caller: &Caller, snapshot: SnapshotId) {
        let layers = vec![LayerUse { id: LayerId { snapshot, part: 0 }, stored_bytes: 100 }];
        let publish = Publish { caller: caller.clone(), snapshot, layers };
        self.as_worker(&caller.worker).publish(publish).await.expect("published");
    }

    pub async fn assignment(&self, caller: &Caller, after: Revision) -> Assignment {
        let poll = Poll { caller: caller.clone(), after, tag: None };
        let news = self.as_worker(&caller.worker).poll(poll).await;
        news.expect("a poll").expect("an assignment").update.assignment
    }

    /// Lists all sandboxes, in small pages.
    pub async fn list(&self) -> Vec<Located> {
        let mut all = Vec::new();
        let mut filter = Filter::default();
        loop {
            let page = self.client.list(List { filter: filter.clone(), limit: 7 }).await;
            let Page { sandboxes, next } = page.expect("a page");
            all.extend(sandboxes);
            filter.after = next;
            if filter.after.is_none() {
                return all;
            }
        }
    }
}

impl Drop for Nodes {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.stop_all();
        }
    }
}

fn credentials(authority: &Authority, node: &str) -> Credentials {
    authority.credentials(&node.parse().expect("a node")).expect("credentials")
}

pub fn offer(name: &str, room: u64) -> Offer {
    Offer {
        name: name.parse().expect("a worker's name"),
        incarnation: Incarnation(rand::random()),
        addresses: Addresses { rpc: "127.0.0.1:1".into(), proxy: "127.0.0.1:2".into() },
        metrics: None,
        capacity: Resources { vcpus: room, memory_mib: room * 512 },
        compat: Compat {
            vmm: "qemu".into(),
            vmm_version: "10.0".into(),
            accelerator: Accelerator::Tcg,
            cpu_class: "qemu64".into(),
            needs: None,
        },
        capabilities: None,
        level: forkyard_catalog::FORMAT_LEVEL,
    }
}

fn new_sandbox() -> NewSandbox {
    let entropy = rand::random();
    NewSandbox::new(SandboxId::from_entropy(entropy), Default::default(), TokenDigest::of(&entropy))
}

pub fn create() -> Create {
    Create {
        new_sandbox: new_sandbox(),
        template: "base".parse().expect("a name"),
        spec: Arc::default(),
        size: Size::default(),
        made_by: None,
        lifetime: HOUR,
        placement: Placement::Auto,
    }
}

pub fn fork(parent: &Sandbox, width: usize, placement: Placement) -> Fork {
    Fork {
        source: Source::Sandbox(parent.id.clone()),
        snapshot: SnapshotId(rand::random()),
        children: (0..width).map(|_| new_sandbox()).collect(),
        lifetime: HOUR,
        placement,
    }
}

#[track_caller]
pub fn rejection<T: std::fmt::Debug>(outcome: Result<T, ControlError>) -> Rejection {
    match outcome {
        Err(ControlError::Rejected(rejection)) => rejection,
        other => panic!("expected a rejection, not {other:?}"),
    }
}

#[track_caller]
pub fn eventually<T>(mut attempt: impl AsyncFnMut() -> Option<T>) -> impl Future<Output = T> {
    let caller = std::panic::Location::caller();
    let waiting = async move {
        loop {
            match attempt().await {
                Some(value) => return value,
                None => tokio::time::sleep(Duration::from_millis(20)).await,
            }
        }
    };
    async move {
        let outcome = tokio::time::timeout(Duration::from_secs(60), waiting).await;
        outcome.unwrap_or_else(|_| panic!("what {caller} waits for took over a minute"))
    }
}
