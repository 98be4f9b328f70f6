//! The region as a whole.

use std::time::Duration;

use axum::Json;
use forkyard_api_types::{
    ControlNode, ControlRole, RegionStatus, RestoredFrom, Worker, WorkerMemory, WorkerResources,
    WorkerState,
};
use forkyard_model::Resources;
use forkyard_rpc::control::WorkerStatus;
use forkyard_rpc::operator::{Detail, Member, Report};

use super::Operator;

use super::backups::describe_backup;

/// A leader that takes longer than this to give its overview counts as lost.
const OVERVIEW_WITHIN: Duration = Duration::from_secs(3);

pub fn describe_worker(worker: WorkerStatus) -> Worker {
    let resources = |Resources { vcpus, memory_mib }| WorkerResources { vcpus, memory_mib };
    let state = if worker.silent { WorkerState::Silent } else { WorkerState::Answering };
    let memory = worker.memory.filter(|_| !worker.silent).map(|memory| WorkerMemory {
        budget_bytes: memory.budget_bytes,
        used_bytes: memory.used_bytes,
        shared_bytes: memory.shared_bytes,
        spilled_bytes: memory.spilled_bytes,
    });
    Worker {
        name: worker.offer.name.to_string(),
        state: state.into(),
        draining: worker.draining,
        refusing: worker.refusing,
        lease_age_ms: worker.lease_age.map(|age| age.as_millis() as u64),
        sandboxes: worker.sandboxes,
        holds: worker.holds,
        supported_level: worker.offer.level,
        capacity: resources(worker.offer.capacity),
        reserved: resources(worker.reserved),
        memory,
        vmm: worker.offer.compat.vmm,
    }
}

/// Show the control nodes, the workers and the backups, with or without a quorum
#[utoipa::path(get, path = "/region",
    responses((status = 200, description = "As much of the region's status as can be found out", body = RegionStatus)),
)]
pub async fn get_region(Operator { control, .. }: Operator) -> Json<RegionStatus> {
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
        None => reports.iter().map(|(address, report)| unconfirmed_node(address, report)).collect(),
    };
    let (workers, backups, restore_origin) = match overview {
        Some(it) => (it.workers, Some(it.backups), it.restore_origin),
        None => (view.map(|view| view.workers.clone()).unwrap_or_default(), None, None),
    };
    Json(RegionStatus {
        cluster_id: view.and_then(|view| view.cluster).map(|id| id.to_string()),
        format_level: view.map(|view| view.level),
        leader,
        controls,
        workers: workers.into_iter().map(describe_worker).collect(),
        backups: backups.map(|backups| backups.into_iter().map(describe_backup).collect()),
        restored_from: restore_origin.map(|restore_origin| RestoredFrom {
            cluster_id: restore_origin.regions.first().map(ToString::to_string),
            backup_id: restore_origin.backup.to_string(),
            unretired: restore_origin.unretired.iter().map(ToString::to_string).collect(),
        }),
    })
}

type NodeReport = (String, Result<Report, String>);

fn members(view: &Report, leader: Option<u64>, reports: &[NodeReport]) -> Vec<ControlNode> {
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
            _ if leader == Some(id) => ControlRole::Leader,
            true => ControlRole::Follower,
            false => ControlRole::Learner,
        };
        ControlNode { id: Some(id), address: address.clone(), role: Some(role.into()), ..node }
    };
    view.members.iter().map(described).collect()
}

fn unconfirmed_node(address: &str, report: &Result<Report, String>) -> ControlNode {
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
