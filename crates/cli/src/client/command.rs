//! Runs a command in a sandbox, and follows it to its end.

use std::io;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use forkyard_agent_protocol::envd::{
    self, Base64, Code, Exit, Input, Output, ProcessConfig, ProcessEvent, ProcessResponse, Pty,
    PtySize, RpcError, SelectRequest, Selector, SendInputRequest, SendSignalRequest, Signal,
    StartRequest,
};
use forkyard_agent_protocol::streamed::{MessageError, Messages};
use forkyard_api_types::ErrorKind;
use futures::future::{FusedFuture, FutureExt};
use futures::stream::{BoxStream, StreamExt};
use reqwest::Response;
use reqwest::header::CONTENT_TYPE;
use serde::Serialize;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

use super::guest::Guest;
use super::{ANSWER_WITHIN, Failure};
use crate::signals;

/// How long a command has between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(2);
const KILL_WITHIN: Duration = Duration::from_secs(5);
/// How long past a command's deadline the sandbox has to report it.
pub const REPORT_SECONDS: u64 = 60;
/// The longest shell line, which is half of what Linux allows one argument.
const MAX_LINE_BYTES: usize = 64 << 10;

#[derive(Default)]
pub struct CommandOptions {
    pub process: ProcessConfig,
    pub timeout: Option<Duration>,
    pub terminal: Option<PtySize>,
    /// If there is no input stream, standard input is empty.
    pub input: Option<BoxStream<'static, io::Result<InputEvent>>>,
}

pub enum InputEvent {
    Bytes(Bytes),
    Resize(PtySize),
}

/// Where a command's output goes.
pub trait Sink {
    async fn take(&mut self, bytes: Bytes, is_stderr: bool) -> Result<()>;
}

pub enum CommandOutcome<T> {
    /// `code` is as a shell has it, and `remark` what the agent adds, such as that memory ran out.
    Exited {
        code: u8,
        remark: Option<String>,
    },
    TimedOut(String),
    /// The caller stopped the command. `confirmed` is true if the sandbox said that the command is
    /// gone.
    Stopped {
        by: T,
        confirmed: bool,
    },
}

/// A command is known by a tag, so that it can be ended even before its start is confirmed.
struct Command<'a> {
    guest: &'a Guest,
    tag: String,
    /// This is cancelled when the agent confirms the start. Until then, a signal may overtake the
    /// start and find nothing.
    started: CancellationToken,
}

