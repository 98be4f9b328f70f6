//! The control nodes that a client knows of, and which of them it believes to lead.
//!
//! A client starts with the nodes in its config, and never forgets them. The leader's list of
//! members and the hints in refusals add the others.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use forkyard_tls::{Credentials, Expected};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;
use tokio::time::sleep;
use tonic::transport::Channel;

use crate::control::ClusterId;
use crate::operator::{Detail, Member, NodeId, Report, ask};
use crate::{InvalidAddress, node_channel};

/// Hints cannot make a client know more nodes than this.
const MAX_NODES: usize = 64;
/// Once a call has waited this long, the other nodes are asked whether one of them leads.
const OVERDUE: Duration = Duration::from_millis(500);
const PROBE_EVERY: Duration = Duration::from_millis(100);
const PROBE_WITHIN: Duration = Duration::from_millis(500);

pub struct Node {
    pub address: String,
    pub channel: Channel,
    /// The id that the node last reported. One node may be known under two addresses.
    id: Mutex<Option<NodeId>>,
}

impl Node {
    fn at(address: &str, credentials: &Credentials) -> Result<Arc<Self>, InvalidAddress> {
        let channel = node_channel(address, credentials, Expected::CONTROL)?;
        Ok(Arc::new(Self { address: address.trim().to_owned(), channel, id: Mutex::default() }))
    }

    fn is(&self, other: &Self) -> bool {
        let id = *self.id.lock();
        self.address == other.address || id.is_some() && id == *other.id.lock()
    }
}

pub struct Nodes {
    pub credentials: Credentials,
    configured: Vec<Arc<Node>>,
    /// Every known node, with the members first. The list is never empty.
    known: Mutex<Vec<Arc<Node>>>,
    /// The node that calls try first.
    current: Mutex<Arc<Node>>,
    /// The node that answered last.
    answered: watch::Sender<Arc<Node>>,
    /// The node that a probe last found leading.
    found: watch::Sender<Arc<Node>>,
    /// The cluster and the term in which that node led.
    newest: Mutex<(Option<ClusterId>, u64)>,
    probe_wanted: Notify,
}

impl Nodes {
    pub fn new(addresses: &[String], credentials: &Credentials) -> Result<Self, InvalidAddress> {
        let configured: Vec<_> =
            addresses.iter().map(|it| Node::at(it, credentials)).collect::<Result<_, _>>()?;
        let first = configured.first().ok_or(InvalidAddress(String::new()))?.clone();
        Ok(Self {
            credentials: credentials.clone(),
            known: Mutex::new(configured.clone()),
            configured,
            current: Mutex::new(first.clone()),
            answered: watch::Sender::new(first.clone()),
            found: watch::Sender::new(first),
            newest: Mutex::default(),
            probe_wanted: Notify::new(),
        })
    }

    pub fn known(&self) -> Vec<Arc<Node>> {
        self.known.lock().clone()
    }

    pub fn current(&self) -> Arc<Node> {
        self.current.lock().clone()
    }

    pub fn answered(&self, node: &Arc<Node>) {
        *self.current.lock() = node.clone();
        self.answered.send_replace(node.clone());
    }

    /// Makes other calls start from `next`, unless one of them has found the leader meanwhile.
    pub fn skip_failed(&self, failed: &Arc<Node>, next: &Arc<Node>) {
        let mut current = self.current.lock();
        if Arc::ptr_eq(&current, failed) {
            *current = next.clone();
        }
    }

    pub fn learn(&self, address: &str) -> Option<Arc<Node>> {
        let mut known = self.known.lock();
        if let Some(node) = known.iter().find(|node| node.address == address) {
            return Some(node.clone());
        }
        let node = Node::at(address, &self.credentials).ok().filter(|_| known.len() < MAX_NODES)?;
        known.push(node.clone());
        Some(node)
    }

    pub fn set_members(&self, members: &[Member]) {
        let addresses = members.iter().filter_map(|member| member.address.as_deref());
        let mut nodes: Vec<_> = addresses.filter_map(|address| self.learn(address)).collect();
        for node in &self.configured {
            if nodes.iter().all(|member| member.address != node.address) {
                nodes.push(node.clone());
            }
        }
        *self.known.lock() = nodes;
    }

    /// The next node to answer any call, other than `node`.
    pub async fn answer_from_other_than(&self, node: &Node) -> Arc<Node> {
        next_other_than(node, self.answered.subscribe()).await
    }

    /// Resolves once a node other than `node` says that it leads. A leader that has stalled or is
    /// cut off would otherwise delay a call long after its successor could answer.
    pub async fn successor_of(&self, node: &Node) -> Arc<Node> {
        sleep(OVERDUE).await;
        let request_probes = async {
            loop {
                self.probe_wanted.notify_one();
                sleep(PROBE_EVERY).await;
            }
        };
        tokio::select! {
            successor = next_other_than(node, self.found.subscribe()) => successor,
            never = request_probes => never,
        }
    }

    /// Looks for the leader while any call is overdue, at one pace however many are.
    pub async fn probe_for_leader(self: &Arc<Self>) -> Infallible {
        let mut asking = JoinSet::new();
        loop {
            self.probe_wanted.notified().await;
            while asking.try_join_next().is_some() {}
            for node in self.known() {
                let nodes = self.clone();
                asking.spawn(async move {
                    let report = ask(node.channel.clone(), Detail::Brief, PROBE_WITHIN).await;
                    report.map(|report| nodes.record_report(node, &report))
                });
            }
            sleep(PROBE_EVERY).await;
        }
    }

    fn record_report(&self, node: Arc<Node>, report: &Report) {
        *node.id.lock() = Some(report.id);
        let mut newest = self.newest.lock();
        // Terms are compared because a leader that is cut off takes a while to find out.
        if report.leads && (report.cluster != newest.0 || report.term >= newest.1) {
            *newest = (report.cluster, report.term);
            self.found.send_replace(node);
        }
    }
}

async fn next_other_than(node: &Node, mut nodes: watch::Receiver<Arc<Node>>) -> Arc<Node> {
    while nodes.changed().await.is_ok() {
        let other = nodes.borrow_and_update().clone();
        if !other.is(node) {
            return other;
        }
    }
    std::future::pending().await
}
