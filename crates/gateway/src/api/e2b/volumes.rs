//! Makes, lists and deletes volumes.

use axum::Json;
use forkyard_api_types::{ErrorBody, Volume, VolumeMount, VolumeRequest};
use forkyard_model::{Mount, VolumeId, VolumeName};
use http::StatusCode;

use crate::api::extract::{Object, PathParameters};
use crate::api::{Answer, Api};
use crate::api_error::ApiError;

pub fn parse_mount(VolumeMount { name, path }: VolumeMount) -> Answer<(VolumeName, String)> {
    Ok((name.parse().map_err(ApiError::bad_request)?, path))
}

pub fn describe_mount(Mount { name, path, .. }: &Mount) -> VolumeMount {
    VolumeMount { name: name.to_string(), path: path.clone() }
}

fn describe(api: &Api, id: VolumeId, name: &VolumeName) -> Volume {
    Volume {
        volume_id: id.to_string(),
        name: name.to_string(),
        token: Some(api.operations.volume_token(id)),
    }
}

/// Create a volume
#[utoipa::path(post, path = "/volumes", request_body = VolumeRequest, responses(
    (status = 201, description = "The volume is empty", body = Volume),
    (status = 409, description = "The team has a volume of that name already", body = ErrorBody),
))]
pub async fn create_volume(
    api: Api,
    Object(request): Object<VolumeRequest>,
) -> Answer<(StatusCode, Json<Volume>)> {
    let name: VolumeName = request.name.parse().map_err(ApiError::bad_request)?;
    let id = api.operations.create_volume(name.clone()).await?;
    Ok((StatusCode::CREATED, Json(describe(&api, id, &name))))
}

/// List the team's volumes, by name
#[utoipa::path(get, path = "/volumes", responses((status = 200, description = "The whole list", body = Vec<Volume>)))]
pub async fn list_volumes(api: Api) -> Answer<Json<Vec<Volume>>> {
    let all = api.operations.volumes().await?.into_iter();
    Ok(Json(all.map(|it| Volume { token: None, ..describe(&api, it.id, &it.name) }).collect()))
}

/// Describe a volume, with its token
#[utoipa::path(get, path = "/volumes/{volumeID}", params(("volumeID" = String, Path, description = "The volume's id or name")),
    responses((status = 200, description = "The volume exists", body = Volume)),
)]
pub async fn get_volume(
    api: Api,
    PathParameters(called): PathParameters<VolumeName>,
) -> Answer<Json<Volume>> {
    let volume = api.operations.volume(&called).await?;
    Ok(Json(describe(&api, volume.id, &volume.name)))
}

/// Delete a volume and all that is in it
#[utoipa::path(delete, path = "/volumes/{volumeID}", params(("volumeID" = String, Path, description = "The volume's id or name")), responses(
    (status = 204, description = "The volume is gone"),
    (status = 409, description = "A sandbox has the volume mounted", body = ErrorBody),
))]
pub async fn delete_volume(
    api: Api,
    PathParameters(called): PathParameters<VolumeName>,
) -> Answer<StatusCode> {
    api.operations.delete_volume(&called).await?;
    Ok(StatusCode::NO_CONTENT)
}
