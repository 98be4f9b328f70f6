//! A template's start command, and the wait for its ready command. The start command runs once in a
//! boot, and from then on lives in snapshots.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use forkyard_agent_protocol::envd::{
    self, Base64, Code, Exit, Output, ProcessConfig, ProcessEvent, RpcError, StartRequest,
};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout_at};

use crate::command::{Commands, Subscription};
use crate::usage;
use crate::users::Users;

const ASK_AGAIN_AFTER: Duration = Duration::from_millis(500);
/// With no ready command, a start command has this long in which to fail at once.
const EARLY_FAILURE_WAIT: Duration = Duration::from_secs(3);

/// Where a command's output goes, if anyone wants it.
pub type Echo = Option<mpsc::Sender<Bytes>>;

#[derive(Clone)]
pub struct Startup {
    users: Users,
    commands: Commands,
    has_begun: Arc<AtomicBool>,
}

impl Startup {
    pub fn new(users: Users, commands: Commands) -> Self {
        Self { users, commands, has_begun: Arc::default() }
    }

    pub fn is_due(&self) -> bool {
        self.commands.defaults().armed && !self.has_begun.load(Ordering::Relaxed)
    }

    pub async fn run(&self, within: Duration, echo: &Echo) -> Result<(), RpcError> {
        let defaults = self.commands.defaults();
        let is_first = !self.has_begun.swap(true, Ordering::Relaxed);
        let start = defaults.start.as_ref().filter(|_| is_first && defaults.init().is_none());
        let started = start.map(|start| self.spawn(start, None)).transpose()?;
        let start_fails = async {
            // A start command that puts its server in the background ends at once, and that is no
            // failure.
            if let Some(output) = started
                && let Some(why) = follow(output, echo).await?.error
            {
                return Err(failed(format!("the start command ended: {why}")));
            }
            std::future::pending().await
        };
        let ready = async {
            match &defaults.ready {
                Some(ready) => self.await_ready(ready, within, echo).await,
                None => {
                    sleep(start.map_or(Duration::ZERO, |_| EARLY_FAILURE_WAIT)).await;
                    Ok(())
                }
            }
        };
        tokio::select! {
            failure = start_fails => failure,
            ready = ready => ready,
        }
    }

    async fn await_ready(
        &self,
        ready: &str,
        within: Duration,
        echo: &Echo,
    ) -> Result<(), RpcError> {
        let deadline = Instant::now() + within;
        let mut last_output = Vec::new();
        let ask = async {
            while !match awaited_port(ready) {
                Some(port) => usage::ports().await.iter().any(|it| it.port == port),
                None => {
                    let (sender, mut output) = mpsc::channel(1);
                    let events = self.spawn(ready, Some(deadline - Instant::now()))?;
                    let keep_the_last = async {
                        while let Some(bytes) = output.recv().await {
                            last_output = Vec::from(bytes);
                        }
                    };
                    tokio::join!(async { follow(events, &Some(sender)).await }, keep_the_last)
                        .0
                        .is_ok_and(|it| it.error.is_none())
                }
            } {
                sleep(ASK_AGAIN_AFTER).await;
            }
            Ok(())
        };
        if let Ok(outcome) = timeout_at(deadline, ask).await {
            return outcome;
        }
        if let Some(echo) = echo {
            _ = echo.send(last_output.into()).await;
        }
        Err(failed(format!(
            "the ready command has not succeeded in {}",
            humantime::format_duration(within)
        )))
    }

    fn spawn(&self, line: &str, timeout: Option<Duration>) -> Result<Subscription, RpcError> {
        let accounts = self.users.read();
        let (user, cwd) = self.commands.defaults().start_as.clone();
        let user = accounts.user(user.as_deref().unwrap_or(envd::DEFAULT_USER))?;
        let process = ProcessConfig { cwd, ..ProcessConfig::shell(line) };
        let request = StartRequest { process, stdin: Some(false), ..StartRequest::default() };
        Ok(self.commands.start(request, &user, &accounts.groups_of(&user), timeout)?.1)
    }
}

/// E2B's `wait_for_port` needs `ss`, which few images have. It also takes a UDP port, and this does not.
fn awaited_port(ready: &str) -> Option<u16> {
    let port = ready.strip_prefix(r#"[ -n "$(ss -Htuln sport = :"#)?.strip_suffix(r#")" ]"#)?;
    let has_ss = ["/bin/ss", "/sbin/ss", "/usr/bin/ss", "/usr/sbin/ss"]
        .iter()
        .any(|it| std::path::Path::new(it).exists());
    port.parse().ok().filter(|_| !has_ss)
}

/// Passes a command's output to `echo` until the command ends.
pub async fn follow(mut events: Subscription, echo: &Echo) -> Result<Exit, RpcError> {
    loop {
        match (events.next().await?, echo) {
            (ProcessEvent::End(exit), _) => return Ok(exit),
            (
                ProcessEvent::Data(Output::Stdout(Base64(bytes)) | Output::Stderr(Base64(bytes))),
                Some(echo),
            ) => {
                _ = echo.send(bytes).await;
            }
            _ => {}
        }
    }
}

pub fn failed(cause: impl ToString) -> RpcError {
    RpcError::new(Code::FailedPrecondition, cause.to_string())
}
