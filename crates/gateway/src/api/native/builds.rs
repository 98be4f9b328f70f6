//! Describes a build's base, and empties the build cache.

use axum::Json;
use forkyard_api_types::{BaseDescription, BaseRequest};
use forkyard_catalog::TemplateChange;
use http::StatusCode;

use crate::api::e2b::builds::recipe;
use crate::api::extract::Object;
use crate::api::{Answer, Api};
use crate::api_error::ApiError;
use crate::builds::{self, BuildRunner};

/// Tell what a Dockerfile inherits from an image or a template
#[utoipa::path(post, path = "/build-bases", request_body = BaseRequest,
    responses((status = 200, description = "The configuration of the image or template", body = BaseDescription)),
)]
pub async fn describe_base(
    api: Api,
    Object(request): Object<BaseRequest>,
) -> Answer<Json<BaseDescription>> {
    let base = recipe::base(request, None).map_err(ApiError::bad_request)?;
    let Api { operations, proxy, registries, .. } = api;
    let (config, pinned_image) =
        builds::describe(BuildRunner { operations, proxy, registries }, base).await?;
    Ok(Json(BaseDescription { config, pinned_image }))
}

/// Forget the team's cached steps and uploads; its templates are not affected
#[utoipa::path(delete, path = "/build-cache", responses((status = 204, description = "The cache is empty")))]
pub async fn prune_cache(api: Api) -> Answer<StatusCode> {
    api.operations.change_template(TemplateChange::Prune).await?;
    Ok(StatusCode::NO_CONTENT)
}
