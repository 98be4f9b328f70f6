//! Calls a sandbox's agent, as root. A guest writes the answers, so none is trusted.

use axum::body::{Body, Bytes};
use axum::extract::Request;
use forkyard_agent_protocol::envd::{self, MAX_MESSAGE_BYTES};
use forkyard_agent_protocol::link::AGENT_PORT;
use forkyard_catalog::{Rejection, State};
use forkyard_model::SandboxId;
use futures::TryStreamExt;
use http::StatusCode;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::request::Builder;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::budget::Reservation;
use super::failure::malformed;
use super::{Answer, Region};
use crate::api_error::ApiError;
use crate::operations::OperationError;

pub const ROOT: &str = "root";

/// The limit on an answer that reserves nothing of the memory budget.
const MAX_SMALL_BYTES: usize = 256 << 10;

#[derive(Deserialize)]
struct Refusal {
    message: String,
}

impl Region {
    /// Returns the body of the agent's answer, if that is a success. A hibernated sandbox is woken.
    pub async fn ask(&self, id: &SandboxId, head: Builder, body: impl Into<Body>) -> Answer<Body> {
        self.ask_at(
            AGENT_PORT,
            id,
            head.header(AUTHORIZATION, envd::authorization(ROOT)),
            body.into(),
        )
        .await
    }

    pub async fn ask_at(
        &self,
        port: u16,
        id: &SandboxId,
        head: Builder,
        body: Body,
    ) -> Answer<Body> {
        let request = head.body(body);
        let request = request.map_err(ApiError::bad_request)?;
        let response = match self.proxy.send_for(&self.operations, id, port, request).await {
            Ok(response) => response,
            Err(error) => return Err(self.explain(id, error).await),
        };
        let status = response.status();
        if status.is_success() {
            return Ok(response.into_body());
        }
        let Refusal { message } = json(response.into_body()).await?;
        Err(refused(status.as_u16(), message))
    }

    /// A unary call of the Connect protocol.
    pub async fn call(
        &self,
        id: &SandboxId,
        procedure: &str,
        message: impl Serialize,
    ) -> Answer<Body> {
        let head = Request::post(procedure).header(CONTENT_TYPE, envd::UNARY_CONTENT_TYPE);
        let body = serde_json::to_vec(&message).map_err(ApiError::bad_request)?;
        self.ask(id, head, body).await
    }

    /// Finds the real cause of a 502, which the proxy gives whether the sandbox has ended, is
    /// paused or cannot be reached.
    async fn explain(&self, id: &SandboxId, error: ApiError) -> ApiError {
        if error.status() != StatusCode::BAD_GATEWAY {
            return error;
        }
        match self.operations.get(id.clone()).await.map(|now| now.sandbox) {
            Ok(now) if now.state != State::Running && !now.spec.policy.wake_on_traffic => {
                OperationError::from(Rejection::Paused(now.id)).into()
            }
            Err(ended) if ended.rejection().is_some() => ended.into(),
            _ => error,
        }
    }
}

pub async fn json<T: DeserializeOwned>(body: Body) -> Answer<T> {
    let bytes: Bytes = axum::body::to_bytes(body, MAX_SMALL_BYTES).await.map_err(malformed)?;
    serde_json::from_slice(&bytes).map_err(malformed)
}

pub async fn large_json<T: DeserializeOwned>(
    body: Body,
    reservation: &mut Reservation,
) -> Answer<T> {
    let mut chunks = body.into_data_stream();
    let mut bytes = Vec::new();
    while let Some(chunk) = chunks.try_next().await.map_err(malformed)? {
        if bytes.len() + chunk.len() > MAX_MESSAGE_BYTES {
            return Err(malformed(format_args!("it is over {MAX_MESSAGE_BYTES} bytes")));
        }
        bytes.extend_from_slice(&chunk);
        reservation.resize(bytes.len())?;
    }
    serde_json::from_slice(&bytes).map_err(malformed)
}

/// A guest does not get to say that the caller's key is wrong, or that the region is full.
pub fn refused(status: u16, message: String) -> ApiError {
    let status = match status {
        400 | 403 => StatusCode::BAD_REQUEST,
        404 => StatusCode::NOT_FOUND,
        409 => StatusCode::CONFLICT,
        429 => StatusCode::TOO_MANY_REQUESTS,
        507 => StatusCode::INSUFFICIENT_STORAGE,
        _ => StatusCode::BAD_GATEWAY,
    };
    ApiError::new(status, message)
}
