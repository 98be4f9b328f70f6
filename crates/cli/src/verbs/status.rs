//! `cluster status`.

use anyhow::Result;
use forkyard_api_types::{ControlNode, RegionStatus, Worker, WorkerMemory};

use crate::options::Shared;
use crate::terminal::table::{NOTHING, bytes, table};
use crate::terminal::{note, printable};

const CONTROLS: [&str; 7] = ["CONTROL", "ADDRESS", "ROLE", "LAG", "INDEX", "DIGEST", "NOTE"];
const WORKERS: [&str; 10] = [
    "WORKER",
    "STATE",
    "LEASE AGE",
    "SANDBOXES",
    "HOLDS",
    "BUDGET",
    "USED",
    "SHARED",
    "SPILLED",
    "NOTE",
];
const DIGEST_CHARS: usize = 12;

pub async fn show(shared: &Shared) -> Result<()> {
    let status = shared.api()?.status().await?;
    if status.fields.leader.is_none() && !shared.json {
        note(
            "no control node leads a quorum, so changes are refused and this may be out of date; \
             running sandboxes go on, unless they chose failover",
        );
    }
    shared.report(&status, || text(&status.fields))
}

fn text(status: &RegionStatus) -> String {
    let mut summary = format!(
        "cluster {}, format level {}, leader {}, backups {}",
        cell(status.cluster_id.as_ref()),
        cell(status.format_level),
        cell(status.leader),
        cell(status.backups.as_ref().map(Vec::len)),
    );
    if let Some(origin) = &status.restored_from {
        summary += &format!(", restored from {}", cell(origin.cluster_id.as_ref()));
        if !origin.unretired.is_empty() {
            let unretired = origin.unretired.join(", ");
            summary += &format!("\nnothing is collected until these are retired: {unretired}");
        }
    }
    let controls = table(CONTROLS, status.controls.iter().map(control));
    let workers = table(WORKERS, status.workers.iter().map(worker));
    format!("{}\n\n{controls}\n{workers}", printable(&summary))
}

fn control(node: &ControlNode) -> [String; 7] {
    [
        cell(node.id),
        cell(node.address.as_ref()),
        cell(node.role.as_ref()),
        cell(node.lag),
        cell(node.digest_index),
        cell(node.digest.as_ref()).chars().take(DIGEST_CHARS).collect(),
        node.trouble.clone().unwrap_or_default(),
    ]
}

fn worker(worker: &Worker) -> [String; 10] {
    let draining = worker.draining.then(|| "draining".to_owned());
    let refusing = worker.refusing.as_ref().map(|why| format!("refusing work: {why}"));
    let memory = |figure: fn(WorkerMemory) -> u64| {
        worker.memory.map(figure).map_or("unknown".to_owned(), bytes)
    };
    [
        worker.name.clone(),
        worker.state.to_string(),
        cell(worker.lease_age_ms.map(|age| format!("{:.1}s", age as f64 / 1000.0))),
        worker.sandboxes.to_string(),
        worker.holds.to_string(),
        memory(|it| it.budget_bytes),
        memory(|it| it.used_bytes),
        memory(|it| it.shared_bytes),
        memory(|it| it.spilled_bytes),
        draining.into_iter().chain(refusing).collect::<Vec<_>>().join("; "),
    ]
}

fn cell(value: Option<impl ToString>) -> String {
    value.map_or(NOTHING.to_owned(), |value| value.to_string())
}
