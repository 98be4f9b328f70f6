//! Times the commands that pass through to an agent, for the sandbox's story.
//!
//! The times are the host's. Only the exit code comes from the guest, and it is found in the last
//! bytes of the answer, so a command's output is neither parsed nor kept.

use std::sync::Arc;
use std::time::{Instant, SystemTime};

use axum::body::Body;
use axum::extract::Request;
use axum::response::Response;
use forkyard_agent_protocol::envd::{
    Frame, FrameDecoder, ProcessEvent, ProcessResponse, StartRequest,
};
use forkyard_model::Trace;
use forkyard_model::story::Line;
use forkyard_rpc::trace::Span;
use futures::TryStreamExt;
use parking_lot::Mutex;

use crate::guest::GuestClient;
use crate::run::Story;

/// This is enough for a command with all the variables that it may have.
const MAX_REQUEST_BYTES: usize = 256 << 10;
const TAIL_BYTES: usize = 512;
const END_EVENT: &[u8] = br#"{"event":{"end":"#;

pub async fn timed(
    guest: &GuestClient,
    story: &Story,
    trace: Option<Trace>,
    request: Request,
) -> Result<Response, &'static str> {
    let timer = Arc::new(Mutex::new(CommandTimer {
        story: story.clone(),
        began: (SystemTime::now(), Instant::now()),
        head: Some(Default::default()),
        line: None,
        tail: Vec::new(),
        span: Span::under(trace, "command"),
    }));
    let asking = timer.clone();
    let request = request.map(|body| {
        Body::from_stream(
            body.into_data_stream().inspect_ok(move |it| asking.lock().on_request_chunk(it)),
        )
    });
    Ok(guest.send(request).await?.map(|body| {
        Body::from_stream(
            body.into_data_stream().inspect_ok(move |it| timer.lock().on_response_chunk(it)),
        )
    }))
}

/// Writes a command's line as its request passes, whether or not the guest ever answers. The line
/// is completed when the end event passes, or else when the answer is dropped.
struct CommandTimer {
    story: Story,
    began: (SystemTime, Instant),
    /// The request so far and its length, until the line is written.
    head: Option<(FrameDecoder, usize)>,
    line: Option<Line>,
    tail: Vec<u8>,
    span: Span,
}

impl CommandTimer {
    fn on_request_chunk(&mut self, chunk: &[u8]) {
        let Some((frames, length)) = &mut self.head else { return };
        frames.push(chunk);
        *length += chunk.len();
        let label = match frames.pop::<StartRequest>() {
            Ok(None) if *length < MAX_REQUEST_BYTES => return,
            Ok(Some(Frame::Message(start))) => start.process.label(),
            _ => "(a command that is too long to show, or malformed)".to_owned(),
        };
        let request = self.span.trace().map(|trace| trace.request);
        self.head = None;
        self.line = self.story.command(&label, self.began.0, request);
    }

    fn on_response_chunk(&mut self, chunk: &[u8]) {
        self.tail.extend(&chunk[chunk.len().saturating_sub(TAIL_BYTES)..]);
        self.tail.drain(..self.tail.len().saturating_sub(TAIL_BYTES));
        if let Some(code) = exit_code(&self.tail) {
            self.end(Some(code));
        }
    }

    fn end(&mut self, exit_code: Option<i32>) {
        if let Some(line) = self.line.take() {
            self.story.command_ended(line, self.began.1.elapsed(), exit_code);
        }
    }
}

impl Drop for CommandTimer {
    fn drop(&mut self) {
        self.end(None);
    }
}

/// Output travels as base64, so it cannot look like an event.
fn exit_code(tail: &[u8]) -> Option<i32> {
    let at = tail.windows(END_EVENT.len()).rposition(|bytes| bytes == END_EVENT)?;
    match serde_json::Deserializer::from_slice(&tail[at..]).into_iter().next()?.ok()? {
        ProcessResponse { event: ProcessEvent::End(exit) } => Some(exit.exit_code),
        _ => None,
    }
}

#[test]
fn an_exit_code_is_found_only_in_a_whole_end() {
    use forkyard_agent_protocol::envd::{Exit, end_frame, frame};

    let event = ProcessEvent::End(Exit { exit_code: 3, ..Exit::default() });
    let end = frame(&ProcessResponse { event }).unwrap();
    assert_eq!(exit_code(&[&b"AAAA\"}}}"[..], &end, &end_frame(None).unwrap()].concat()), Some(3));
    assert_eq!(exit_code(&end[..end.len() - 1]), None);
}
