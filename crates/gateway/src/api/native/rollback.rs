//! Takes a sandbox back in place, to a snapshot or to a checkpoint.

use axum::Json;
use forkyard_api_types::{
    Checkpoint, CheckpointsRequest, ErrorBody, RollbackRequest, Sandbox, Time, UndoResult,
};
use forkyard_model::Setting;
use http::StatusCode;

use crate::api::e2b::answers::started_sandbox;
use crate::api::extract::{EmptyBody, Id, NoIdempotencyKey, Object};
use crate::api::{Answer, Api};
use crate::api_error::ApiError;

/// Take a sandbox back to a snapshot, with the same id, tokens and URLs
#[utoipa::path(post, path = "/sandboxes/{sandboxID}/rollback", request_body = RollbackRequest,
    params(("sandboxID" = String, Path)),
    responses((status = 200, description = "The sandbox is running from the snapshot", body = Sandbox)),
)]
pub async fn rollback(
    api: Api,
    Id(id): Id,
    _: NoIdempotencyKey,
    Object(request): Object<RollbackRequest>,
) -> Answer<Json<Sandbox>> {
    let to = request.snapshot_id.parse().map_err(ApiError::bad_request)?;
    let started = api.operations.rollback(id, to).await?;
    Ok(Json(started_sandbox(&api, started)))
}

/// Take back the last command, and all that has happened since it began
#[utoipa::path(post, path = "/sandboxes/{sandboxID}/undo", params(("sandboxID" = String, Path)),
    responses(
        (status = 200, description = "The sandbox is running from its last checkpoint", body = UndoResult),
        (status = 409, description = "The sandbox has no checkpoint", body = ErrorBody),
    ),
)]
pub async fn undo(
    api: Api,
    Id(id): Id,
    _: NoIdempotencyKey,
    _: Object<EmptyBody>,
) -> Answer<Json<UndoResult>> {
    let (started, undone) = api.operations.undo(id).await?;
    Ok(Json(UndoResult { sandbox: started_sandbox(&api, started), undone }))
}

/// List a sandbox's checkpoints
#[utoipa::path(get, path = "/sandboxes/{sandboxID}/checkpoints",
    params(("sandboxID" = String, Path)),
    responses((status = 200, description = "The whole list, oldest first", body = Vec<Checkpoint>)),
)]
pub async fn list_checkpoints(api: Api, Id(id): Id) -> Answer<Json<Vec<Checkpoint>>> {
    let checkpoints = api.operations.get(id).await?.sandbox.checkpoints;
    let checkpoints = checkpoints.into_iter().map(|checkpoint| Checkpoint {
        snapshot_id: checkpoint.snapshot.to_string(),
        created_at: Time::of(checkpoint.at),
        command: if api.may_write { api.operations.command_of(&checkpoint) } else { String::new() },
    });
    Ok(Json(checkpoints.collect()))
}

/// Set how many checkpoints a sandbox keeps, taking one before each command
#[utoipa::path(put, path = "/sandboxes/{sandboxID}/checkpoints", request_body = CheckpointsRequest,
    params(("sandboxID" = String, Path)),
    responses((status = 204, description = "The number of checkpoints is set")),
)]
pub async fn set_checkpoints(
    api: Api,
    Id(id): Id,
    Object(CheckpointsRequest { keep }): Object<CheckpointsRequest>,
) -> Answer<StatusCode> {
    api.operations.set_policy(id, vec![Setting::Checkpoints(keep)]).await?;
    Ok(StatusCode::NO_CONTENT)
}
