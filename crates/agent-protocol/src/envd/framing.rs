//! Connect's stream framing: a flag byte, a 4-byte big-endian length, and that much JSON.

use bytes::{Buf, Bytes, BytesMut};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::RpcError;

/// The largest message, framed or unary, that either side sends or accepts.
pub const MAX_MESSAGE_BYTES: usize = 32 << 20;

/// An honest agent sends a command's output 32 KiB at a time.
const MAX_EVENT_BYTES: usize = 256 << 10;

const HEADER_BYTES: usize = 5;
const MESSAGE: u8 = 0;
const END: u8 = 2;

#[derive(Debug, PartialEq, Eq)]
pub enum Frame<T> {
    Message(T),
    End(EndOfStream),
}

/// The last frame of an answer. An answer without one was cut short.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct EndOfStream {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<RpcError>,
}

#[derive(Debug, thiserror::Error)]
pub enum FrameError {
    #[error("a message of {length} bytes is over the limit of {limit}")]
    TooLarge { length: usize, limit: usize },
    #[error("a frame has the flags {0:#04x}; only uncompressed frames are supported")]
    Flags(u8),
    #[error("a frame does not hold the expected JSON: {0}")]
    Json(serde_json::Error),
}

pub fn frame(message: &impl Serialize) -> Result<Bytes, FrameError> {
    encode(MESSAGE, message)
}

pub fn end_frame(error: Option<RpcError>) -> Result<Bytes, FrameError> {
    encode(END, &EndOfStream { error })
}

fn encode(flags: u8, message: &impl Serialize) -> Result<Bytes, FrameError> {
    let mut frame = vec![flags, 0, 0, 0, 0];
    serde_json::to_writer(&mut frame, message).map_err(FrameError::Json)?;
    let length = frame.len() - HEADER_BYTES;
    if length > MAX_MESSAGE_BYTES {
        return Err(FrameError::TooLarge { length, limit: MAX_MESSAGE_BYTES });
    }
    frame[1..HEADER_BYTES].copy_from_slice(&(length as u32).to_be_bytes());
    Ok(frame.into())
}

/// Reassembles frames from a body's chunks. Drained after each push, it buffers at most one chunk
/// more than its limit, which by default is [`MAX_MESSAGE_BYTES`].
#[derive(Debug)]
pub struct FrameDecoder {
    buffer: BytesMut,
    limit: usize,
}

impl Default for FrameDecoder {
    fn default() -> Self {
        Self { buffer: BytesMut::new(), limit: MAX_MESSAGE_BYTES }
    }
}

impl FrameDecoder {
    /// Makes a decoder with a small limit, for a command's events. Thousands of commands may be
    /// followed at once.
    pub fn of_events() -> Self {
        Self { limit: MAX_EVENT_BYTES, ..Self::default() }
    }

    pub fn push(&mut self, chunk: &[u8]) {
        self.buffer.extend_from_slice(chunk);
    }

    /// The next whole frame, or `None` until more is pushed.
    pub fn pop<T: DeserializeOwned>(&mut self) -> Result<Option<Frame<T>>, FrameError> {
        let Some(&[flags, length @ ..]) = self.buffer.first_chunk::<HEADER_BYTES>() else {
            return Ok(None);
        };
        let length = u32::from_be_bytes(length) as usize;
        if flags != MESSAGE && flags != END {
            return Err(FrameError::Flags(flags));
        }
        if length > self.limit {
            return Err(FrameError::TooLarge { length, limit: self.limit });
        }
        if self.buffer.len() < HEADER_BYTES + length {
            return Ok(None);
        }
        self.buffer.advance(HEADER_BYTES);
        let json = self.buffer.split_to(length);
        let frame = match flags {
            END => serde_json::from_slice(&json).map(Frame::End),
            _ => serde_json::from_slice(&json).map(Frame::Message),
        };
        frame.map(Some).map_err(FrameError::Json)
    }

    /// False if the body has stopped in the middle of a frame.
    pub fn is_empty(&self) -> bool {
        self.buffer.is_empty()
    }
}

/// Whether a stream that begins with these bytes has no message.
pub fn starts_with_end_frame(stream: &[u8]) -> bool {
    stream.first() == Some(&END)
}

/// Where a stream is among its frames, without buffering any.
#[derive(Default)]
pub struct Position {
    header: Vec<u8>,
    payload_left: usize,
    ended: bool,
}

impl Position {
    pub fn pass(&mut self, mut bytes: &[u8]) {
        loop {
            let skipped = self.payload_left.min(bytes.len());
            self.payload_left -= skipped;
            let Some((&byte, rest)) = bytes[skipped..].split_first() else { return };
            bytes = rest;
            self.header.push(byte);
            if let Some(&[flags, length @ ..]) = self.header.first_chunk::<HEADER_BYTES>() {
                self.payload_left = u32::from_be_bytes(length) as usize;
                self.ended |= flags == END;
                self.header.clear();
            }
        }
    }

    pub fn is_between_frames(&self) -> bool {
        self.header.is_empty() && self.payload_left == 0 && !self.ended
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::envd::Code;

    #[test]
    fn frames_are_reassembled_from_single_bytes() {
        let error = Some(RpcError::new(Code::NotFound, "gone"));
        let wire = [frame(&7).unwrap(), end_frame(error.clone()).unwrap()].concat();
        assert_eq!(&wire[..7], b"\0\0\0\0\x017\x02");

        let mut decoder = FrameDecoder::default();
        let mut frames = Vec::new();
        for byte in wire {
            decoder.push(&[byte]);
            frames.extend(decoder.pop::<u8>().unwrap());
        }
        assert_eq!(frames, [Frame::Message(7), Frame::End(EndOfStream { error })]);
        assert!(decoder.is_empty());
    }

    #[test]
    fn a_frame_can_be_added_only_between_frames_and_before_the_end() {
        let message = frame(&"hello").unwrap();
        let wire = [&message[..], &message, &end_frame(None).unwrap()].concat();
        for cut in 0..=wire.len() {
            for chunk_bytes in [1, 7, 100] {
                let mut position = Position::default();
                wire[..cut].chunks(chunk_bytes).for_each(|chunk| position.pass(chunk));
                let between = [0, message.len(), 2 * message.len()].contains(&cut);
                assert_eq!(position.is_between_frames(), between, "{cut}");
            }
        }
    }

    #[test]
    fn a_bad_frame_is_refused_from_its_header() {
        let refusal = |header: &[u8]| {
            let mut decoder = FrameDecoder::default();
            decoder.push(header);
            decoder.pop::<u8>().unwrap_err()
        };
        assert!(matches!(refusal(b"\0\xff\0\0\0"), FrameError::TooLarge { .. }));
        assert!(matches!(refusal(b"\x01\0\0\0\x01"), FrameError::Flags(1)));
    }
}
