//! Forks a kept snapshot or a template.

use axum::response::Response;
use forkyard_api_types::{ForkRequest, ForkResult};
use forkyard_catalog::Source;
use http::HeaderMap;

use crate::api::e2b::forks::{answer, commit};
use crate::api::extract::{NoIdempotencyKey, Object, PlacementHeader, SnapshotInPath};
use crate::api::{Answer, Api};

/// Fork a kept snapshot or a template
#[utoipa::path(post, path = "/snapshots/{snapshot}/fork", request_body = ForkRequest,
    params(
        ("snapshot" = String, Path, description = "The snapshot's name or id"),
        ("Forkyard-Placement" = Option<String>, Header, description = "same-host, other-host or spread"),
    ),
    responses((status = 201,
        description = "Every child, in order; or, if `Accept` says so, a line for each once it is ready",
        content((Vec<ForkResult> = "application/json"), (ForkResult = "application/x-ndjson")),
    )),
)]
pub async fn fork_snapshot(
    api: Api,
    SnapshotInPath(snapshot): SnapshotInPath,
    placement: PlacementHeader,
    _: NoIdempotencyKey,
    headers: HeaderMap,
    Object(request): Object<ForkRequest>,
) -> Answer<Response> {
    let children = commit(&api, request, Source::Named(snapshot), placement).await?;
    Ok(answer(api, children, &headers).await)
}
