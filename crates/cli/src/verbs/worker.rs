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
use crate::terminal::{Progress, complain, print, printable};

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
struct Fate {
    #[serde(rename = "sandboxID")]
    sandbox_id: SandboxId,
    /// `moved`, `paused` or `ended`, or `stuck` if it is still there.
    outcome: &'static str,
    #[serde(rename = "workerID")]
    worker_id: Option<WorkerName>,
    paused_ms: Option<u64>,
    start_ms: Option<u64>,
    reason: Option<String>,
    /// It is not running, or has not left, though nobody asked for that.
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
        let (mut fates, mut hindered_since) = (Vec::new(), BTreeMap::new());
        let left = loop {
            let left = api.remaining(name).await?;
            let here: BTreeSet<_> = left.sandboxes.iter().map(|it| it.sandbox_id.clone()).collect();
            let gone = stream::iter(followed.difference(&here)).map(|id| fate(&api, id, name));
            let found: Vec<_> = gone.buffered(LOOKS_AT_ONCE).try_collect().await?;
            for fate in found.into_iter().flatten() {
                followed.remove(&fate.sandbox_id);
                progress.counter()(1);
                progress.around(|| self.tell(&fate))?;
                fates.push(fate);
            }
            followed.extend(here.iter().cloned());
            if followed.len() == here.len() && self.is_over(&left, &mut hindered_since) {
                break left;
            }
            sleep(LOOK_EVERY).await;
        };
        drop(progress);

        let is_empty = left.sandboxes.is_empty() && left.uploads == 0;
        for resident in left.sandboxes {
            let stuck = Fate::of(&resident.sandbox_id, "stuck", resident.obstacle, true);
            self.tell(&stuck)?;
            fates.push(stuck);
        }
        match (is_empty, left.worker.draining) {
            (true, _) => {}
            (false, false) => complain(&format!("the drain of {name} was called off")),
            (false, true) => complain(&format!(
                "{name} is {} and not empty, with {} uploads unfinished; it goes on draining until \
                 `forkyard worker undrain {name}`",
                left.worker.state, left.uploads
            )),
        }
        let result = json!({"worker": name, "empty": is_empty, "sandboxes": fates});
        shared.report(&result, String::new)?;
        let failed = !is_empty || fates.iter().any(|fate| fate.failed);
        Ok(if failed { FAILED.into() } else { ExitCode::SUCCESS })
    }

    /// Whether waiting longer is of no use. An obstacle comes and goes as a move is tried again.
    fn is_over(
        &self,
        left: &DrainStatus,
        hindered_since: &mut BTreeMap<SandboxId, Instant>,
    ) -> bool {
        let stuck = left.sandboxes.iter().filter(|it| it.obstacle.is_some()).filter(|it| {
            let since = hindered_since.entry(it.sandbox_id.clone()).or_insert_with(Instant::now);
            since.elapsed() >= self.patience
        });
        let is_uploading = left.uploads > 0 && left.worker.state == WorkerState::Answering.into();
        let all_stuck = stuck.count() == left.sandboxes.len();
        !left.worker.draining || all_stuck && !(left.sandboxes.is_empty() && is_uploading)
    }

    fn tell(&self, fate: &Fate) -> Result<()> {
        let mut line = format!("{} {}", fate.sandbox_id, fate.outcome);
        line.extend(fate.worker_id.as_ref().map(|worker| format!(" to {worker}")));
        line.extend(fate.paused_ms.map(|millis| format!(", paused for {millis} ms")));
        line.extend(fate.reason.as_ref().map(|reason| format!(": {reason}")));
        if self.worker.shared.json { Ok(()) } else { print(&(printable(&line) + "\n")) }
    }
}

impl Fate {
    fn of(id: &SandboxId, outcome: &'static str, reason: Option<String>, failed: bool) -> Self {
        let (worker_id, paused_ms, start_ms) = (None, None, None);
        Self { sandbox_id: id.clone(), outcome, worker_id, paused_ms, start_ms, reason, failed }
    }
}

/// Of a sandbox that has left `drained`. `None` while it is on its way.
async fn fate(api: &Api, id: &SandboxId, drained: &WorkerName) -> Result<Option<Fate>> {
    let MoveStatus { state, worker_id, from, paused_ms, start_ms, setback, .. } =
        match api.passage(id).await {
            Err(error) if Failure::status(&error) == Some(StatusCode::NOT_FOUND) => {
                return Ok(Some(Fate::of(id, "ended", Some(error.to_string()), false)));
            }
            passage => passage?,
        };
    let (worker_id, was_moved) = (Some(worker_id), from.as_ref() == Some(drained));
    Ok(match state {
        Known(MoveState::Moving) => None,
        Known(MoveState::Paused) => {
            Some(Fate::of(id, "paused", setback.clone(), setback.is_some()))
        }
        Known(MoveState::Running) if was_moved => {
            Some(Fate { worker_id, paused_ms, start_ms, ..Fate::of(id, "moved", None, false) })
        }
        Known(MoveState::Running) => Some(Fate { worker_id, ..Fate::of(id, "moved", None, false) }),
        _ => {
            let reason = Some("that worker has fallen silent".to_owned());
            Some(Fate { worker_id, ..Fate::of(id, "moved", reason, true) })
        }
    })
}
