//! `shell`.

use std::convert::Infallible;
use std::io::{self, IsTerminal};
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use forkyard_agent_protocol::envd::{self, ProcessConfig};
use forkyard_model::SandboxId;
use futures::StreamExt;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use super::exec::{Streams, exit_code};
use crate::client::Api;
use crate::client::command::{CommandOptions, CommandOutcome, InputEvent, program};
use crate::options::{Region, pair};
use crate::terminal::raw::{self, RawMode};
use crate::{signals, terminal};

/// The least time that a sandbox has left while a shell is open in it.
const KEEP_FOR: Duration = Duration::from_secs(60);
/// How many reads of the keyboard may wait for a sandbox that is not taking them.
const MAX_WAITING_FEEDS: usize = 1024;

#[derive(clap::Args)]
#[command(after_help = "To leave a sandbox that does not answer, type Enter, ~ and a full stop.")]
pub struct Shell {
    /// The sandbox to open it in
    id: SandboxId,
    /// Who runs the shell
    #[arg(short, long, default_value = envd::DEFAULT_USER)]
    user: String,
    /// Where it starts [default: the user's home]
    #[arg(long, value_name = "FOLDER")]
    cwd: Option<String>,
    /// Set an environment variable
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = pair)]
    env: Vec<(String, String)>,
    #[command(flatten)]
    region: Region,
    /// A program to run on the terminal, and its arguments [default: a login shell]
    #[arg(trailing_var_arg = true, value_name = "CMD")]
    command: Vec<String>,
}

/// Finds `~.` at the start of a line. `~~` there is one `~`.
#[derive(Default)]
enum Escape {
    #[default]
    AtLineStart,
    AfterTilde,
    InLine,
}

impl Shell {
    pub async fn run(self) -> Result<ExitCode> {
        ensure!(
            io::stdin().is_terminal(),
            "standard input is not a terminal; to pipe commands in, use `forkyard exec -i ID bash`"
        );
        let api = self.region.api()?;
        let guest = api.open(&self.id, &self.user).await?;
        let signal_to_stop = signals::interruption_or_hangup()?;
        let resizes = signal(SignalKind::window_change())?;
        let (feeds, input) = mpsc::channel(MAX_WAITING_FEEDS);
        let launch = CommandOptions {
            process: self.process(),
            timeout: None,
            terminal: Some(raw::size()),
            input: Some(ReceiverStream::new(input).boxed()),
        };
        let stop = async {
            tokio::select! {
                signal = signal_to_stop => signal,
                () = relay_keyboard(feeds, resizes) => signals::SIGHUP,
                never = keep_running(&api, &self.id) => match never {},
            }
        };
        let raw_mode = RawMode::enter()?;
        let outcome = guest.run(launch, &mut Streams::new(), stop).await?;
        match outcome {
            CommandOutcome::Exited { code: ..128, .. } => raw_mode.leave_tidy(),
            _ => drop(raw_mode),
        }
        Ok(exit_code(outcome).into())
    }

    fn process(&self) -> ProcessConfig {
        let mut process = match self.command.is_empty() {
            true => ProcessConfig { args: vec!["-l".into()], ..ProcessConfig::shell("") },
            false => program(&self.command),
        };
        // The guest may lack a description of the user's own terminal, and nearly all speak this.
        let defaults = [("TERM", "xterm-256color"), ("LANG", "C.UTF-8")];
        process.envs.extend(defaults.map(|(name, value)| (name.into(), value.into())));
        process.envs.extend(self.env.iter().cloned());
        process.cwd = self.cwd.clone();
        process
    }
}

/// Ends when the user asks to leave, or the terminal is gone.
async fn relay_keyboard(feeds: mpsc::Sender<io::Result<InputEvent>>, mut resizes: Signal) {
    let mut keyboard = terminal::input();
    let mut escape = Escape::default();
    loop {
        let feed = tokio::select! {
            biased;
            _ = resizes.recv() => InputEvent::Resize(raw::size()),
            typed = keyboard.next() => match typed.and_then(|typed| escape.filter(&typed.ok()?)) {
                Some(keys) => InputEvent::Bytes(keys.into()),
                None => return,
            },
        };
        // The send fails once the program has ended, which the program's output then shows.
        _ = feeds.send(Ok(feed)).await;
    }
}

async fn keep_running(api: &Api, id: &SandboxId) -> Infallible {
    loop {
        // `connect` never shortens a life, but would undo a pause, so it is sent only when needed.
        if let Ok(sandbox) = api.detail(id).await
            && !sandbox.is_paused()
            && SystemTime::from(sandbox.end_at) < SystemTime::now() + KEEP_FOR
        {
            _ = api.connect(id, Some(2 * KEEP_FOR.as_secs())).await;
        }
        tokio::time::sleep(KEEP_FOR / 4).await;
    }
}

impl Escape {
    /// The keys to pass on, or `None` to leave.
    fn filter(&mut self, typed: &[u8]) -> Option<Vec<u8>> {
        let mut keys = Vec::new();
        for &key in typed {
            match (&self, key) {
                (Self::AtLineStart, b'~') => {
                    *self = Self::AfterTilde;
                    continue;
                }
                (Self::AfterTilde, b'.') => return None,
                (Self::AfterTilde, key) if key != b'~' => keys.push(b'~'),
                _ => {}
            }
            keys.push(key);
            *self = if matches!(key, b'\r' | b'\n') { Self::AtLineStart } else { Self::InLine };
        }
        Some(keys)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tilde_is_special_only_at_the_start_of_a_line() {
        let mut escape = Escape::default();
        assert_eq!(escape.filter(b"~/a ~.\r~~.\r~").unwrap(), b"~/a ~.\r~.\r");
        assert_eq!(escape.filter(b"."), None);
    }
}
