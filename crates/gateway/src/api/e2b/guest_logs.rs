//! Serves a sandbox's recent commands and their output, in the form that E2B's command line reads.
//! The guest keeps this log.

use std::collections::BTreeMap;
use std::pin::pin;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use forkyard_agent_protocol::logs::{self, Line, MAX_LINE_BYTES};
use forkyard_agent_protocol::streamed::{LineError, json_lines};
use forkyard_api_types::{SandboxLog, SandboxLogEntry, SandboxLogs, Time};
use forkyard_catalog::State;
use forkyard_model::UnixMillis;
use futures::TryStreamExt;
use http_body_util::Limited;
use serde::Deserialize;
use serde_json::json;
use tokio::time::timeout;
use utoipa::IntoParams;

use super::guest_metrics::no_usable_answer;
use crate::api::extract::{Id, Parameters};
use crate::api::{Answer, Api, paging};

const DEFAULT_LIMIT: usize = 1000;
/// The limit on the text in one answer. An honest agent keeps no more.
const MAX_TEXT_BYTES: usize = 1 << 20;
/// The limit on how much of the agent's log is read to find that text.
const MAX_LOG_BYTES: usize = 16 << 20;
const READ_WITHIN: Duration = Duration::from_secs(30);
const LEVEL: &str = "info";

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct LogQuery {
    /// Only events at or after this time are returned. It is in milliseconds since 1970.
    start: Option<u64>,
    /// The answer has at most this many events, from 1 to 1000. The default is 1000.
    limit: Option<usize>,
}

/// Read the recent commands of a sandbox, and their output
#[utoipa::path(get, path = "/sandboxes/{sandboxID}/logs", params(("sandboxID" = String, Path), LogQuery),
    responses((status = 200, description = "The logs, which are empty while the sandbox is paused", body = SandboxLogs)),
)]
pub async fn get_logs(
    api: Api,
    Id(id): Id,
    Parameters(query): Parameters<LogQuery>,
) -> Answer<Json<SandboxLogs>> {
    let limit = paging::limit(query.limit.unwrap_or(DEFAULT_LIMIT))?;
    let located = api.operations.get(id.clone()).await?;
    if located.sandbox.state != State::Running {
        return Ok(Json(SandboxLogs::default()));
    }
    let ask = async {
        let body = api.proxy.observe(&located, logs::PATH).await?.into_body();
        read(body, UnixMillis(query.start.unwrap_or(0)), limit).await.ok()
    };
    timeout(READ_WITHIN, ask).await.ok().flatten().map(Json).ok_or_else(|| no_usable_answer(&id))
}

async fn read(body: Body, start: UnixMillis, limit: usize) -> Result<SandboxLogs, LineError> {
    let body = Body::new(Limited::new(body, MAX_LOG_BYTES));
    let mut lines = pin!(json_lines(body.into_data_stream(), MAX_LINE_BYTES));
    let mut found = SandboxLogs::default();
    let mut bytes = 0;
    while found.logs.len() < limit
        && bytes < MAX_TEXT_BYTES
        && let Some(Line { time, pid, stream, text }) = lines.try_next().await?
    {
        let millis = time.parse().map_or(0, jiff::Timestamp::as_millisecond);
        let at = UnixMillis(millis.try_into().unwrap_or(0));
        if at < start {
            continue;
        }
        bytes += text.len();
        let mut line = json!({"logger": "process", "pid": pid.to_string(), "stream": stream});
        let fields = BTreeMap::deserialize(&line).map_err(LineError::Malformed)?;
        line["level"] = LEVEL.into();
        line["message"] = text.as_str().into();
        found.logs.push(SandboxLog { timestamp: Time::of(at), line: line.to_string() });
        let entry =
            SandboxLogEntry { timestamp: Time::of(at), level: LEVEL.into(), message: text, fields };
        found.log_entries.push(entry);
    }
    Ok(found)
}
