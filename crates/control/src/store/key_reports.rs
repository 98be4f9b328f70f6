//! Which sealing keys each gateway and worker has reported to this leader. It is only in memory.

use std::collections::BTreeMap;
use std::time::Duration;

use forkyard_model::SealingKeyId;
use forkyard_rpc::sealing::{Choice, KeysByNode, NodeName};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;

/// A node's report expires this long after its call. A new leader has heard from every node by
/// then.
pub const HEARD_WITHIN: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct KeyReports {
    /// When each node last reported its keys. Gateways may share a name, so the keys are part of
    /// what tells nodes apart.
    pub heard: Mutex<BTreeMap<(NodeName, Vec<SealingKeyId>), Instant>>,
    /// The current choice, whose changes wake the open calls.
    pub choice: watch::Sender<Choice>,
}

impl KeyReports {
    pub fn heard(&self) -> KeysByNode {
        let mut heard = self.heard.lock();
        heard.retain(|_, at| at.elapsed() < HEARD_WITHIN);
        heard.keys().map(|(node_name, keys)| (node_name.clone(), Some(keys.clone()))).collect()
    }
}
