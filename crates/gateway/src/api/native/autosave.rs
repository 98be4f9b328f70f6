//! Turns automatic snapshots and failover on and off.

use forkyard_api_types::Autosave;
use http::StatusCode;

use crate::api::e2b::autosave::setting;
use crate::api::extract::{Id, Object};
use crate::api::{Answer, Api};

/// Set how often a sandbox is saved, and whether it fails over
#[utoipa::path(put, path = "/sandboxes/{sandboxID}/autosave", request_body = Autosave,
    params(("sandboxID" = String, Path)),
    responses((status = 204, description = "The settings are stored, and a first save is ordered")),
)]
pub async fn set_autosave(
    api: Api,
    Id(id): Id,
    Object(autosave): Object<Autosave>,
) -> Answer<StatusCode> {
    api.operations.set_policy(id, vec![setting(autosave)]).await?;
    Ok(StatusCode::NO_CONTENT)
}
