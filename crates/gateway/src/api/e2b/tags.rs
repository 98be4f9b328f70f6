//! The tags that name a template's builds.

use std::collections::BTreeSet;

use axum::Json;
use forkyard_api_types::{TagRequest, TagResult, TemplateTag, Time, UntagRequest};
use forkyard_catalog::TemplateChange;
use forkyard_model::{SnapshotName, Tag, TemplateName};
use http::StatusCode;

use super::templates::not_found;
use crate::api::extract::{Object, PathParameters};
use crate::api::{Answer, Api};
use crate::api_error::ApiError;

pub fn tags_of(texts: Vec<String>) -> Answer<BTreeSet<Tag>> {
    texts.iter().map(|text| text.parse().map_err(ApiError::bad_request)).collect()
}

/// List a template's tags
#[utoipa::path(get, path = "/templates/{templateID}/tags", params(("templateID" = String, Path)),
    responses((status = 200, description = "The whole list", body = Vec<TemplateTag>)),
)]
pub async fn list_tags(
    api: Api,
    PathParameters(name): PathParameters<TemplateName>,
) -> Answer<Json<Vec<TemplateTag>>> {
    let tags = api.operations.template(name).await?.template.tags.into_iter();
    Ok(Json(
        tags.map(|(tag, (id, at))| TemplateTag {
            tag: tag.to_string(),
            build_id: id.to_string(),
            created_at: Time::of(at),
        })
        .collect(),
    ))
}

/// Give more tags to a build that has one
#[utoipa::path(post, path = "/templates/tags", request_body = TagRequest,
    responses((status = 201, description = "The tags name the build", body = TagResult)),
)]
pub async fn assign_tags(
    api: Api,
    Object(request): Object<TagRequest>,
) -> Answer<(StatusCode, Json<TagResult>)> {
    let target: SnapshotName = request.target.parse().map_err(ApiError::bad_request)?;
    let tags = tags_of(request.tags)?;
    let (name, tag) = target.split().map_err(ApiError::bad_request)?;
    api.operations
        .change_template(TemplateChange::Tag { target: target.clone(), tags: tags.clone() })
        .await?;
    let build = api.operations.template(name).await?.template.tags.remove(&tag.unwrap_or_default());
    let (id, _) = build.ok_or_else(|| not_found(format!("template {target}")))?;
    Ok((
        StatusCode::CREATED,
        Json(TagResult {
            build_id: id.to_string(),
            tags: tags.iter().map(Tag::to_string).collect(),
        }),
    ))
}

/// Remove tags; a build that is left with none can no longer be started from
#[utoipa::path(delete, path = "/templates/tags", request_body = UntagRequest,
    responses((status = 204, description = "The tags are removed")),
)]
pub async fn remove_tags(
    api: Api,
    Object(UntagRequest { name, tags }): Object<UntagRequest>,
) -> Answer<StatusCode> {
    let name = name.parse().map_err(ApiError::bad_request)?;
    api.operations.change_template(TemplateChange::Untag { name, tags: tags_of(tags)? }).await?;
    Ok(StatusCode::NO_CONTENT)
}
