//! The story of any team's sandbox.

use axum::Json;
use forkyard_api_types::Story;

use crate::api::extract::{Id, Parameters};
use crate::api::native::stories::{Page, read_story};
use crate::api::{Answer, Api};
use crate::operations::TeamScope;

/// Tell the story of a sandbox of any team
#[utoipa::path(get, path = "/region/sandboxes/{sandboxID}/story",
    params(("sandboxID" = String, Path), Page),
    responses((status = 200, description = "The sandbox's newest lines", body = Story)),
)]
pub async fn get_any_story(
    api: Api,
    Id(id): Id,
    Parameters(page): Parameters<Page>,
) -> Answer<Json<Story>> {
    read_story(api, TeamScope::Region, id, page).await
}
