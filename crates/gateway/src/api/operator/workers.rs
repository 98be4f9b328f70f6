//! Drains and removes workers.

use std::time::Duration;

use axum::Json;
use forkyard_api_types::{DrainStatus, ErrorBody, MoveState, MoveStatus, RemainingSandbox};
use forkyard_catalog::Rejection;
use forkyard_model::{SandboxId, WorkerName};
use forkyard_rpc::control::{Drain, Get, Located, WorkerStatus};
use forkyard_rpc::worker::{RunOutcome, Timings};
use forkyard_rpc::{ControlError, Leader};
use http::StatusCode;

use super::status::describe_worker;
use super::{Answer, Operator, PathParameter, failed};
use crate::api::extract::{EmptyBody, Object};
use crate::workers::Workers;

/// How long a look at a move waits for the new run to be ready.
const READY_WITHIN: Duration = Duration::from_secs(2);

async fn find(control: &Leader, name: &WorkerName) -> Answer<WorkerStatus> {
    let mut workers = control.overview(()).await.map_err(failed)?.workers.into_iter();
    let unknown = || failed(ControlError::Rejected(Rejection::UnknownWorker(name.clone())));
    workers.find(|worker| worker.offer.name == *name).ok_or_else(unknown)
}

/// Give a worker no new work, and move its sandboxes to others
#[utoipa::path(put, path = "/region/workers/{name}/drain", params(("name" = String, Path)),
    responses((status = 204, description = "The worker is draining, until that is called off")),
)]
pub async fn drain(
    Operator { control, .. }: Operator,
    PathParameter(worker): PathParameter<WorkerName>,
    _: Object<EmptyBody>,
) -> Answer<StatusCode> {
    control.drain(Drain { worker, draining: true }).await.map_err(failed)?;
    Ok(StatusCode::NO_CONTENT)
}

/// Call a drain off, so that the worker takes work again
#[utoipa::path(delete, path = "/region/workers/{name}/drain", params(("name" = String, Path)),
    responses((status = 204, description = "The worker is not draining")),
)]
pub async fn undrain(
    Operator { control, .. }: Operator,
    PathParameter(worker): PathParameter<WorkerName>,
) -> Answer<StatusCode> {
    control.drain(Drain { worker, draining: false }).await.map_err(failed)?;
    Ok(StatusCode::NO_CONTENT)
}

/// Show what keeps a worker from being switched off
#[utoipa::path(get, path = "/region/workers/{name}/drain", params(("name" = String, Path)),
    responses((status = 200, description = "What is still on the worker", body = DrainStatus)),
)]
pub async fn get_drain(
    Operator { control, .. }: Operator,
    PathParameter(name): PathParameter<WorkerName>,
) -> Answer<Json<DrainStatus>> {
    let worker = describe_worker(find(&control, &name).await?);
    let worker_load = control.worker_load(name).await.map_err(failed)?;
    let sandboxes = worker_load.sandboxes.into_iter();
    let sandboxes =
        sandboxes.map(|(sandbox_id, obstacle)| RemainingSandbox { sandbox_id, obstacle });
    Ok(Json(DrainStatus { worker, sandboxes: sandboxes.collect(), uploads: worker_load.uploads }))
}

/// Forget a worker that is empty or lost. A lost one's sandboxes end, or go back to their last saves
#[utoipa::path(delete, path = "/region/workers/{name}", params(("name" = String, Path)),
    responses(
        (status = 204, description = "The worker is removed"),
        (status = 400, description = "The worker still has work", body = ErrorBody),
    ),
)]
pub async fn remove_worker(
    Operator { control, .. }: Operator,
    PathParameter(name): PathParameter<WorkerName>,
) -> Answer<StatusCode> {
    find(&control, &name).await?;
    control.remove_worker(name).await.map_err(failed)?;
    Ok(StatusCode::NO_CONTENT)
}

/// Show where a sandbox's last move has got to, and how long it was paused
#[utoipa::path(get, path = "/region/moves/{sandboxID}", params(("sandboxID" = String, Path)),
    responses((status = 200, description = "The sandbox has not ended", body = MoveStatus)),
)]
pub async fn get_move(
    Operator { control, .. }: Operator,
    PathParameter(id): PathParameter<SandboxId>,
) -> Answer<Json<MoveStatus>> {
    let located = control.get(Get { id }).await.map_err(failed)?;
    let sandbox = &located.sandbox;
    let mut start = None;
    let state = if sandbox.is_at_rest() {
        MoveState::Paused
    } else if located.worker_silent {
        MoveState::Unknown
    } else {
        start =
            if sandbox.is_settled() { start_time(Workers(control), &located).await } else { None };
        if start.is_some() { MoveState::Running } else { MoveState::Moving }
    };
    let last = sandbox.last_move.as_ref();
    let paused = last.and_then(|it| Some(it.landed_at?.since(it.at) + start?));
    let last_failure =
        sandbox.last_failure.clone().filter(|(snapshot, _)| *snapshot == sandbox.snapshot);
    Ok(Json(MoveStatus {
        sandbox_id: sandbox.id.to_string(),
        state: state.into(),
        worker_id: sandbox.worker.clone(),
        from: last.map(|it| it.from.clone()),
        paused_ms: paused.map(|time| time.as_millis() as u64),
        start_ms: paused.and(start).map(|time| time.as_millis() as u64),
        last_failure: last_failure.filter(|_| sandbox.is_at_rest()).map(|(_, why)| why),
    }))
}

/// Returns how long the run took to start, or `None` if it is not ready.
async fn start_time(workers: Workers, located: &Located) -> Option<Duration> {
    match tokio::time::timeout(READY_WITHIN, workers.await_run(located)).await.ok()?.ok()? {
        RunOutcome::Ready(Timings { wait, restore, handshake }) => Some(wait + restore + handshake),
        _ => None,
    }
}
