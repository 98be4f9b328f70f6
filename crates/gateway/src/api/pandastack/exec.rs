//! Runs a command, and gives its output whole or as it comes.

use std::fmt::Display;
use std::pin::pin;
use std::time::{Duration, Instant};

use axum::body::{Body, BodyDataStream};
use axum::extract::Request;
use axum::response::Response;
use encoding_rs::{Decoder, UTF_8};
use forkyard_agent_protocol::envd::{
    self, Base64, Code, Exit, Output, ProcessConfig, ProcessEvent, ProcessResponse, RpcError,
    Selector, SendSignalRequest, Signal, StartRequest,
};
use forkyard_agent_protocol::streamed::{MessageError, Messages};
use forkyard_model::SandboxId;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use http::StatusCode;
use http::header::CONTENT_TYPE;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::timeout;
use utoipa::ToSchema;

use super::{Answer, Api, Region, agent, events};
use crate::api::extract::{Id, Object};
use crate::api_error::ApiError;

/// The limit on stdout and stderr together.
const MAX_OUTPUT_MIB: usize = 16;
const KILL_WITHIN: Duration = Duration::from_secs(30);
/// The agent's timeout header has room for ten digits of milliseconds.
const MAX_TIMEOUT_SECONDS: u64 = 9_999_999;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = pandastack::ExecRequest)]
pub struct ExecRequest {
    /// The command runs in a login shell as root, with no input.
    cmd: String,
    /// The command is killed after this many seconds. With 0 or none, it never is.
    timeout_seconds: Option<u64>,
}

#[derive(Default, Serialize, ToSchema)]
#[schema(as = pandastack::ExecResult)]
pub struct ExecResult {
    stdout: String,
    stderr: String,
    /// The exit code is -1 if a signal ended the command.
    exit_code: i32,
    duration_ms: u128,
}

/// Run a command to its end
#[utoipa::path(post, path = "/v1/sandboxes/{id}/exec", params(("id" = String, Path)),
    request_body = ExecRequest,
    responses((status = 200, description = "The command has ended, with any status", body = ExecResult)),
)]
pub async fn exec(
    Api(region): Api,
    Id(id): Id,
    Object(request): Object<ExecRequest>,
) -> Answer<Response> {
    let began = Instant::now();
    let tag = hex::encode(rand::random::<[u8; 8]>());
    let mut pieces = pin!(start(&region, &id, request, Some(tag.clone())).await?);
    let mut result = ExecResult::default();
    let mut reservation = region.budget.reserve(&id);
    while let Some(piece) = pieces.try_next().await? {
        match piece {
            Piece::Stdout(text) => result.stdout.push_str(&text),
            Piece::Stderr(text) => result.stderr.push_str(&text),
            Piece::Exit(code) => result.exit_code = code,
        }
        let reserved = match result.stdout.len() + result.stderr.len() {
            bytes if bytes > MAX_OUTPUT_MIB << 20 => Err(ApiError::bad_request(format_args!(
                "it wrote over {MAX_OUTPUT_MIB} MiB; stream its output, or send that to a file"
            ))),
            bytes => reservation.resize(bytes),
        };
        if let Err(error) = reserved {
            let kill = SendSignalRequest { process: Selector::Tag(tag), signal: Signal::Kill };
            // The kill may fail because the command has ended by itself.
            _ = timeout(KILL_WITHIN, region.call(&id, "/process.Process/SendSignal", kill)).await;
            return Err(error.after("the command was stopped"));
        }
    }
    reservation.json(ExecResult { duration_ms: began.elapsed().as_millis(), ..result })
}

/// Run a command, and stream its output
#[utoipa::path(post, path = "/v1/sandboxes/{id}/exec/stream", params(("id" = String, Path)),
    request_body = ExecRequest,
    responses((status = 200, content_type = "text/event-stream", body = String,
        description = "`stdout` and `stderr` events of `{chunk}`, then `exit` with `{exit_code}` or `error` with `{error}`")),
)]
pub async fn exec_stream(
    Api(region): Api,
    Id(id): Id,
    Object(request): Object<ExecRequest>,
) -> Answer<Response> {
    let pieces = start(&region, &id, request, None).await?;
    Ok(events::respond(pieces.map_ok(|piece| match piece {
        Piece::Stdout(text) => ("stdout", json!({"chunk": text})),
        Piece::Stderr(text) => ("stderr", json!({"chunk": text})),
        Piece::Exit(code) => ("exit", json!({"exit_code": code})),
    })))
}

