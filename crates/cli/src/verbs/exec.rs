//! `exec`, and what `run` and `shell` share with it.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use bytes::Bytes;
use forkyard_agent_protocol::envd;
use forkyard_model::SandboxId;
use futures::{StreamExt, TryStreamExt};
use serde_json::json;

use crate::client::command::{CommandOptions, CommandOutcome, InputEvent, Sink, program};
use crate::client::guest::Guest;
use crate::options::{Shared, duration, pair};
use crate::{signals, terminal};

/// The exit code after a timeout is the one that `timeout(1)` uses.
const TIMED_OUT: u8 = 124;
const MAX_COLLECTED_BYTES: usize = 64 << 20;

#[derive(clap::Args)]
pub struct Exec {
    /// The sandbox to run it in
    id: SandboxId,
    /// Where it starts [default: the user's home]
    #[arg(long, value_name = "FOLDER")]
    cwd: Option<String>,
    #[command(flatten)]
    job: CommandArgs,
}

#[derive(clap::Args)]
pub struct CommandArgs {
    /// Who runs the command
    #[arg(short, long, default_value = envd::DEFAULT_USER)]
    pub user: String,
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
    pub shared: Shared,
    /// A program and its arguments. For pipes and the like, use: sh -c '...'
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    pub command: Vec<String>,
}

/// Passes output on, byte for byte.
pub struct Streams(tokio::io::Stdout, tokio::io::Stderr);

#[derive(Default)]
pub struct Collected {
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
}

impl Exec {
    pub async fn run(self) -> Result<ExitCode> {
        let guest = self.job.shared.api()?.open(&self.id, &self.job.user).await?;
        self.job.run(&guest, self.cwd, signals::interruption()?).await
    }
}

impl CommandArgs {
    /// `stop` gives the number of a signal.
    pub async fn run(
        &self,
        guest: &Guest,
        cwd: Option<String>,
        stop: impl Future<Output = u8>,
    ) -> Result<ExitCode> {
        let mut process = program(&self.command);
        process.envs = self.env.iter().cloned().collect();
        process.cwd = cwd;
        let input = self.interactive.then(|| terminal::input().map_ok(InputEvent::Bytes).boxed());
        let launch = CommandOptions { process, timeout: self.timeout, terminal: None, input };
        if !self.shared.json {
            return Ok(exit_code(guest.run(launch, &mut Streams::new(), stop).await?).into());
        }
        let mut output = Collected::default();
        let code = exit_code(guest.run(launch, &mut output, stop).await?);
        let [stdout, stderr] = [&output.stdout, &output.stderr].map(|b| String::from_utf8_lossy(b));
        terminal::print_json(&json!({"exitCode": code, "stdout": stdout, "stderr": stderr}))?;
        Ok(code.into())
    }
}

/// Returns the exit code, and prints what the code alone does not say.
pub fn exit_code(outcome: CommandOutcome<u8>) -> u8 {
    let (code, complaint) = match outcome {
        CommandOutcome::Exited { code, remark } => (code, remark),
        CommandOutcome::TimedOut(how) => {
            (TIMED_OUT, Some(format!("{how}; allow it more with --timeout")))
        }
        CommandOutcome::Stopped { by, confirmed } => {
            let doubt = "the sandbox did not answer, so the command may still be running";
            (signals::shell_code(by), (!confirmed).then(|| doubt.to_owned()))
        }
    };
    if let Some(complaint) = complaint {
        terminal::print_error(&complaint);
    }
    code
}

impl Streams {
    pub fn new() -> Self {
        Self(tokio::io::stdout(), tokio::io::stderr())
    }
}

impl Sink for Streams {
    async fn take(&mut self, bytes: Bytes, is_stderr: bool) -> Result<()> {
        match is_stderr {
            false => terminal::write(&mut self.0, &bytes).await,
            true => terminal::write(&mut self.1, &bytes).await,
        }
    }
}

impl Sink for Collected {
    async fn take(&mut self, bytes: Bytes, is_stderr: bool) -> Result<()> {
        ensure!(
            self.stdout.len() + self.stderr.len() + bytes.len() <= MAX_COLLECTED_BYTES,
            "the output is over the {} MiB that --json holds; leave --json out to stream it",
            MAX_COLLECTED_BYTES >> 20
        );
        if is_stderr { &mut self.stderr } else { &mut self.stdout }.extend_from_slice(&bytes);
        Ok(())
    }
}
