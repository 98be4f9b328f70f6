//! Makes, lists and deletes volumes.

use axum::Json;
use forkyard_model::{Mount, VolumeId, VolumeName};
use http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::api::extract::{Object, Within};
use crate::api::{Answer, Api};
use crate::api_error::ApiError;

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct VolumeMount {
    name: String,
    /// Absolute. What the template has there is hidden.
    path: String,
}

impl VolumeMount {
    pub fn parts(self) -> Answer<(VolumeName, String)> {
        Ok((self.name.parse().map_err(ApiError::bad_request)?, self.path))
    }
}

impl From<&Mount> for VolumeMount {
    fn from(Mount { name, path, .. }: &Mount) -> Self {
        Self { name: name.to_string(), path: path.clone() }
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct VolumeRequest {
    /// Unique in the team. Letter case does not matter.
    name: String,
}

#[derive(Serialize, ToSchema)]
pub struct Volume {
    #[serde(rename = "volumeID")]
    volume_id: String,
    name: String,
    /// For `Authorization: Bearer` under `/volumecontent`. Lists leave it out.
    #[serde(skip_serializing_if = "Option::is_none")]
    token: Option<String>,
}

impl Volume {
    fn of(api: &Api, id: VolumeId, name: &VolumeName) -> Self {
        Self {
            volume_id: id.to_string(),
            name: name.to_string(),
            token: Some(api.operations.volume_token(id)),
        }
    }
}

/// Create a volume
#[utoipa::path(post, path = "/volumes", request_body = VolumeRequest, responses(
    (status = 201, description = "It is empty", body = Volume),
    (status = 409, description = "The team has one of that name", body = ApiError),
))]
pub async fn create_volume(
    api: Api,
    Object(request): Object<VolumeRequest>,
) -> Answer<(StatusCode, Json<Volume>)> {
    let name: VolumeName = request.name.parse().map_err(ApiError::bad_request)?;
    let id = api.operations.create_volume(name.clone()).await?;
    Ok((StatusCode::CREATED, Json(Volume::of(&api, id, &name))))
}

/// List the team's volumes, by name
#[utoipa::path(get, path = "/volumes", responses((status = 200, description = "All of them", body = Vec<Volume>)))]
pub async fn list_volumes(api: Api) -> Answer<Json<Vec<Volume>>> {
    let all = api.operations.volumes().await?.into_iter();
    Ok(Json(all.map(|it| Volume { token: None, ..Volume::of(&api, it.id, &it.name) }).collect()))
}

/// Describe a volume, with its token
#[utoipa::path(get, path = "/volumes/{volumeID}", params(("volumeID" = String, Path, description = "Its id or name")),
    responses((status = 200, description = "It exists", body = Volume)),
)]
pub async fn get_volume(api: Api, Within(called): Within<VolumeName>) -> Answer<Json<Volume>> {
    let volume = api.operations.volume(&called).await?;
    Ok(Json(Volume::of(&api, volume.id, &volume.name)))
}

/// Delete a volume and all that is in it
#[utoipa::path(delete, path = "/volumes/{volumeID}", params(("volumeID" = String, Path, description = "Its id or name")), responses(
    (status = 204, description = "It is gone"),
    (status = 409, description = "A sandbox has it mounted", body = ApiError),
))]
pub async fn delete_volume(api: Api, Within(called): Within<VolumeName>) -> Answer<StatusCode> {
    api.operations.delete_volume(&called).await?;
    Ok(StatusCode::NO_CONTENT)
}
