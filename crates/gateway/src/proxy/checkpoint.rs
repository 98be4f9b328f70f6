//! The checkpoint that comes before a command.

use forkyard_guest::envd::{Frame, FrameDecoder, MAX_MESSAGE_BYTES, START_PATH, StartRequest};
use forkyard_guest::link::AGENT_PORT;
use http::Method;

use super::hop::Parcel;
use crate::api_error::ApiError;

pub fn starts_a_command(parcel: &Parcel) -> bool {
    parcel.port == AGENT_PORT && parcel.method == Method::POST && parcel.path.path() == START_PATH
}

/// The command as its user wrote it.
pub async fn label(parcel: &mut Parcel) -> Result<String, ApiError> {
    let mut frames = FrameDecoder::default();
    frames.push(&parcel.body.hold(MAX_MESSAGE_BYTES).await?);
    match frames.pop() {
        Ok(Some(Frame::Message(StartRequest { process, .. }))) => Ok(process.label()),
        Ok(_) => Err(ApiError::bad_request("the body holds no command")),
        Err(error) => Err(ApiError::bad_request(error)),
    }
}