/// A program and its arguments, in the login shell that gives the SDKs' commands their environment.
pub fn program(words: &[String]) -> ProcessConfig {
    // Logs and checkpoints show the shell's line, so it reads as it was typed wherever it can.
    match shlex::try_join(words.iter().map(String::as_str)) {
        Ok(line) if line.len() <= MAX_LINE_BYTES && !line.starts_with(['-', '+']) => {
            ProcessConfig::shell(&line)
        }
        _ => {
            let mut process = ProcessConfig::shell(r#"exec -- "$@""#);
            process.args.push("forkyard".into());
            process.args.extend_from_slice(words);
            process
        }
    }
}

impl Guest {
    /// Runs a command. The agent keeps a command whose client has gone, so this ends the command
    /// when `stop` completes or this side fails. After a failure of the region it sends no signal,
    /// since that could wake a paused sandbox.
    pub async fn run<T>(
        &self,
        launch: CommandOptions,
        sink: &mut impl Sink,
        stop: impl Future<Output = T>,
    ) -> Result<CommandOutcome<T>> {
        let tag = format!("exec-{}", hex::encode(rand::random::<[u8; 8]>()));
        let command = Command { guest: self, tag, started: CancellationToken::new() };
        // An interactive shell ignores SIGTERM.
        let obeys_sigterm = launch.terminal.is_none();
        let mut running = pin!(command.follow(launch, sink).fuse());
        let stopped = tokio::select! {
            outcome = &mut running => match outcome {
                Err(error) if !error.is::<Failure>() => Err(error),
                outcome => return outcome,
            },
            by = stop => Ok(by),
        };
        if stopped.is_ok() {
            _ = timeout(KILL_WITHIN, command.started.run_until_cancelled(&mut running)).await;
        }
        let is_known = command.started.is_cancelled() || running.is_terminated();
        if stopped.is_ok() && obeys_sigterm && !running.is_terminated() {
            _ = timeout(GRACE, async { tokio::join!(command.signal(Signal::Term), running).0 })
                .await;
        }
        let killed = timeout(KILL_WITHIN, command.signal(Signal::Kill)).await;
        stopped.map(|by| CommandOutcome::Stopped {
            by,
            confirmed: matches!(killed, Ok(Ok(found)) if found || is_known),
        })
    }
}

impl Command<'_> {
    async fn follow<T>(
        &self,
        launch: CommandOptions,
        sink: &mut impl Sink,
    ) -> Result<CommandOutcome<T>> {
        let CommandOptions { process, timeout, terminal, input } = launch;
        let tag = Some(self.tag.clone());
        let stdin = Some(input.is_some());
        let start = StartRequest { process, pty: terminal.map(|size| Pty { size }), tag, stdin };
        let mut request = (self.guest.rpc(envd::START_PATH))
            .header(CONTENT_TYPE, envd::STREAM_CONTENT_TYPE)
            .body(envd::frame(&start)?);
        if let Some(timeout) = timeout {
            request = request.header(envd::TIMEOUT_HEADER, timeout.as_millis().to_string());
        }
        let time_limit = timeout.unwrap_or(Duration::MAX).saturating_add(ANSWER_WITHIN);
        let events = tokio::time::timeout(time_limit, self.guest.api.send(request));
        let events = events.await.map_err(|_| unresponsive())??;
        tokio::select! {
            outcome = self.relay(events, sink, timeout) => outcome,
            Err(error) = self.feed(input, terminal.is_some()) => Err(error),
        }
    }

    async fn relay<T>(
        &self,
        answer: Response,
        sink: &mut impl Sink,
        allowed: Option<Duration>,
    ) -> Result<CommandOutcome<T>> {
        let began = Instant::now();
        // The guest enforces the deadline, but may hang. A slow sink is no fault of the guest's.
        let time_limit = || {
            let left = allowed.unwrap_or(Duration::MAX).saturating_sub(began.elapsed());
            left.saturating_add(Duration::from_secs(REPORT_SECONDS))
        };
        let mut events = Messages::new(answer.bytes_stream().boxed());
        loop {
            match timeout(time_limit(), events.next()).await.map_err(|_| unresponsive())? {
                Ok(Some(ProcessResponse { event })) => match event {
                    ProcessEvent::Data(Output::Stderr(bytes)) => sink.take(bytes.0, true).await?,
                    ProcessEvent::Data(Output::Stdout(bytes) | Output::Pty(bytes)) => {
                        sink.take(bytes.0, false).await?
                    }
                    ProcessEvent::End(exit) => return Ok(exited(exit)),
                    ProcessEvent::Start { .. } => self.started.cancel(),
                    ProcessEvent::Keepalive {} => {}
                },
                Err(MessageError::Failed(RpcError { code, message })) => {
                    let kind = match code {
                        Code::DeadlineExceeded => return Ok(CommandOutcome::TimedOut(message)),
                        code if code.http_status() < 500 => ErrorKind::Request,
                        _ => ErrorKind::Infrastructure,
                    };
                    return Err(Failure::new(kind, message).into());
                }
                Ok(None) => bail!("the sandbox did not say how the command ended"),
                Err(MessageError::Cut) => return Err(self.guest.disconnect_cause().await),
                Err(error) => return Err(error).context("the sandbox's answer is malformed"),
            }
        }
    }

    async fn feed(
        &self,
        input: Option<BoxStream<'static, io::Result<InputEvent>>>,
        has_terminal: bool,
    ) -> Result<()> {
        let Some(mut input) = input else { return Ok(()) };
        let wrap = if has_terminal { Input::Pty } else { Input::Stdin };
        while let Some(feed) = input.next().await {
            let process = self.selector();
            let delivered = match feed.context("cannot read standard input")? {
                InputEvent::Bytes(bytes) => {
                    let request = SendInputRequest { process, input: wrap(Base64(bytes)) };
                    self.call("SendInput", &request).await?
                }
                InputEvent::Resize(size) => {
                    self.call("Update", &json!({"process": process, "pty": Pty { size }})).await?
                }
            };
            if !delivered {
                return Ok(());
            }
        }
        self.call("CloseStdin", &SelectRequest { process: self.selector() }).await.map(drop)
    }

    async fn signal(&self, signal: Signal) -> Result<bool> {
        self.call("SendSignal", &SendSignalRequest { process: self.selector(), signal }).await
    }

    /// Returns false if the command can take nothing more, because it has ended or closed its
    /// input.
    async fn call(&self, procedure: &str, message: &impl Serialize) -> Result<bool> {
        match self.guest.unary(&format!("/process.Process/{procedure}"), message).await {
            Ok(IgnoredAny) => Ok(true),
            Err(error) => match Failure::status(&error).map(u16::from) {
                Some(400 | 404) => Ok(false),
                _ => Err(error),
            },
        }
    }

    fn selector(&self) -> Selector {
        Selector::Tag(self.tag.clone())
    }
}

pub fn unresponsive() -> Failure {
    Failure::new(
        ErrorKind::Infrastructure,
        "the sandbox has stopped answering; undo, roll back or kill it",
    )
}

fn exited<T>(Exit { exit_code, status, error, .. }: Exit) -> CommandOutcome<T> {
    let code = match status.strip_prefix("signal: ") {
        // The agent gives every signal by its number except SIGKILL, which it names.
        Some(signal) => signals::shell_code(signal.parse().unwrap_or(signals::SIGKILL)),
        None => exit_code.try_into().unwrap_or(u8::MAX),
    };
    CommandOutcome::Exited { code, remark: error.filter(|error| *error != status) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn death_by_a_signal_is_reported_as_a_shell_would() {
        for (exit_code, status, expected) in [
            (3, "exit status 3", 3),
            (-1, "signal: 15", 143),
            (-1, "signal: killed", 137),
            (256, "", 255),
        ] {
            let exit = Exit { exit_code, status: status.into(), ..Exit::default() };
            assert!(
                matches!(exited::<()>(exit), CommandOutcome::Exited { code, .. } if code == expected)
            );
        }
    }

    #[test]
    fn arguments_reach_the_program_unchanged() {
        let odd = ["a b; $c", "", "'\"\\", "*", "~", "{a,b}", "#", "!x", "é\n", "A=b", "`id`"];
        let long = "x".repeat(MAX_LINE_BYTES);
        for arguments in [&odd[..], &[&long, &long, &long, "$c"]] {
            let words = [&["printf", "[%s]"], arguments].concat();
            let process = program(&words.into_iter().map(String::from).collect::<Vec<_>>());
            // The shell runs without its `-l`, which would read this machine's profile.
            let ran = std::process::Command::new(process.cmd).args(&process.args[1..]).output();
            assert_eq!(ran.unwrap().stdout, format!("[{}]", arguments.join("][")).as_bytes());
        }
        assert_eq!(program(&["rm".into(), "a b".into()]), ProcessConfig::shell("rm 'a b'"));
    }
}
