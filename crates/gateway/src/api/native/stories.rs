//! What has happened to a sandbox, also after its end.

use axum::Json;
use forkyard_api_types::{Story, StoryLine, Time};
use forkyard_model::story::{self, Kind};
use forkyard_model::{SandboxId, UnixMillis};
use jiff::Timestamp;
use serde::Deserialize;
use utoipa::IntoParams;

use crate::api::extract::{Id, Parameters};
use crate::api::{Answer, Api};
use crate::operations::TeamScope;

pub fn describe_line(line: story::Line) -> StoryLine {
    let (kind, event) = match line.kind {
        Kind::Console => ("console", None),
        Kind::Command => ("command", None),
        event => ("lifecycle", serde_json::json!(event).as_str().map(str::to_owned)),
    };
    StoryLine {
        at: Time::of(line.at),
        kind: kind.into(),
        event,
        text: line.text,
        sandbox_id: line.sandbox.to_string(),
        parent_id: line.parent.map(|id| id.to_string()),
        worker_id: line.worker.to_string(),
        epoch: line.epoch.0,
        team: line.owner.map(|owner| owner.team.to_string()),
        request_id: line.request.map(|id| id.to_string()),
        duration_ms: line.took_ms,
        exit_code: line.exit_code,
    }
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Page {
    /// Only lines from before this RFC 3339 time are returned.
    #[param(value_type = Option<String>)]
    before: Option<Timestamp>,
}

/// Tell a sandbox's lifecycle, console output and commands, also after it has ended
#[utoipa::path(get, path = "/sandboxes/{sandboxID}/story",
    params(("sandboxID" = String, Path), Page),
    responses((status = 200, description = "The sandbox's newest lines", body = Story)),
)]
pub async fn get_story(
    api: Api,
    Id(id): Id,
    Parameters(page): Parameters<Page>,
) -> Answer<Json<Story>> {
    read_story(api, TeamScope::OwnTeam, id, page).await
}

pub async fn read_story(
    api: Api,
    scope: TeamScope,
    id: SandboxId,
    page: Page,
) -> Answer<Json<Story>> {
    let before = page.before.map(|at| UnixMillis(at.as_millisecond().try_into().unwrap_or(0)));
    let story = api.operations.story(scope, id, before.unwrap_or(UnixMillis::NEVER)).await?;
    let lines = story.lines.into_iter().map(describe_line).collect();
    Ok(Json(Story { lines, omitted: story.omitted, unreachable: story.unreachable }))
}
