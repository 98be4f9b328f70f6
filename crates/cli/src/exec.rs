//! `exec`.

use std::pin::pin;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use forkyard_guest::envd::{
    self, Base64, Code, EndOfStream, Exit, Frame, FrameDecoder, Input, Output, ProcessConfig,
    ProcessEvent, ProcessResponse, SelectRequest, Selector, SendInputRequest, SendSignalRequest,
    Signal, StartRequest,
};
use forkyard_model::SandboxId;
use futures::StreamExt;
use reqwest::Response;
use reqwest::header::CONTENT_TYPE;
use serde::Serialize;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::time::timeout;

use crate::api::{Api, Refusal, small_json};
use crate::guest::Guest;
use crate::options::{Shared, duration, pair};
use crate::{signals, terminal};

/// How long a command has between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(2);
const KILL_WITHIN: Duration = Duration::from_secs(5);
/// As `timeout(1)` has it.
const TIMED_OUT: u8 = 124;
const MAX_COLLECTED_BYTES: usize = 64 << 20;

#[derive(clap::Args)]
pub struct Exec {
    /// The sandbox to run it in
    id: SandboxId,
    /// Who runs the command
    #[arg(short, long, default_value = envd::DEFAULT_USER)]
    user: String,
    /// Where it starts [default: the user's home]
    #[arg(long, value_name = "FOLDER")]
    cwd: Option<String>,
    /// Set an environment variable
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = pair)]
    env: Vec<(String, String)>,
    /// Kill it after this long: seconds, or a time such as 10m [default: never]
    #[arg(short, long, value_name = "TIME", value_parser = duration)]
    timeout: Option<Duration>,
    /// Forward standard input
    #[arg(short, long)]
    interactive: bool,
    #[command(flatten)]
    shared: Shared,
    /// A program and its arguments. For pipes and the like, use: sh -c '...'
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<String>,
}

/// Where a command's output goes.
enum Sink {
    Streams(tokio::io::Stdout, tokio::io::Stderr),
    Collected { stdout: Vec<u8>, stderr: Vec<u8> },
}

/// A command, known by a tag so that it can be ended even before its start is confirmed.
struct Command {
    guest: Guest,
    tag: String,
}

impl Exec {
    pub async fn run(self) -> Result<ExitCode> {
        let guest =
            Guest::open(Api::new(&self.shared)?, self.id.clone(), self.user.clone()).await?;
        let tag = format!("exec-{}", hex::encode(rand::random::<[u8; 8]>()));
        let command = Command { guest, tag };
        let mut sink = match self.shared.json {
            true => Sink::Collected { stdout: Vec::new(), stderr: Vec::new() },
            false => Sink::Streams(tokio::io::stdout(), tokio::io::stderr()),
        };
        let code = self.see_through(&command, &mut sink).await?;
        if let Sink::Collected { stdout, stderr } = &sink {
            let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8_lossy(bytes));
            let result = json!({"exitCode": code, "stdout": stdout, "stderr": stderr});
            terminal::print_json(&result).await?;
        }
        Ok(code.into())
    }

    /// The agent keeps a command whose client has gone, so every early way out ends it.
    async fn see_through(&self, command: &Command, sink: &mut Sink) -> Result<u8> {
        let interruption = signals::interruption()?;
        let mut running = pin!(self.follow(command, sink));
        let outcome = tokio::select! {
            outcome = &mut running => match outcome {
                Ok(code) => return Ok(code),
                failure => failure,
            },
            signal = interruption => {
                let asked = async { tokio::join!(command.signal(Signal::Term), running) };
                _ = timeout(GRACE, asked).await;
                Ok(signals::shell_code(signal))
            }
        };
        let killed = timeout(KILL_WITHIN, command.signal(Signal::Kill)).await;
        if outcome.is_ok() && !matches!(killed, Ok(Ok(()))) {
            terminal::complain("the sandbox did not answer, so the command may still be running");
        }
        outcome
    }

    async fn follow(&self, command: &Command, sink: &mut Sink) -> Result<u8> {
        // The login shell gives the command the environment that the SDKs' commands have.
        let mut process = ProcessConfig::shell(r#"exec -- "$@""#);
        process.args.push("forkyard".into());
        process.args.extend(self.command.iter().cloned());
        process.envs = self.env.iter().cloned().collect();
        process.cwd = self.cwd.clone();
        let (tag, stdin) = (Some(command.tag.clone()), Some(self.interactive));
        let mut request = (command.guest.rpc(envd::START_PATH))
            .header(CONTENT_TYPE, envd::STREAM_CONTENT_TYPE)
            .body(envd::frame(&StartRequest { process, pty: None, tag, stdin })?);
        if let Some(timeout) = self.timeout {
            request = request.header(envd::TIMEOUT_HEADER, timeout.as_millis().to_string());
        }
        let events = command.guest.send(request).await?;
        tokio::select! {
            outcome = command.relay(events, sink) => outcome,
            Err(error) = command.feed(), if self.interactive => Err(error),
        }
    }
}

