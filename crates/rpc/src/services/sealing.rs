//! How the nodes agree on the key that the region writes with. Only keys' ids are ever sent.
//!
//! Each gateway and worker keeps one `follow` call open at the leader. The call tells the leader
//! which keys that node has, and tells the node which key the region has chosen.

use forkyard_model::{Encryption, SealingKeyId, WorkerName};
use serde::{Deserialize, Serialize};

use crate::Nothing;
use crate::control::Answer;

include!(concat!(env!("OUT_DIR"), "/forkyard.v1.Sealing.rs"));

/// The region's choice of key, which is `None` while the region does not encrypt.
pub type Choice = Option<Encryption>;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Follow {
    /// The caller's keys, in the order of its file.
    pub keys: Vec<SealingKeyId>,
    /// If set, the leader answers once the choice is not `known`, or else after `POLL_WAIT`.
    pub waits: bool,
    pub known: Choice,
}

/// One control node's own view. Any node answers, with no quorum.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct View {
    pub choice: Choice,
    /// The keys in the node's `control.keys`, or `None` if it has no store and so needs none.
    pub keys: Option<Vec<SealingKeyId>>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum NodeName {
    Control(u64),
    Gateway(WorkerName),
    Worker(WorkerName),
}

impl std::fmt::Display for NodeName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Control(id) => write!(f, "control node {id}"),
            Self::Gateway(name) => write!(f, "gateway {name}"),
            Self::Worker(name) => write!(f, "worker {name}"),
        }
    }
}

/// Each node with its keys, or with `None` if it does not answer.
pub type KeysByNode = Vec<(NodeName, Option<Vec<SealingKeyId>>)>;

/// The nodes that are not known to have `key`.
pub fn lacking(keys_by_node: &KeysByNode, key: SealingKeyId) -> impl Iterator<Item = &NodeName> {
    let lacks = move |keys: &Option<Vec<_>>| keys.as_ref().is_none_or(|keys| !keys.contains(&key));
    keys_by_node.iter().filter(move |(_, keys)| lacks(keys)).map(|(node_name, _)| node_name)
}
