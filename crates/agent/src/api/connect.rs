//! The server's side of the Connect protocol.

use std::fmt::Display;
use std::io;
use std::time::Duration;

use forkyard_agent_protocol::envd::{self, Code, Frame, FrameDecoder, MAX_MESSAGE_BYTES, RpcError};
use futures::stream::{self, BoxStream, StreamExt};
use http::{HeaderMap, StatusCode};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Response, chunked, json};

const KEEPALIVE_HEADER: &str = "keepalive-ping-interval";
const DEFAULT_KEEPALIVE_SECONDS: u64 = 50;

/// The messages of a streamed answer. The first error is its last item.
pub type Messages<T> = BoxStream<'static, Result<T, RpcError>>;

#[derive(Serialize, Deserialize)]
pub struct Empty {}

pub fn invalid(cause: impl Display) -> RpcError {
    RpcError::new(Code::InvalidArgument, format!("invalid request: {cause}"))
}

pub async fn read_unary<T: DeserializeOwned>(body: Incoming) -> Result<T, RpcError> {
    let body = Limited::new(body, MAX_MESSAGE_BYTES).collect().await.map_err(|error| {
        invalid(format_args!("cannot read a body of at most {MAX_MESSAGE_BYTES} bytes: {error}"))
    })?;
    serde_json::from_slice(&body.to_bytes()).map_err(invalid)
}

/// The messages of a streamed request.
pub struct RequestStream {
    body: Incoming,
    decoder: FrameDecoder,
}

impl RequestStream {
    pub fn new(body: Incoming) -> Self {
        Self { body, decoder: FrameDecoder::default() }
    }

    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>, RpcError> {
        loop {
            match self.decoder.pop().map_err(invalid)? {
                Some(Frame::Message(message)) => return Ok(Some(message)),
                Some(Frame::End(_)) => return Ok(None),
                None => {}
            }
            match self.body.frame().await.transpose().map_err(invalid)? {
                Some(frame) => self.decoder.push(&frame.into_data().unwrap_or_default()),
                None if self.decoder.is_empty() => return Ok(None),
                None => return Err(invalid("the body ends in the middle of a frame")),
            }
        }
    }

    /// Reads the request's only message. The body is read to its end, so that the connection can be
    /// used again.
    pub async fn only<T: DeserializeOwned>(mut self) -> Result<T, RpcError> {
        match (self.next().await?, self.next::<Empty>().await?) {
            (Some(message), None) => Ok(message),
            _ => Err(invalid("this procedure takes exactly one message")),
        }
    }
}

pub fn unary<T: Serialize>(result: Result<T, RpcError>) -> Response {
    match result {
        Ok(message) => json(StatusCode::OK, &message),
        Err(error) => json(status_of(error.code), &error),
    }
}

pub fn status_of(code: Code) -> StatusCode {
    StatusCode::from_u16(code.http_status()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)
}

/// A stream's status is always 200: its error travels in the last frame.
pub fn streamed<T: Serialize + Send + 'static>(result: Result<Messages<T>, RpcError>) -> Response {
    let messages = result.unwrap_or_else(|error| stream::iter([Err(error)]).boxed());
    let frames = stream::unfold(Some(messages), |messages| async {
        let mut messages = messages?;
        Some(match messages.next().await.transpose() {
            Ok(Some(message)) => (envd::frame(&message), Some(messages)),
            last => (envd::end_frame(last.err()), None),
        })
    });
    chunked(envd::STREAM_CONTENT_TYPE, frames.map(|frame| frame.map_err(io::Error::other)))
}

/// The call's deadline. Zero means none.
pub fn timeout(headers: &HeaderMap) -> Result<Option<Duration>, RpcError> {
    Ok(positive(headers, envd::TIMEOUT_HEADER)?.map(Duration::from_millis))
}

/// How long a stream may stay silent.
pub fn keepalive(headers: &HeaderMap) -> Result<Duration, RpcError> {
    let seconds = positive(headers, KEEPALIVE_HEADER)?;
    Ok(Duration::from_secs(seconds.unwrap_or(DEFAULT_KEEPALIVE_SECONDS)))
}

fn positive(headers: &HeaderMap, name: &str) -> Result<Option<u64>, RpcError> {
    let Some(value) = headers.get(name) else { return Ok(None) };
    match value.to_str().ok().filter(|digits| digits.len() <= 10).map(str::parse) {
        Some(Ok(number)) => Ok((number > 0).then_some(number)),
        _ => Err(invalid(format_args!("{name} must be a whole number of up to 10 digits"))),
    }
}
