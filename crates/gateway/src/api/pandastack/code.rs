//! Code contexts, which the `code-interpreter` template's server has.

use axum::Json;
use axum::body::Body;
use axum::extract::Request;
use axum::response::Response;
use forkyard_agent_protocol::link::INTERPRETER_PORT;
use forkyard_model::SandboxId;
use http::StatusCode;
use http::request::Builder;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Answer, Api, Region, agent};
use crate::api::extract::{Id, Object, PathParameters};
use crate::api_error::ApiError;

/// A session's id is made of letters and digits, like a sandbox's.
type SessionId = SandboxId;

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = pandastack::SessionRequest)]
pub struct SessionRequest {
    /// The language is `python` or `bash`. The default is `python`.
    language: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = pandastack::Session)]
pub struct Session {
    id: String,
    language: String,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = pandastack::CodeRequest)]
pub struct CodeRequest {
    code: String,
    /// The code is interrupted after this many milliseconds. With 0 or none, it never is.
    timeout_ms: Option<u32>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = pandastack::CodeResult)]
pub struct CodeResult {
    results: Vec<Rendering>,
    stdout: String,
    stderr: String,
    /// If the code failed, this is its traceback.
    error: Option<String>,
    exit_code: i32,
    duration_ms: u64,
    /// A result that timed out is answered with a 504.
    #[serde(skip_serializing)]
    #[schema(ignore)]
    timed_out: bool,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = pandastack::Rendering)]
struct Rendering {
    /// The data has this media type.
    r#type: String,
    data: String,
}

impl Region {
    async fn interpret(
        &self,
        id: &SandboxId,
        head: Builder,
        body: &impl Serialize,
    ) -> Answer<Body> {
        let body = serde_json::to_vec(body).map_err(ApiError::bad_request)?;
        self.ask_at(INTERPRETER_PORT, id, head, body.into()).await.map_err(|error| match error.status() {
            StatusCode::BAD_GATEWAY => error.after("code contexts need a sandbox of the template that `forkyard template build code-interpreter` makes"),
            _ => error,
        })
    }
}

/// Start a kernel
#[utoipa::path(post, path = "/v1/sandboxes/{id}/repl/sessions", params(("id" = String, Path)), request_body = SessionRequest,
    responses((status = 200, description = "The kernel is ready", body = Session)),
)]
pub async fn open_session(
    Api(region): Api,
    Id(id): Id,
    Object(request): Object<SessionRequest>,
) -> Answer<Json<Session>> {
    agent::json(region.interpret(&id, Request::post("/contexts"), &request).await?).await.map(Json)
}

/// Run code in a kernel, to its end
#[utoipa::path(post, path = "/v1/sandboxes/{id}/repl/sessions/{session}/run", request_body = CodeRequest,
    params(("id" = String, Path), ("session" = String, Path)),
    responses((status = 200, description = "The code has ended, perhaps in an error", body = CodeResult)),
)]
pub async fn run_code(
    Api(region): Api,
    PathParameters((id, session)): PathParameters<(SandboxId, SessionId)>,
    Object(request): Object<CodeRequest>,
) -> Answer<Response> {
    let body = region.interpret(&id, Request::post(format!("/run/{session}")), &request).await?;
    let mut reservation = region.budget.reserve(&id);
    match agent::large_json(body, &mut reservation).await? {
        // The SDKs look for this word.
        CodeResult { timed_out: true, .. } => {
            Err(ApiError::new(StatusCode::GATEWAY_TIMEOUT, "timeout: the code was interrupted"))
        }
        result => reservation.json(result),
    }
}

/// End a kernel
#[utoipa::path(delete, path = "/v1/sandboxes/{id}/repl/sessions/{session}",
    params(("id" = String, Path), ("session" = String, Path)),
    responses((status = 204, description = "The kernel has ended")),
)]
pub async fn close_session(
    Api(region): Api,
    PathParameters((id, session)): PathParameters<(SandboxId, SessionId)>,
) -> Answer<StatusCode> {
    drop(region.interpret(&id, Request::delete(format!("/contexts/{session}")), &()).await?);
    Ok(StatusCode::NO_CONTENT)
}
