//! The checkpoint that comes before a command.

use axum::body::Body;
use axum::response::Response;
use forkyard_agent_protocol::envd::{
    Frame, FrameDecoder, MAX_MESSAGE_BYTES, START_PATH, StartRequest, starts_with_end_frame,
};
use forkyard_agent_protocol::link::AGENT_PORT;
use forkyard_model::Epoch;
use futures::{StreamExt, stream};
use http::Method;

use super::upstream::OutboundRequest;
use crate::api_error::ApiError;
use crate::operations::ProvisionalCheckpoint;

/// The checkpoint of the command that is being delivered.
pub struct CommandCheckpoint {
    /// The epoch of the sandbox's cached location when the checkpoint was taken.
    pub epoch: Epoch,
    pub checkpoint: ProvisionalCheckpoint,
    pub may_have_run: bool,
}

/// Whether the agent refused to start a command. This waits for the first chunk of the answer, and
/// puts it back. An agent that has started a command says so at once, in a first message.
pub async fn is_refusal(response: &mut Response) -> bool {
    if !response.status().is_success() {
        return true;
    }
    let mut chunks = std::mem::take(response.body_mut()).into_data_stream().fuse();
    let first = chunks.next().await;
    let is_refusal = matches!(&first, Some(Ok(bytes)) if starts_with_end_frame(bytes));
    *response.body_mut() = Body::from_stream(stream::iter(first).chain(chunks));
    is_refusal
}

pub fn starts_a_command(outbound: &OutboundRequest) -> bool {
    outbound.port == AGENT_PORT
        && outbound.method == Method::POST
        && outbound.path.path() == START_PATH
}

/// Returns the command as its user wrote it, to label the checkpoint with.
pub async fn label(outbound: &mut OutboundRequest) -> Result<String, ApiError> {
    let mut frames = FrameDecoder::default();
    frames.push(&outbound.body.buffer(MAX_MESSAGE_BYTES).await?);
    match frames.pop() {
        Ok(Some(Frame::Message(StartRequest { process, .. }))) => Ok(process.label()),
        Ok(_) => Err(ApiError::bad_request("the body holds no command")),
        Err(error) => Err(ApiError::bad_request(error)),
    }
}
