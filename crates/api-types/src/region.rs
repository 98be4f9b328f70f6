//! The region as a whole: its control nodes, its format level and its monitoring.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Backup, Extensible, Time, Worker};

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = Region)]
pub struct RegionStatus {
    /// The id is null if no control node answers, or the region has not formed.
    #[serde(rename = "clusterID")]
    pub cluster_id: Option<String>,
    pub format_level: Option<u32>,
    /// The leader is null without a quorum. The other fields then come from the node with the
    /// longest log.
    pub leader: Option<u64>,
    pub controls: Vec<ControlNode>,
    pub workers: Vec<Worker>,
    /// The backups are null without a quorum.
    pub backups: Option<Vec<Backup>>,
    pub restored_from: Option<RestoredFrom>,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct ControlNode {
    /// The id is null if no node says who the members are.
    pub id: Option<u64>,
    pub address: Option<String>,
    #[schema(value_type = Option<ControlRole>)]
    pub role: Option<Extensible<ControlRole>>,
    pub reachable: bool,
    /// Says why the node is not reachable, or does not vote yet.
    pub trouble: Option<String>,
    pub applied_index: Option<u64>,
    /// The node has applied this many entries fewer than the node that is furthest on.
    pub lag: Option<u64>,
    /// The digest of the node's catalog at `digestIndex`. Nodes of one build have the same digest
    /// at the same index.
    pub digest: Option<String>,
    pub digest_index: Option<u64>,
    /// The node supports format levels up to this one.
    pub supported_level: Option<u32>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ControlRole {
    Leader,
    Follower,
    Learner,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct RestoredFrom {
    #[serde(rename = "clusterID")]
    pub cluster_id: Option<String>,
    #[serde(rename = "backupID")]
    pub backup_id: String,
    /// Of the old region and those that it was restored from, these are not retired yet. While any
    /// is listed, nothing is collected.
    pub unretired: Vec<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ControlRequest {
    /// All other nodes reach the control node at this `host:port`.
    pub address: String,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = Upgrade)]
pub struct UpgradeResult {
    pub format_level: u32,
    pub previous_level: u32,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct TimedStart {
    /// The sandbox was ready at this time.
    pub at: Time,
    /// The kind is `create`, `fork` or `resume`.
    pub kind: String,
    /// The sandbox landed on the `same-host` or an `other-host`. The placement is null for a
    /// create.
    pub placement: Option<String>,
    /// The total counts from the request. What the three phases leave of it went to the commit, and
    /// to the hops between nodes.
    pub total_ms: f64,
    pub wait_ms: f64,
    pub restore_ms: f64,
    pub handshake_ms: f64,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct TargetGroup {
    /// The list has one `host:port`.
    pub targets: Vec<String>,
    pub labels: TargetLabels,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct TargetLabels {
    /// The role is `control`, `gateway` or `worker`.
    pub role: String,
    pub node: String,
}
