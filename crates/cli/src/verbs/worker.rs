//! `worker drain`, `undrain` and `remove`.

use std::collections::{BTreeMap, BTreeSet};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use forkyard_api_types::Extensible::Known;
use forkyard_api_types::{DrainStatus, MoveState, MoveStatus, WorkerState};
use forkyard_model::{SandboxId, WorkerName};
use futures::{StreamExt, TryStreamExt, stream};
use reqwest::StatusCode;
use serde::Serialize;
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::FAILED;

use crate::client::{Api, Failure};
use crate::options::{Shared, duration};
use crate::terminal::{Progress, print, print_error, printable};

const LOOK_EVERY: Duration = Duration::from_millis(250);
const LOOKS_AT_ONCE: usize = 16;

#[derive(clap::Subcommand)]
pub enum WorkerVerb {
    /// Move a worker's sandboxes to others, and say where each went and how long it was paused
    Drain(Drain),
    /// Call a drain off, so that the worker takes work again
    Undrain(Named),
    /// Forget a worker that is empty, or lost with all that it ran
    Remove(Named),
}

#[derive(clap::Args)]
pub struct Named {
    /// The worker's name
    name: WorkerName,
    #[command(flatten)]
    shared: Shared,
}

#[derive(clap::Args)]
pub struct Drain {
    #[command(flatten)]
    worker: Named,
    /// Stop following once all that is left has been unable to move for this long
    #[arg(long, value_name = "TIME", value_parser = duration, default_value = "30s")]
    patience: Duration,
}

/// What became of one sandbox.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct MoveReport {
    #[serde(rename = "sandboxID")]
    sandbox_id: SandboxId,
    /// The outcome is `moved`, `paused` or `ended`, or `stuck` if the sandbox is still on the
    /// worker.
    outcome: &'static str,
    #[serde(rename = "workerID")]
    worker_id: Option<WorkerName>,
    paused_ms: Option<u64>,
    start_ms: Option<u64>,
    reason: Option<String>,
    /// True if the sandbox is not running, or has not left, though nobody asked for that.
    failed: bool,
}

impl WorkerVerb {
    pub(crate) async fn run(self) -> Result<ExitCode> {
        let Named { name, shared } = match self {
            Self::Drain(drain) => return drain.run().await,
            Self::Undrain(it) => it.shared.api()?.set_draining(&it.name, false).await.map(|()| it),
            Self::Remove(it) => it.shared.api()?.remove_worker(&it.name).await.map(|()| it),
        }?;
        shared.report(&json!({"worker": name}), String::new)?;
        Ok(ExitCode::SUCCESS)
    }
}

impl Drain {
    async fn run(self) -> Result<ExitCode> {
        let Named { name, shared } = &self.worker;
        let api = shared.api()?;
        let before = api.remaining(name).await?.sandboxes;
        let mut followed: BTreeSet<_> = before.into_iter().map(|it| it.sandbox_id).collect();
        api.set_draining(name, true).await?;

        let progress = Progress::of_items("Moving", followed.len());
        let mut move_reports = Vec::new();
        let mut blocked_since = BTreeMap::new();
        let left = loop {
            let left = api.remaining(name).await?;
            let here: BTreeSet<_> = left.sandboxes.iter().map(|it| it.sandbox_id.clone()).collect();
            let gone =
                stream::iter(followed.difference(&here)).map(|id| move_report(&api, id, name));
            let found: Vec<_> = gone.buffered(LOOKS_AT_ONCE).try_collect().await?;
            for move_report in found.into_iter().flatten() {
                followed.remove(&move_report.sandbox_id);
                progress.counter()(1);
                progress.around(|| self.print_report(&move_report))?;
                move_reports.push(move_report);
            }
            followed.extend(here.iter().cloned());
            if followed.len() == here.len() && self.is_over(&left, &mut blocked_since) {
                break left;
            }
            sleep(LOOK_EVERY).await;
        };
        drop(progress);

        let is_empty = left.sandboxes.is_empty() && left.uploads == 0;
        for remaining in left.sandboxes {
            let stuck = MoveReport::of(&remaining.sandbox_id, "stuck", remaining.obstacle, true);
            self.print_report(&stuck)?;
            move_reports.push(stuck);
        }
        match (is_empty, left.worker.draining) {
            (true, _) => {}
            (false, false) => print_error(&format!("the drain of {name} was called off")),
            (false, true) => print_error(&format!(
                "{name} is {} and not empty, with {} uploads unfinished; it goes on draining until \
                 `forkyard worker undrain {name}`",
                left.worker.state, left.uploads
            )),
        }
        let result = json!({"worker": name, "empty": is_empty, "sandboxes": move_reports});
        shared.report(&result, String::new)?;
        let failed = !is_empty || move_reports.iter().any(|move_report| move_report.failed);
        Ok(if failed { FAILED.into() } else { ExitCode::SUCCESS })
    }

