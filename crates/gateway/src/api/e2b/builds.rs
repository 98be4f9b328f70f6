//! Asks for a template's build, and starts it.

pub mod recipe;
pub mod status;

use std::collections::BTreeSet;

use axum::Json;
use forkyard_api_types::{BuildRequest, RequestedBuild, StartBuildRequest};
use forkyard_catalog::{Build, BuildOptions, TemplateChange};
use forkyard_model::limits::TEMPLATE_DISK_MIB;
use forkyard_model::{Size, SnapshotName, Tag, TemplateName};
use http::StatusCode;

use super::tags::tags_of;
use crate::api::extract::{Object, PathParameters};
use crate::api::fields::{in_range, parse_size, refuse_any};
use crate::api::{Answer, Api};
use crate::api_error::ApiError;
use crate::builds::{self, BuildRunner};

/// Ask for a build, which waits until it is started
#[utoipa::path(post, path = "/v3/templates", request_body = BuildRequest,
    responses((status = 202, description = "The build is waiting", body = RequestedBuild)),
)]
pub async fn request_build(
    api: Api,
    Object(request): Object<BuildRequest>,
) -> Answer<(StatusCode, Json<RequestedBuild>)> {
    let fixed = "a template has no largest size, and any create may ask for another";
    refuse_any([
        (
            "maxCpuCount",
            request.max_cpu_count.is_some_and(|max| Some(max) != request.cpu_count),
            fixed,
        ),
        (
            "maxMemoryMB",
            request.max_memory_mb.is_some_and(|max| Some(max) != request.memory_mb),
            fixed,
        ),
    ])?;
    let named = request.name.parse().and_then(|name: SnapshotName| name.split());
    let (name, tag) = named.map_err(|error| {
        ApiError::bad_request(format_args!("name must be `name` or `name:tag`: {error}"))
    })?;
    let mut tags: BTreeSet<_> =
        tags_of(request.tags.unwrap_or_default())?.into_iter().chain(tag).collect();
    tags.extend(tags.is_empty().then(Tag::default));
    let Size { vcpus, memory_mib, disk_mib, .. } = parse_size([
        ("cpuCount", request.cpu_count),
        ("memoryMB", request.memory_mb),
        ("diskSizeMB", request.disk_size_mb),
    ])?;
    let free_disk_mib =
        in_range(("minFreeDiskMb", request.min_free_disk_mb), 0..=*TEMPLATE_DISK_MIB.end())?
            .unwrap_or(0);
    let build_options = BuildOptions { tags, vcpus, memory_mib, disk_mib, free_disk_mib };
    // A gateway that has no store fails here, before the client uploads anything.
    api.operations.access().await?;
    let build = uuid::Builder::from_random_bytes(rand::random()).into_uuid();
    let tags = build_options.tags.iter().map(Tag::to_string).collect();
    api.operations
        .change_template(TemplateChange::Request { build, name: name.clone(), build_options })
        .await?;
    let public = api.operations.template(name.clone()).await?.template.public;
    let names = vec![name.to_string()];
    let requested = RequestedBuild {
        template_id: name,
        build_id: build,
        public,
        aliases: names.clone(),
        names,
        tags,
    };
    Ok((StatusCode::ACCEPTED, Json(requested)))
}

/// Start a build, once its files are uploaded
#[utoipa::path(post, path = "/v2/templates/{templateID}/builds/{buildID}", request_body = StartBuildRequest,
    params(("templateID" = String, Path), ("buildID" = String, Path)),
    responses((status = 202, description = "The build is running")),
)]
pub async fn start_build(
    api: Api,
    PathParameters((name, id)): PathParameters<(TemplateName, String)>,
    Object(request): Object<StartBuildRequest>,
) -> Answer<StatusCode> {
    let build = find(&api, &name, &id).await?;
    let Api { operations, proxy, registries, .. } = api;
    builds::start(
        BuildRunner { operations, proxy, registries },
        build,
        recipe::plan(request).map_err(ApiError::bad_request)?,
    )
    .await?;
    Ok(StatusCode::ACCEPTED)
}

async fn find(api: &Api, name: &TemplateName, id: &str) -> Answer<Build> {
    let id = id.parse().map_err(|_| {
        ApiError::new(StatusCode::NOT_FOUND, "the build was not found: its id is a UUID")
    })?;
    Ok(api.operations.build(name, id).await?)
}
