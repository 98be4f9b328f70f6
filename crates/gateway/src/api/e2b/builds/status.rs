//! Follows a build, and its log.

use axum::Json;
use forkyard_catalog::BuildState;
use forkyard_model::TemplateName;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::find;
use crate::api::e2b::templates::status_of;
use crate::api::extract::{Parameters, Within};
use crate::api::time::Time;
use crate::api::{Answer, Api};
use crate::builds::log;
use crate::operations::OperationError;

const MAX_LOG_PAGE: usize = 10_000;
/// Why a build failed quotes its step's command and output.
const WITHHELD: &str = "the build failed; a key with the scope `write` is told why";

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct StatusQuery {
    /// How many lines of its log to skip.
    logs_offset: Option<usize>,
    /// Of lines; at most 10,000.
    limit: Option<usize>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct BuildStatus {
    #[serde(rename = "templateID")]
    template_id: String,
    #[serde(rename = "buildID")]
    build_id: String,
    /// `waiting`, `building`, `ready` or `error`.
    status: &'static str,
    /// The text of `logEntries`.
    logs: Vec<String>,
    /// Empty for a key without the scope `write`, since commands may hold secrets.
    log_entries: Vec<LogEntry>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<Reason>,
}

#[derive(Serialize, ToSchema)]
struct LogEntry {
    timestamp: Time,
    message: String,
    /// `info` or `error`.
    level: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    step: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct Reason {
    message: String,
    /// `base`, a step's number from 1, or `finalize`.
    #[serde(skip_serializing_if = "Option::is_none")]
    step: Option<String>,
}

/// Follow a build
#[utoipa::path(get, path = "/templates/{templateID}/builds/{buildID}/status",
    params(("templateID" = String, Path), ("buildID" = String, Path), StatusQuery),
    responses((status = 200, description = "How far it is, and its log", body = BuildStatus)),
)]
pub async fn get_build_status(
    api: Api,
    Within((name, id)): Within<(TemplateName, String)>,
    Parameters(query): Parameters<StatusQuery>,
) -> Answer<Json<BuildStatus>> {
    let (build, store) = (find(&api, &name, &id).await?, api.operations.access().await?.store);
    let most = query.limit.map_or(MAX_LOG_PAGE, |limit| limit.min(MAX_LOG_PAGE));
    let pieces = if api.may_write { &build.log[..] } else { &[] };
    let lines = match log::read(&store, pieces, query.logs_offset.unwrap_or(0), most).await {
        // The SDKs give up at the first error, and the lines come with a later answer.
        Err(_) if build.is_open() => Vec::new(),
        lines => lines.map_err(OperationError::Store)?,
    };
    let entry = |log::Line { at, text, step, is_error }| LogEntry {
        timestamp: Time::of(at),
        message: text,
        level: if is_error { "error" } else { "info" },
        step,
    };
    Ok(Json(BuildStatus {
        template_id: name.to_string(),
        build_id: build.id.to_string(),
        status: status_of(&build),
        logs: lines.iter().map(|line| line.text.clone()).collect(),
        log_entries: lines.into_iter().map(entry).collect(),
        reason: match build.state {
            BuildState::Failed(failure) => {
                let message = if api.may_write { failure.message } else { WITHHELD.into() };
                Some(Reason { message, step: failure.step })
            }
            _ => None,
        },
    }))
}
