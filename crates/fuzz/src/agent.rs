//! Fuzzes the parsers of what an agent says. The input's first byte is the size of the pieces in
//! which the rest arrives.
//!
//! The rest is read as it is, and again with each line made a frame, so that lengths are right. A
//! line's first byte is its flags. Each line is also read as the agent's other messages.

use std::fmt::Debug;

use forkyard_agent_protocol::envd::{
    Frame, FrameDecoder, Position, ProcessResponse, StartRequest, frame,
};
use forkyard_agent_protocol::{handshake, logs, metrics, ports};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub fn agent(input: &[u8]) {
    let Some((&piece, wire)) = input.split_first() else { return };
    let mut framed = Vec::new();
    for (flags, json) in wire.split(|byte| *byte == b'\n').filter_map(<[u8]>::split_first) {
        framed.extend([&[*flags][..], &(json.len() as u32).to_be_bytes(), json].concat());
        _ = serde_json::from_slice::<handshake::Reply>(json);
        _ = serde_json::from_slice::<logs::Line>(json);
        _ = serde_json::from_slice::<metrics::Metrics>(json);
        _ = serde_json::from_slice::<Vec<ports::Port>>(json);
    }
    for wire in [wire, &framed] {
        check::<ProcessResponse>(wire, usize::from(piece) + 1);
        // The gateway reads this message, for a checkpoint's label.
        check::<StartRequest>(wire, usize::from(piece) + 1);
    }
}

fn check<T: Serialize + DeserializeOwned + PartialEq + Debug>(wire: &[u8], piece: usize) {
    let (frames, failure) = decode::<T>(wire, piece);
    let whole = decode::<T>(wire, usize::MAX);
    assert_eq!((&frames, &failure), (&whole.0, &whole.1));
    for message in frames {
        if let Frame::Message(inner) = &message {
            let again = frame(inner).expect("what was read can be written");
            assert_eq!(decode::<T>(&again, usize::MAX), (vec![message], None));
        }
    }
}

/// Returns the frames up to the first error. `Position`, which buffers none, must agree where they
/// end.
fn decode<T: DeserializeOwned>(wire: &[u8], piece: usize) -> (Vec<Frame<T>>, Option<String>) {
    let mut decoder = FrameDecoder::of_events();
    let mut position = Position::default();
    let mut frames = Vec::new();
    for piece in wire.chunks(piece) {
        decoder.push(piece);
        position.pass(piece);
        loop {
            match decoder.pop() {
                Ok(Some(frame)) => frames.push(frame),
                Ok(None) => break,
                Err(error) => return (frames, Some(error.to_string())),
            }
        }
    }
    let has_ended = frames.iter().any(|frame| matches!(frame, Frame::End(_)));
    assert_eq!(position.is_between_frames(), decoder.is_empty() && !has_ended);
    (frames, None)
}
