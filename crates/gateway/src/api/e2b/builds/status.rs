//! Follows a build, and its log.

use axum::Json;
use forkyard_api_types::{BuildFailure, BuildLogEntry, BuildStatus, Time};
use forkyard_catalog::BuildState;
use forkyard_model::TemplateName;
use serde::Deserialize;
use utoipa::IntoParams;

use super::find;
use crate::api::e2b::templates::status_of;
use crate::api::extract::{Parameters, PathParameters};
use crate::api::{Answer, Api};
use crate::builds::log;
use crate::operations::OperationError;

const MAX_LOG_PAGE: usize = 10_000;
/// Replaces the cause of a failure for a key without `write`, since the cause quotes a step's
/// command and output.
const WITHHELD: &str = "the build failed; a key with the scope `write` is told why";

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct StatusQuery {
    /// The answer skips this many lines of the log.
    logs_offset: Option<usize>,
    /// The answer has at most this many lines, and never more than 10,000.
    limit: Option<usize>,
}

/// Follow a build
#[utoipa::path(get, path = "/templates/{templateID}/builds/{buildID}/status",
    params(("templateID" = String, Path), ("buildID" = String, Path), StatusQuery),
    responses((status = 200, description = "The build's status and its log", body = BuildStatus)),
)]
pub async fn get_build_status(
    api: Api,
    PathParameters((name, id)): PathParameters<(TemplateName, String)>,
    Parameters(query): Parameters<StatusQuery>,
) -> Answer<Json<BuildStatus>> {
    let build = find(&api, &name, &id).await?;
    let store = api.operations.access().await?.store;
    let most = query.limit.map_or(MAX_LOG_PAGE, |limit| limit.min(MAX_LOG_PAGE));
    let pieces = if api.may_write { &build.log[..] } else { &[] };
    let lines = match log::read(&store, pieces, query.logs_offset.unwrap_or(0), most).await {
        // The SDKs give up at the first error, and the lines come with a later answer.
        Err(_) if build.is_open() => Vec::new(),
        lines => lines.map_err(OperationError::Store)?,
    };
    let entry = |log::Line { at, text, step, is_error }| BuildLogEntry {
        timestamp: Time::of(at),
        message: text,
        level: if is_error { "error" } else { "info" }.into(),
        step,
    };
    Ok(Json(BuildStatus {
        template_id: name.to_string(),
        build_id: build.id.to_string(),
        status: status_of(&build).into(),
        logs: lines.iter().map(|line| line.text.clone()).collect(),
        log_entries: lines.into_iter().map(entry).collect(),
        reason: match build.state {
            BuildState::Failed(failure) => {
                let message = if api.may_write { failure.message } else { WITHHELD.into() };
                Some(BuildFailure { message, step: failure.step })
            }
            _ => None,
        },
    }))
}