impl Command {
    async fn relay(&self, mut events: Response, sink: &mut Sink) -> Result<u8> {
        let mut decoder = FrameDecoder::default();
        loop {
            match decoder.pop().context("the sandbox's answer is malformed")? {
                Some(Frame::Message(ProcessResponse { event })) => match event {
                    ProcessEvent::Data(output) => sink.take(output).await?,
                    ProcessEvent::End(exit) => return Ok(exit_code(&exit)),
                    ProcessEvent::Start { .. } | ProcessEvent::Keepalive {} => {}
                },
                Some(Frame::End(EndOfStream { error })) => {
                    let error = error.context("the sandbox did not say how the command ended")?;
                    ensure!(error.code == Code::DeadlineExceeded, error);
                    terminal::complain(&format!("{error}; allow it more with --timeout"));
                    return Ok(TIMED_OUT);
                }
                None => match events.chunk().await {
                    Ok(Some(chunk)) => decoder.push(&chunk),
                    _ => return Err(self.guest.broke_off().await),
                },
            }
        }
    }

    async fn feed(&self) -> Result<()> {
        let mut chunks = terminal::input();
        while let Some(chunk) = chunks.next().await {
            let input = Input::Stdin(Base64(chunk.context("cannot read standard input")?));
            let request = SendInputRequest { process: self.selector(), input };
            if !self.tell("/process.Process/SendInput", &request).await? {
                return Ok(());
            }
        }
        let request = SelectRequest { process: self.selector() };
        self.tell("/process.Process/CloseStdin", &request).await.map(drop)
    }

    async fn signal(&self, signal: Signal) -> Result<()> {
        let request = SendSignalRequest { process: self.selector(), signal };
        self.tell("/process.Process/SendSignal", &request).await.map(drop)
    }

    /// False if the command is past hearing: it has ended, or closed its input.
    async fn tell(&self, procedure: &str, message: &impl Serialize) -> Result<bool> {
        let declined = |refusal: &Refusal| refusal.status.is_client_error();
        match self.guest.unary(procedure, message).await {
            // An answer that is read to its end frees the connection for the next.
            Ok(answer) => small_json::<IgnoredAny>(answer).await.map(|_| true),
            Err(error) if error.downcast_ref().is_some_and(declined) => Ok(false),
            Err(error) => Err(error),
        }
    }

    fn selector(&self) -> Selector {
        Selector::Tag(self.tag.clone())
    }
}

impl Sink {
    async fn take(&mut self, output: Output) -> Result<()> {
        let is_error = matches!(output, Output::Stderr(_));
        let (Output::Stdout(Base64(bytes))
        | Output::Stderr(Base64(bytes))
        | Output::Pty(Base64(bytes))) = output;
        match self {
            Self::Streams(_, stderr) if is_error => terminal::write(stderr, &bytes).await,
            Self::Streams(stdout, _) => terminal::write(stdout, &bytes).await,
            Self::Collected { stdout, stderr } => {
                ensure!(
                    stdout.len() + stderr.len() + bytes.len() <= MAX_COLLECTED_BYTES,
                    "the output is over the {} MiB that --json holds; leave --json out to stream it",
                    MAX_COLLECTED_BYTES >> 20
                );
                if is_error { stderr } else { stdout }.extend_from_slice(&bytes);
                Ok(())
            }
        }
    }
}

fn exit_code(exit: &Exit) -> u8 {
    // The agent adds to the status when it knows more, such as that memory ran out.
    if let Some(error) = exit.error.as_ref().filter(|error| **error != exit.status) {
        terminal::complain(error);
    }
    match exit.status.strip_prefix("signal: ") {
        Some(signal) => signals::shell_code(signal.parse().unwrap_or(signals::SIGKILL)),
        None => exit.exit_code.try_into().unwrap_or(u8::MAX),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn death_by_a_signal_is_reported_as_a_shell_would() {
        let code = |exit_code, status: &str| {
            super::exit_code(&Exit { exit_code, status: status.into(), ..Exit::default() })
        };
        assert_eq!(code(3, "exit status 3"), 3);
        assert_eq!(code(-1, "signal: 15"), 143);
        assert_eq!(code(-1, "signal: killed"), 137);
        assert_eq!(code(256, ""), 255);
    }
}