    /// Whether waiting longer is of no use. An obstacle comes and goes as a move is tried again.
    fn is_over(
        &self,
        left: &DrainStatus,
        blocked_since: &mut BTreeMap<SandboxId, Instant>,
    ) -> bool {
        let stuck = left.sandboxes.iter().filter(|it| it.obstacle.is_some()).filter(|it| {
            let since = blocked_since.entry(it.sandbox_id.clone()).or_insert_with(Instant::now);
            since.elapsed() >= self.patience
        });
        let is_uploading = left.uploads > 0 && left.worker.state == WorkerState::Answering.into();
        let all_stuck = stuck.count() == left.sandboxes.len();
        !left.worker.draining || all_stuck && !(left.sandboxes.is_empty() && is_uploading)
    }

    fn print_report(&self, move_report: &MoveReport) -> Result<()> {
        let mut line = format!("{} {}", move_report.sandbox_id, move_report.outcome);
        line.extend(move_report.worker_id.as_ref().map(|worker| format!(" to {worker}")));
        line.extend(move_report.paused_ms.map(|millis| format!(", paused for {millis} ms")));
        line.extend(move_report.reason.as_ref().map(|reason| format!(": {reason}")));
        if self.worker.shared.json { Ok(()) } else { print(&(printable(&line) + "\n")) }
    }
}

impl MoveReport {
    fn of(id: &SandboxId, outcome: &'static str, reason: Option<String>, failed: bool) -> Self {
        let worker_id = None;
        let paused_ms = None;
        let start_ms = None;
        Self { sandbox_id: id.clone(), outcome, worker_id, paused_ms, start_ms, reason, failed }
    }
}

/// Reports on a sandbox that has left `drained`. Returns `None` while it is on its way.
async fn move_report(
    api: &Api,
    id: &SandboxId,
    drained: &WorkerName,
) -> Result<Option<MoveReport>> {
    let MoveStatus { state, worker_id, from, paused_ms, start_ms, last_failure, .. } =
        match api.move_status(id).await {
            Err(error) if Failure::status(&error) == Some(StatusCode::NOT_FOUND) => {
                return Ok(Some(MoveReport::of(id, "ended", Some(error.to_string()), false)));
            }
            move_status => move_status?,
        };
    let worker_id = Some(worker_id);
    let was_moved = from.as_ref() == Some(drained);
    Ok(match state {
        Known(MoveState::Moving) => None,
        Known(MoveState::Paused) => {
            Some(MoveReport::of(id, "paused", last_failure.clone(), last_failure.is_some()))
        }
        Known(MoveState::Running) if was_moved => Some(MoveReport {
            worker_id,
            paused_ms,
            start_ms,
            ..MoveReport::of(id, "moved", None, false)
        }),
        Known(MoveState::Running) => {
            Some(MoveReport { worker_id, ..MoveReport::of(id, "moved", None, false) })
        }
        _ => {
            let reason = Some("that worker has fallen silent".to_owned());
            Some(MoveReport { worker_id, ..MoveReport::of(id, "moved", reason, true) })
        }
    })
}
