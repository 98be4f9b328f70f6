//! The lifecycle events of every team's sandboxes.

use axum::response::Response;
use forkyard_api_types::StoryLine;
use http::HeaderMap;

use crate::api::extract::Parameters;
use crate::api::native::events::{Since, follow};
use crate::api::{Answer, Api};
use crate::operations::TeamScope;

/// Follow the lifecycle events of every team's sandboxes
#[utoipa::path(get, path = "/region/events", params(Since), responses(
    (status = 200, content_type = "text/event-stream", body = StoryLine, description = "The stream has the same form as that of /events"),
))]
pub async fn follow_all(
    api: Api,
    headers: HeaderMap,
    Parameters(since): Parameters<Since>,
) -> Answer<Response> {
    follow(api, TeamScope::Region, headers, since).await
}
