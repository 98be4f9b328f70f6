//! The `process.Process` service.

use std::time::Duration;

use forkyard_agent_protocol::envd::{
    Input, ProcessConfig, ProcessEvent, ProcessResponse, Pty, RpcError, SelectRequest, Selector,
    SendInputRequest, SendSignalRequest,
};
use futures::stream::{self, StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};

use super::connect::{self, Empty, Messages, RequestStream, invalid, read_unary};
use super::{Api, Request};
use crate::command::Subscription;

#[derive(Serialize)]
pub struct Listing {
    processes: Vec<Listed>,
}

#[derive(Serialize)]
struct Listed {
    pid: u32,
    config: ProcessConfig,
    #[serde(skip_serializing_if = "Option::is_none")]
    tag: Option<String>,
}

#[derive(Deserialize)]
struct UpdateRequest {
    process: Selector,
    pty: Option<Pty>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum InputEvent {
    Start { process: Selector },
    Data { input: Input },
    Keepalive {},
}

pub async fn start(api: &Api, request: Request) -> Result<Messages<ProcessResponse>, RpcError> {
    let (head, body) = request.into_parts();
    let request = RequestStream::new(body).only().await?;
    let timeout = connect::timeout(&head.headers)?;
    let keepalive = connect::keepalive(&head.headers)?;
    let (user, accounts) = api.caller(&head.headers)?;
    let (pid, output) = api.commands.start(request, &user, &accounts.groups_of(&user), timeout)?;
    Ok(events(pid, output, keepalive))
}

pub async fn connect(api: &Api, request: Request) -> Result<Messages<ProcessResponse>, RpcError> {
    let (head, body) = request.into_parts();
    let SelectRequest { process } = RequestStream::new(body).only().await?;
    let command = api.commands.find(&process)?;
    Ok(events(command.pid, command.subscribe(), connect::keepalive(&head.headers)?))
}

fn events(pid: u32, output: Subscription, keepalive: Duration) -> Messages<ProcessResponse> {
    let rest = stream::unfold(Some(output), move |output| async move {
        let mut output = output?;
        let event = tokio::time::timeout(keepalive, output.next()).await;
        let event = event.unwrap_or(Ok(ProcessEvent::Keepalive {}));
        let more = !matches!(event, Ok(ProcessEvent::End(_)) | Err(_));
        Some((event, more.then_some(output)))
    });
    let start = stream::iter([Ok(ProcessEvent::Start { pid })]);
    start.chain(rest).map_ok(|event| ProcessResponse { event }).boxed()
}

pub async fn stream_input(api: &Api, request: Request) -> Result<Messages<Empty>, RpcError> {
    let mut messages = RequestStream::new(request.into_body());
    let mut command = None;
    while let Some(event) = messages.next().await? {
        match (event, &command) {
            (InputEvent::Start { process }, _) => command = Some(api.commands.find(&process)?),
            (InputEvent::Data { input }, Some(command)) => command.send_input(input).await?,
            (InputEvent::Data { .. }, None) => return Err(invalid("data came before start")),
            (InputEvent::Keepalive {}, _) => {}
        }
    }
    Ok(stream::iter([Ok(Empty {})]).boxed())
}

pub async fn list(api: &Api, request: Request) -> Result<Listing, RpcError> {
    let Empty {} = read_unary(request.into_body()).await?;
    let processes = api.commands.list().into_iter().map(|command| Listed {
        pid: command.pid,
        config: command.config.clone(),
        tag: command.tag.clone(),
    });
    Ok(Listing { processes: processes.collect() })
}

pub async fn send_input(api: &Api, request: Request) -> Result<Empty, RpcError> {
    let SendInputRequest { process, input } = read_unary(request.into_body()).await?;
    api.commands.find(&process)?.send_input(input).await?;
    Ok(Empty {})
}

pub async fn send_signal(api: &Api, request: Request) -> Result<Empty, RpcError> {
    let SendSignalRequest { process, signal } = read_unary(request.into_body()).await?;
    api.commands.find(&process)?.signal(signal).await?;
    Ok(Empty {})
}

pub async fn close_stdin(api: &Api, request: Request) -> Result<Empty, RpcError> {
    let SelectRequest { process } = read_unary(request.into_body()).await?;
    api.commands.find(&process)?.close_stdin().await?;
    Ok(Empty {})
}

pub async fn update(api: &Api, request: Request) -> Result<Empty, RpcError> {
    let UpdateRequest { process, pty } = read_unary(request.into_body()).await?;
    let command = api.commands.find(&process)?;
    if let Some(pty) = pty {
        command.resize(pty.size)?;
    }
    Ok(Empty {})
}
