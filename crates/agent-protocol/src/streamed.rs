//! Reads an answer that comes in pieces, and buffers only a bounded part of it whatever a guest
//! sends.

use std::error::Error;
use std::future::ready;
use std::io;

use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt};
use serde::de::DeserializeOwned;
use tokio_util::codec::{FramedRead, LinesCodec, LinesCodecError};
use tokio_util::io::StreamReader;

use crate::envd::{EndOfStream, Frame, FrameDecoder, FrameError, RpcError};

/// The messages of a streamed answer of the agent's: a command's events, or a build's reports.
pub struct Messages<S> {
    chunks: S,
    frames: FrameDecoder,
}

#[derive(Debug, thiserror::Error)]
pub enum MessageError {
    /// The agent said why it ended the stream.
    #[error(transparent)]
    Failed(RpcError),
    #[error(transparent)]
    Malformed(#[from] FrameError),
    #[error("its stream was cut")]
    Cut,
}

impl<E, S: Stream<Item = Result<Bytes, E>> + Unpin> Messages<S> {
    pub fn new(chunks: S) -> Self {
        Self { chunks, frames: FrameDecoder::of_events() }
    }

    /// Returns `None` only if the agent said that there are no more messages. It is safe to cancel.
    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>, MessageError> {
        loop {
            match self.frames.pop()? {
                Some(Frame::Message(message)) => return Ok(Some(message)),
                Some(Frame::End(EndOfStream { error })) => {
                    return error.map_or(Ok(None), |error| Err(MessageError::Failed(error)));
                }
                None => {}
            }
            let chunk = self.chunks.next().await.and_then(Result::ok);
            self.frames.push(&chunk.ok_or(MessageError::Cut)?);
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum LineError {
    #[error("the answer broke off")]
    Cut,
    #[error("a line of the answer is implausibly long")]
    TooLong,
    #[error("the answer is malformed")]
    Malformed(#[source] serde_json::Error),
}

/// Reads one JSON value a line. Blank lines only keep a connection alive.
pub fn json_lines<T: DeserializeOwned, E: Error + Send + Sync + 'static>(
    chunks: impl Stream<Item = Result<Bytes, E>>,
    max_line_bytes: usize,
) -> impl Stream<Item = Result<T, LineError>> {
    let bytes = StreamReader::new(chunks.map_err(io::Error::other));
    FramedRead::new(bytes, LinesCodec::new_with_max_length(max_line_bytes))
        .try_filter(|line| ready(!line.trim().is_empty()))
        .map(|line| match line {
            Ok(line) => serde_json::from_str(&line).map_err(LineError::Malformed),
            Err(LinesCodecError::Io(_)) => Err(LineError::Cut),
            Err(LinesCodecError::MaxLineLengthExceeded) => Err(LineError::TooLong),
        })
}

#[cfg(test)]
mod tests {
    use futures::executor::block_on;
    use futures::stream;

    use super::*;
    use crate::envd::{Code, end_frame, frame};

    fn bytewise(wire: &[u8]) -> impl Stream<Item = io::Result<Bytes>> + Unpin {
        stream::iter(wire.chunks(1).map(|byte| Ok(Bytes::copy_from_slice(byte))))
    }

    #[test]
    fn only_a_last_frame_without_an_error_is_a_good_end() {
        let after_a_message = |rest: &[u8]| {
            let wire = [&frame(&7).unwrap(), rest].concat();
            let mut messages = Messages::new(bytewise(&wire));
            assert_eq!(block_on(messages.next()).unwrap(), Some(7));
            block_on(messages.next::<u8>())
        };
        let end = end_frame(None).unwrap();
        assert_eq!(after_a_message(&end).unwrap(), None);
        for length in 0..end.len() {
            assert!(matches!(after_a_message(&end[..length]), Err(MessageError::Cut)));
        }
        let failure = end_frame(Some(RpcError::new(Code::NotFound, "gone"))).unwrap();
        assert_eq!(after_a_message(&failure).unwrap_err().to_string(), "gone");
        assert!(matches!(after_a_message(b"\0\0\x10\0\0"), Err(MessageError::Malformed(_))));
    }

    #[test]
    fn lines_are_bounded_and_blank_ones_are_passed_over() {
        let read = |wire| block_on(json_lines::<u32, _>(bytewise(wire), 4).try_collect::<Vec<_>>());
        assert_eq!(read(b"1\r\n\n 23\n4").unwrap(), [1, 23, 4]);
        assert!(matches!(read(b"12345\n"), Err(LineError::TooLong)));
        assert!(matches!(read(b"x\n"), Err(LineError::Malformed(_))));
    }
}
