//! Takes a sandbox back in place, to a snapshot or to a checkpoint.

use axum::Json;
use forkyard_model::Setting;
use http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::api::e2b::answers::Sandbox;
use crate::api::extract::{Id, Nothing, Object, Unkeyed};
use crate::api::time::Time;
use crate::api::{Answer, Api};
use crate::api_error::ApiError;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RollbackRequest {
    /// A kept snapshot's name or id, or the id of one of the sandbox's checkpoints.
    #[serde(rename = "snapshotID")]
    snapshot_id: String,
}

/// Take a sandbox back to a snapshot, with the same id, tokens and URLs
#[utoipa::path(post, path = "/sandboxes/{sandboxID}/rollback", request_body = RollbackRequest,
    params(("sandboxID" = String, Path)),
    responses((status = 200, description = "It is running from there", body = Sandbox)),
)]
pub async fn rollback(
    api: Api,
    Id(id): Id,
    _: Unkeyed,
    Object(request): Object<RollbackRequest>,
) -> Answer<Json<Sandbox>> {
    let to = request.snapshot_id.parse().map_err(ApiError::bad_request)?;
    let started = api.operations.rollback(id, to).await?;
    Ok(Json(Sandbox::started(&api, started)))
}

#[derive(Serialize, ToSchema)]
pub struct Undone {
    #[serde(flatten)]
    sandbox: Sandbox,
    /// The command that was taken back.
    undone: String,
}

/// Take back the last command, and all that has happened since it began
#[utoipa::path(post, path = "/sandboxes/{sandboxID}/undo", params(("sandboxID" = String, Path)),
    responses(
        (status = 200, description = "It is running from its last checkpoint", body = Undone),
        (status = 409, description = "It has no checkpoint", body = ApiError),
    ),
)]
pub async fn undo(api: Api, Id(id): Id, _: Unkeyed, _: Object<Nothing>) -> Answer<Json<Undone>> {
    let (started, undone) = api.operations.undo(id).await?;
    Ok(Json(Undone { sandbox: Sandbox::started(&api, started), undone }))
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Checkpoint {
    #[serde(rename = "snapshotID")]
    snapshot_id: String,
    created_at: Time,
    /// The command that it came before, cut to 200 characters. It is empty for a key without the
    /// scope `write`, since commands may hold secrets.
    command: String,
}

/// List a sandbox's checkpoints
#[utoipa::path(get, path = "/sandboxes/{sandboxID}/checkpoints",
    params(("sandboxID" = String, Path)),
    responses((status = 200, description = "Oldest first", body = Vec<Checkpoint>)),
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

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CheckpointsRequest {
    /// Older ones are dropped, and zero turns them off.
    #[schema(maximum = 64)]
    keep: u32,
}

/// Set how many checkpoints a sandbox keeps, taking one before each command
#[utoipa::path(put, path = "/sandboxes/{sandboxID}/checkpoints", request_body = CheckpointsRequest,
    params(("sandboxID" = String, Path)),
    responses((status = 204, description = "It is set")),
)]
pub async fn set_checkpoints(
    api: Api,
    Id(id): Id,
    Object(CheckpointsRequest { keep }): Object<CheckpointsRequest>,
) -> Answer<StatusCode> {
    api.operations.set_policy(id, vec![Setting::Checkpoints(keep)]).await?;
    Ok(StatusCode::NO_CONTENT)
}
