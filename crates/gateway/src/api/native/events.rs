//! Sandboxes' lifecycle events as they are committed, as server-sent events.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use forkyard_api_types::StoryLine;
use forkyard_model::TeamName;
use forkyard_rpc::control::StoryUpdate;
use futures::{StreamExt, stream};
use http::{HeaderMap, StatusCode};
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::time::sleep;
use utoipa::IntoParams;

use super::stories::describe_line;
use crate::api::callers;
use crate::api::extract::Parameters;
use crate::api::{Answer, Api};
use crate::api_error::ApiError;
use crate::caller::API_KEY_HEADER;
use crate::operations::TeamScope;

/// The limit on open streams for each team, and for all operators together.
const MAX_STREAMS: usize = 128;
/// The pause between two reads of control, so that a busy region sends its events in batches.
const BATCH_INTERVAL: Duration = Duration::from_millis(50);

/// Each open stream has a clone of its team's `Arc`, so the reference count counts the streams.
static STREAMS: Mutex<BTreeMap<Option<TeamName>, Arc<()>>> = Mutex::new(BTreeMap::new());

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Since {
    /// The stream begins after the event with this `id`, which the header `Last-Event-ID` can also
    /// give. 0 asks for all that control still has. Without either, the stream begins now.
    after: Option<u64>,
}

/// Follow the lifecycle events of the team's sandboxes
#[utoipa::path(get, path = "/events", params(Since), responses(
    (status = 200, content_type = "text/event-stream", body = StoryLine,
        description = "A line in each event. One named `gap` says that some may have been missed"),
))]
pub async fn follow_own(
    api: Api,
    headers: HeaderMap,
    Parameters(since): Parameters<Since>,
) -> Answer<Response> {
    follow(api, TeamScope::OwnTeam, headers, since).await
}

/// The stream ends when control is unreachable for long, or the key stops working.
pub async fn follow(
    api: Api,
    scope: TeamScope,
    headers: HeaderMap,
    since: Since,
) -> Answer<Response> {
    let permit = stream_permit(api.operations.confined_to(scope))?;
    let resumed = headers.get("last-event-id").and_then(|id| id.to_str().ok()?.parse().ok());
    let after = match resumed.or(since.after) {
        Some(after) => after,
        None => api.operations.story_updates(scope, None).await?.reached,
    };
    let key = headers.get(API_KEY_HEADER).map(|key| key.as_bytes().to_vec());
    let batches =
        stream::unfold((api, key, after, permit), move |(api, key, after, permit)| async move {
            sleep(BATCH_INTERVAL).await;
            let found = api.operations.story_updates(scope, Some(after)).await.ok()?;
            let after = found.reached;
            callers::identify(&api.keyring, key.clone(), "").await.ok()?;
            Some((stream::iter(events(found)), (api, key, after, permit)))
        });
    // The first event has no data. It only tells a client where to resume.
    let opening = stream::iter([Ok(Event::default().id(after.to_string()))]);
    Ok(Sse::new(opening.chain(batches.flatten())).keep_alive(KeepAlive::new()).into_response())
}

fn stream_permit(team: Option<TeamName>) -> Answer<Arc<()>> {
    let mut streams = STREAMS.lock();
    streams.retain(|_, token| Arc::strong_count(token) > 1);
    let token = streams.entry(team).or_default();
    if Arc::strong_count(token) > MAX_STREAMS {
        let message = format!("the team has {MAX_STREAMS} event streams open here; close some");
        return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, message));
    }
    Ok(token.clone())
}

fn events(found: StoryUpdate) -> impl Iterator<Item = Result<Event, axum::Error>> {
    let gap = found.has_gap.then(|| Ok(Event::default().event("gap").data("{}")));
    gap.into_iter().chain(
        found.lines.into_iter().map(|line| {
            Event::default().id(line.number.to_string()).json_data(describe_line(line))
        }),
    )
}