async fn start(
    region: &Region,
    id: &SandboxId,
    ExecRequest { cmd, timeout_seconds }: ExecRequest,
    tag: Option<String>,
) -> Answer<impl Stream<Item = Answer<Piece>> + use<>> {
    let seconds = timeout_seconds.unwrap_or(0);
    if seconds > MAX_TIMEOUT_SECONDS {
        return Err(ApiError::bad_request(format_args!(
            "timeout_seconds is over {MAX_TIMEOUT_SECONDS}; leave it out to set no limit"
        )));
    }
    let head = Request::post(envd::START_PATH)
        .header(CONTENT_TYPE, envd::STREAM_CONTENT_TYPE)
        .header(envd::TIMEOUT_HEADER, seconds * 1000);
    let process = ProcessConfig::shell(&cmd);
    let request = StartRequest { process, tag, stdin: Some(false), pty: None };
    let request = envd::frame(&request).map_err(ApiError::bad_request)?;
    Ok(pieces(region.ask(id, head, request).await?))
}

#[derive(Debug, PartialEq, Eq)]
enum Piece {
    Stdout(String),
    Stderr(String),
    Exit(i32),
}

/// The stream always ends in an exit code or an error, since the JavaScript SDK takes any other end
/// for success.
fn pieces(body: Body) -> impl Stream<Item = Answer<Piece>> {
    let [stdout, stderr] = [(); 2].map(|()| UTF_8.new_decoder_without_bom_handling());
    let reader = Reader { events: Messages::new(body.into_data_stream()), stdout, stderr };
    let batches = stream::try_unfold(Some(reader), |reader| async {
        let Some(mut reader) = reader else { return Answer::Ok(None) };
        let pieces = reader.next().await?;
        let goes_on = !matches!(pieces.last(), Some(Piece::Exit(_)));
        Ok(Some((stream::iter(pieces).map(Ok), goes_on.then_some(reader))))
    });
    batches.try_flatten()
}

struct Reader {
    events: Messages<BodyDataStream>,
    /// Each decoder keeps the start of a character whose rest is yet to come.
    stdout: Decoder,
    stderr: Decoder,
}

impl Reader {
    async fn next(&mut self) -> Answer<Vec<Piece>> {
        let mut pieces = match self.event().await? {
            ProcessEvent::Data(Output::Stdout(Base64(bytes))) => {
                vec![Piece::Stdout(decode(&mut self.stdout, &bytes, false))]
            }
            ProcessEvent::Data(Output::Stderr(Base64(bytes))) => {
                vec![Piece::Stderr(decode(&mut self.stderr, &bytes, false))]
            }
            ProcessEvent::End(Exit { exit_code, exited, status, error }) => {
                // A result has no other place to say that the sandbox ran out of memory.
                let reason = error.filter(|error| !exited || *error != status);
                vec![
                    Piece::Stdout(decode(&mut self.stdout, &[], true)),
                    Piece::Stderr(decode(&mut self.stderr, &[], true)),
                    Piece::Stderr(reason.map(|reason| reason + "\n").unwrap_or_default()),
                    Piece::Exit(exit_code),
                ]
            }
            _ => Vec::new(),
        };
        pieces
            .retain(|piece| !matches!(piece, Piece::Stdout(t) | Piece::Stderr(t) if t.is_empty()));
        Ok(pieces)
    }

    async fn event(&mut self) -> Answer<ProcessEvent> {
        match self.events.next().await {
            Ok(Some(ProcessResponse { event })) => Ok(event),
            Ok(None) => Err(lost("its stream had no exit code")),
            Err(MessageError::Failed(error)) => Err(failed(error)),
            Err(error) => Err(lost(error)),
        }
    }
}

fn decode(decoder: &mut Decoder, bytes: &[u8], last: bool) -> String {
    let mut text = String::with_capacity(decoder.max_utf8_buffer_length(bytes.len()).unwrap_or(0));
    _ = decoder.decode_to_string(bytes, &mut text, last);
    text
}

fn failed(RpcError { code, message }: RpcError) -> ApiError {
    match code {
        // The SDKs look for this word.
        Code::DeadlineExceeded => {
            ApiError::new(StatusCode::GATEWAY_TIMEOUT, format_args!("timeout: {message}"))
        }
        Code::Unavailable => lost(message),
        code => agent::refused(code.http_status(), message),
    }
}

fn lost(cause: impl Display) -> ApiError {
    ApiError::new(StatusCode::BAD_GATEWAY, cause).after("the command's outcome is unknown")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_stream_that_is_cut_anywhere_before_its_exit_code_is_an_error() {
        let stdout =
            |bytes: &'static [u8]| ProcessEvent::Data(Output::Stdout(Base64(bytes.into())));
        let end = ProcessEvent::End(Exit { exit_code: 3, exited: true, ..Exit::default() });
        let events = [stdout(b"a\xc3"), stdout(b"\xa9\xc3"), end];
        let wire = events.map(|event| envd::frame(&ProcessResponse { event }).unwrap()).concat();
        let read = |length| pieces(wire[..length].to_vec().into()).try_collect::<Vec<_>>();

        let text = |text: &str| Piece::Stdout(text.into());
        let whole = [text("a"), text("é"), text("\u{fffd}"), Piece::Exit(3)];
        assert_eq!(read(wire.len()).await.unwrap(), whole);
        for length in 0..wire.len() {
            assert!(read(length).await.unwrap_err().message().contains("outcome is unknown"));
        }
    }
}
