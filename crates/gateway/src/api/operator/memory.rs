//! The memory of any team's sandbox.

use axum::Json;
use forkyard_api_types::SandboxMemory;

use crate::api::extract::Id;
use crate::api::native::memory::read_memory;
use crate::api::{Answer, Api};
use crate::operations::TeamScope;

/// Tell how much memory a sandbox of any team takes on its host, without waking it
#[utoipa::path(get, path = "/region/sandboxes/{sandboxID}/memory",
    params(("sandboxID" = String, Path)),
    responses((status = 200, description = "The last measurement", body = SandboxMemory)),
)]
pub async fn get_any_memory(api: Api, Id(id): Id) -> Answer<Json<SandboxMemory>> {
    read_memory(api, TeamScope::Region, id).await
}
