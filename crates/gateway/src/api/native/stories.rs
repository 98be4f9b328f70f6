//! What has happened to a sandbox, also after its end.

use axum::Json;
use forkyard_model::story::{self, Kind};
use forkyard_model::{SandboxId, UnixMillis};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::api::extract::{Id, Parameters};
use crate::api::time::Time;
use crate::api::{Answer, Api};
use crate::operations::TeamScope;

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = StoryLine)]
pub struct Line {
    at: Time,
    /// `lifecycle`, `console` or `command`.
    kind: &'static str,
    /// Of a lifecycle line: `created`, `forked`, `branched`, `ready`, `snapshot`, `capture_failed`,
    /// `pausing`, `paused`, `resumed`, `rolled_back`, `moving`, `moved`, `worker_silent`,
    /// `worker_back` or `ended`. More may be added.
    #[schema(value_type = Option<String>)]
    event: Option<Kind>,
    /// A console's is whatever the guest printed.
    text: String,
    #[serde(rename = "sandboxID")]
    sandbox_id: String,
    #[serde(rename = "parentID")]
    parent_id: Option<String>,
    #[serde(rename = "workerID")]
    worker_id: String,
    /// Which run of the sandbox, from 1.
    epoch: u64,
    /// On the events that control commits.
    team: Option<String>,
    /// The `X-Request-Id` of the request that caused it.
    #[serde(rename = "requestID")]
    request_id: Option<String>,
    /// Of a start, or of a command until it ended or its client left. Null while it runs.
    duration_ms: Option<u64>,
    /// Null unless the command was followed to its end. -1 after a signal.
    exit_code: Option<i32>,
}

impl From<story::Line> for Line {
    fn from(line: story::Line) -> Self {
        let (kind, event) = match line.kind {
            Kind::Console => ("console", None),
            Kind::Command => ("command", None),
            event => ("lifecycle", Some(event)),
        };
        Self {
            at: Time::of(line.at),
            kind,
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
}

#[derive(Serialize, ToSchema)]
pub struct Story {
    /// Oldest first.
    lines: Vec<Line>,
    /// At least this many earlier lines did not fit. Ask with the first line's `at` as `before`.
    omitted: usize,
    /// A worker or the store, which may have more lines and did not answer.
    unreachable: Vec<String>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Page {
    /// RFC 3339; exclusive.
    #[param(value_type = Option<String>)]
    before: Option<Timestamp>,
}

/// Tell a sandbox's lifecycle, console output and commands, also after it has ended
#[utoipa::path(get, path = "/sandboxes/{sandboxID}/story",
    params(("sandboxID" = String, Path), Page),
    responses((status = 200, description = "Its newest lines", body = Story)),
)]
pub async fn get_story(
    api: Api,
    Id(id): Id,
    Parameters(page): Parameters<Page>,
) -> Answer<Json<Story>> {
    tell(api, TeamScope::OwnTeam, id, page).await
}

pub async fn tell(api: Api, scope: TeamScope, id: SandboxId, page: Page) -> Answer<Json<Story>> {
    let before = page.before.map(|at| UnixMillis(at.as_millisecond().try_into().unwrap_or(0)));
    let story = api.operations.story(scope, id, before.unwrap_or(UnixMillis::NEVER)).await?;
    let lines = story.lines.into_iter().map(Line::from).collect();
    Ok(Json(Story { lines, omitted: story.omitted, unreachable: story.unreachable }))
}
