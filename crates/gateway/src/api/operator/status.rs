//! The region as a whole.

use std::time::Duration;

use axum::Json;
use forkyard_model::Resources;
use forkyard_rpc::control::WorkerStatus;
use forkyard_rpc::operator::{Detail, Member, Report};
use serde::Serialize;
use utoipa::ToSchema;

use super::Operator;

use super::backups::Backup;

/// Past this the leader counts as lost.
const OVERVIEW_WITHIN: Duration = Duration::from_secs(3);

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Region {
    /// Null if no control node answers, or the region has not formed.
    #[serde(rename = "clusterID")]
    cluster_id: Option<String>,
    format_level: Option<u32>,
    /// Null without a quorum. The rest is then as the node with the longest log has it.
    leader: Option<u64>,
    controls: Vec<ControlNode>,
    workers: Vec<Worker>,
    /// Null without a quorum.
    backups: Option<Vec<Backup>>,
    restored_from: Option<Origin>,
}

#[derive(Default, Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct ControlNode {
    /// Null if no node says who the members are.
    id: Option<u64>,
    address: Option<String>,
    role: Option<Role>,
    reachable: bool,
    /// Why it is not reachable, or does not vote yet.
    trouble: Option<String>,
    applied_index: Option<u64>,
    /// How many entries fewer it has applied than the node that is furthest on.
    lag: Option<u64>,
    /// Of its catalog at `digestIndex`. Nodes of one build have the same at the same index.
    digest: Option<String>,
    digest_index: Option<u64>,
    /// The highest format level that it supports.
    supported_level: Option<u32>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = ControlRole)]
pub enum Role {
    Leader,
    Follower,
    Learner,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Worker {
    name: String,
    state: WorkerState,
    draining: bool,
    /// Why it takes no new work.
    refusing: Option<String>,
    /// Since it last renewed its lease. Null if this leader has had no renewal from it.
    lease_age_ms: Option<u64>,
    sandboxes: usize,
    /// How many snapshots' objects it keeps from being collected.
    holds: usize,
    supported_level: u32,
    /// What its sandboxes may reserve in all.
    capacity: Room,
    reserved: Room,
    /// What runs its guests: `qemu` or `firecracker`.
    vmm: String,
}

#[derive(Serialize, ToSchema)]
#[schema(as = WorkerRoom)]
pub struct Room {
    vcpus: u64,
    #[serde(rename = "memoryMiB")]
    memory_mib: u64,
}

impl From<Resources> for Room {
    fn from(Resources { vcpus, memory_mib }: Resources) -> Self {
        Self { vcpus, memory_mib }
    }
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum WorkerState {
    Answering,
    Silent,
}

impl From<WorkerStatus> for Worker {
    fn from(worker: WorkerStatus) -> Self {
        Self {
            name: worker.offer.name.to_string(),
            state: if worker.silent { WorkerState::Silent } else { WorkerState::Answering },
            draining: worker.draining,
            refusing: worker.refusing,
            lease_age_ms: worker.lease_age.map(|age| age.as_millis() as u64),
            sandboxes: worker.sandboxes,
            holds: worker.holds,
            supported_level: worker.offer.level,
            capacity: worker.offer.capacity.into(),
            reserved: worker.reserved.into(),
            vmm: worker.offer.compat.vmm,
        }
    }
}

#[derive(Serialize, ToSchema)]
#[schema(as = RestoredFrom)]
pub struct Origin {
    #[serde(rename = "clusterID")]
    cluster_id: Option<String>,
    #[serde(rename = "backupID")]
    backup_id: String,
    /// That region and those that it was restored from. While any is listed, nothing is collected.
    unretired: Vec<String>,
}

/// Show the control nodes, the workers and the backups, with or without a quorum
#[utoipa::path(get, path = "/region",
    responses((status = 200, description = "As much as can be found out", body = Region)),
)]
pub async fn get_region(Operator { control, .. }: Operator) -> Json<Region> {
    let reports = control.reports(Detail::Full).await;
    let answers = reports.iter().filter_map(|(_, report)| report.as_ref().ok());
    let view = answers.max_by_key(|it| (it.leads, it.cluster.is_some(), it.term, it.last_index));
    let overview = match view {
        Some(view) if view.leads => {
            tokio::time::timeout(OVERVIEW_WITHIN, control.overview(())).await.ok()
        }
        _ => None,
    };
    let overview = overview.and_then(Result::ok);
    let leader = view.filter(|_| overview.is_some()).map(|view| view.id);
    let controls = match view.filter(|view| !view.members.is_empty()) {
        Some(view) => members(view, leader, &reports),
        None => reports.iter().map(|(address, report)| stranger(address, report)).collect(),
    };
    let (workers, backups, restore_origin) = match overview {
        Some(it) => (it.workers, Some(it.backups), it.restore_origin),
        None => (view.map(|view| view.workers.clone()).unwrap_or_default(), None, None),
    };
    Json(Region {
        cluster_id: view.and_then(|view| view.cluster).map(|id| id.to_string()),
        format_level: view.map(|view| view.level),
        leader,
        controls,
        workers: workers.into_iter().map(Into::into).collect(),
        backups: backups.map(|backups| backups.into_iter().map(Into::into).collect()),
        restored_from: restore_origin.map(|restore_origin| Origin {
            cluster_id: restore_origin.regions.first().map(ToString::to_string),
            backup_id: restore_origin.backup.to_string(),
            unretired: restore_origin.unretired.iter().map(ToString::to_string).collect(),
        }),
    })
}

type Heard = (String, Result<Report, String>);

fn members(view: &Report, leader: Option<u64>, reports: &[Heard]) -> Vec<ControlNode> {
    let answers = reports.iter().filter_map(|(_, report)| report.as_ref().ok());
    let ours = answers.filter(|it| it.cluster.is_none() || it.cluster == view.cluster);
    let furthest = ours.clone().filter_map(|report| report.applied_index).max();
    let described = |&Member { id, ref address, votes }: &Member| {
        let node = match ours.clone().find(|report| report.id == id) {
            Some(report) => answering(report, furthest),
            None => {
                let heard = reports.iter().find(|(asked, _)| Some(asked) == address.as_ref());
                let trouble = heard.map(|(_, report)| match report {
                    Ok(_) => "another node has its address".to_owned(),
                    Err(cause) => cause.clone(),
                });
                ControlNode { trouble, ..ControlNode::default() }
            }
        };
        let role = match votes {
            _ if leader == Some(id) => Role::Leader,
            true => Role::Follower,
            false => Role::Learner,
        };
        ControlNode { id: Some(id), address: address.clone(), role: Some(role), ..node }
    };
    view.members.iter().map(described).collect()
}

fn stranger(address: &str, report: &Result<Report, String>) -> ControlNode {
    let node = match report {
        Ok(report) => answering(report, None),
        Err(cause) => ControlNode { trouble: Some(cause.clone()), ..ControlNode::default() },
    };
    ControlNode { address: Some(address.to_owned()), ..node }
}

fn answering(report: &Report, furthest: Option<u64>) -> ControlNode {
    ControlNode {
        id: Some(report.id),
        reachable: true,
        trouble: report.filling.then(|| "it does not vote until it has caught up".to_owned()),
        applied_index: report.applied_index,
        lag: furthest.map(|at| at.saturating_sub(report.applied_index.unwrap_or(0))),
        digest: report.digest.map(|digest| hex::encode(digest.bytes)),
        digest_index: report.digest.map(|digest| digest.index),
        supported_level: Some(report.supported_level),
        ..ControlNode::default()
    }
}
