//! What is asked of the control nodes about the control nodes themselves.
//!
//! Any node gives a `report` and hears an `announce`; only the leader answers the rest. Every
//! request is safe to repeat.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use forkyard_model::{ClusterId, WorkerName};
use serde::{Deserialize, Serialize};
use tonic::transport::Channel;

use crate::control::{Answer, WorkerStatus};
use crate::{Nothing, chain};

include!(concat!(env!("OUT_DIR"), "/forkyard.v1.Operator.rs"));

/// A region may have seven control nodes, and one more so that a node can be added before the one
/// that it replaces is removed.
pub const MAX_CONTROLS: usize = 8;

pub type NodeId = u64;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub id: NodeId,
    pub address: Option<String>,
    /// A member that does not vote is a learner, which is sent the log and counts towards no
    /// quorum.
    pub votes: bool,
}

/// The region's members. A request lists those that the caller knows, and the leader answers once
/// they differ, or with `None` after `POLL_WAIT`.
pub type Members = Vec<Member>;

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum Detail {
    Brief,
    /// Adds the workers and the gateways.
    Nodes,
    /// Also adds the catalog's digest, which costs a pass over the catalog.
    Full,
}

/// One node's own view, which may be stale.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Report {
    pub id: NodeId,
    pub cluster: Option<ClusterId>,
    pub term: u64,
    /// Whether the node leads a quorum.
    pub leads: bool,
    /// Whether the node started with an empty folder and has not caught up, and so does not vote.
    pub filling: bool,
    pub members: Members,
    pub removed: BTreeSet<NodeId>,
    /// `None` for a node that has never been in a region.
    pub last_index: Option<u64>,
    pub applied_index: Option<u64>,
    /// The region's format level, and the highest that this node supports.
    pub level: u32,
    pub supported_level: u32,
    /// The `store` in the node's config.
    pub store: Option<String>,
    /// The `metrics_listen` in the node's config.
    pub metrics: Option<SocketAddr>,
    /// These three are empty in a brief report. Only a leader knows of leases.
    pub digest: Option<Digest>,
    pub workers: Vec<WorkerStatus>,
    pub gateways: Vec<Gateway>,
}

/// What a gateway announces. It is in no log, so each control node remembers it by itself.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Gateway {
    /// The name in the gateway's certificate, which several gateways may share.
    pub name: WorkerName,
    pub metrics: SocketAddr,
    /// The highest format level that the gateway supports. One that knows only level 1 leaves this
    /// at zero.
    #[serde(default)]
    pub level: u32,
}

/// A hash of the catalog at one entry. It is the same on all nodes of one build.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Digest {
    pub index: u64,
    #[serde(with = "serde_bytes")]
    pub bytes: [u8; 32],
}

/// Asks a node for its report, and returns why if there is none.
pub async fn ask(channel: Channel, detail: Detail, within: Duration) -> Result<Report, String> {
    let mut node = operator_client::OperatorClient::new(channel);
    match tokio::time::timeout(within, node.report(detail)).await {
        Ok(report) => Ok(report.map_err(|status| chain(&status))?.into_inner()),
        Err(_) => Err("no answer".to_owned()),
    }
}

/// Makes a node a learner and then a voter, or records a member's new address.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Add {
    pub id: NodeId,
    pub address: String,
}

/// `false` if the node is still catching up after `POLL_WAIT`.
pub type Added = Result<bool, MembershipError>;
pub type Removed = Result<(), MembershipError>;
pub type Upgraded = Result<Levels, MembershipError>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Levels {
    pub before: u32,
    pub after: u32,
}

/// Why the leader will not make a change.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum MembershipError {
    #[error("{0:?} is not a node's address: expected host:port")]
    Address(String),
    #[error(
        "the leader cannot reach a control node at {address} ({cause}); start it first, with \
         `join = true`"
    )]
    Unreachable { address: String, cause: String },
    #[error("the node at {address} has the id {found}, not {id}; check the id and the address")]
    OtherNode { address: String, found: NodeId, id: NodeId },
    #[error(
        "the node at {0} has been in another region, or is forming one; start it with an empty \
         folder and `join = true`"
    )]
    OtherRegion(String),
    #[error("this region has had a control node {0} before; give the new one an id of its own")]
    IdUsed(NodeId),
    #[error("a region has at most {MAX_CONTROLS} control nodes; remove one first")]
    TooMany,
    #[error("this region has never had a control node {0}; `forkyard cluster status` lists them")]
    NoSuchNode(NodeId),
    #[error("control node {0} is the only voter; add another first")]
    LastVoter(NodeId),
    #[error(
        "without control node {id} there would be no quorum, since nodes {absent:?} do not answer \
         or have not caught up; bring those back, or remove them first"
    )]
    NoQuorum { id: NodeId, absent: BTreeSet<NodeId> },
    #[error(
        "the region stays at format level {level}: {}; upgrade or remove each. A worker keeps its \
         old pager while it has sandboxes, so drain and restart one that is upgraded already",
        .nodes.join(", ")
    )]
    Behind { level: u32, nodes: Vec<String> },
    #[error(
        "the region is at format level {level}, and that node supports only {supported}; upgrade it"
    )]
    TooOld { level: u32, supported: u32 },
}
