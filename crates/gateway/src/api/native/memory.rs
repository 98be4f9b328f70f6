//! The memory that a sandbox takes on its host. The worker answers from its last measurement, so a
//! look never reaches the guest, and cannot wake it.

use axum::Json;
use forkyard_api_types::SandboxMemory;
use forkyard_model::SandboxId;
use forkyard_rpc::worker::RunMemory;

use crate::api::extract::Id;
use crate::api::{Answer, Api};
use crate::operations::TeamScope;

/// Another team's guest can bring a template's pages into memory, and exact figures would let a
/// team tell files apart by their sizes. So a team sees those figures only in steps of this size.
const TEAM_STEP_BYTES: u64 = 4 << 20;

/// Tell how much memory a sandbox takes on its host, without waking it
#[utoipa::path(get, path = "/sandboxes/{sandboxID}/memory", params(("sandboxID" = String, Path)),
    responses((status = 200, body = SandboxMemory,
        description = "The last measurement, with shared and spilled memory rounded down to 4 MiB")),
)]
pub async fn get_memory(api: Api, Id(id): Id) -> Answer<Json<SandboxMemory>> {
    read_memory(api, TeamScope::OwnTeam, id).await
}

pub async fn read_memory(api: Api, scope: TeamScope, id: SandboxId) -> Answer<Json<SandboxMemory>> {
    let memory = api.operations.sandbox_memory(scope, id).await?;
    Ok(Json(memory.map(|memory| describe(scope, memory)).unwrap_or_default()))
}

fn describe(scope: TeamScope, memory: RunMemory) -> SandboxMemory {
    let shown = |bytes: u64| match scope {
        TeamScope::OwnTeam => bytes - bytes % TEAM_STEP_BYTES,
        TeamScope::Region => bytes,
    };
    let shared_bytes = shown(memory.shared_bytes);
    SandboxMemory {
        used_bytes: Some(memory.private_bytes.saturating_add(shared_bytes)),
        shared_bytes: Some(shared_bytes),
        spilled_bytes: Some(shown(memory.spilled_bytes)),
        shrunk: Some(memory.shrunk),
        waiting: memory.waiting,
    }
}
