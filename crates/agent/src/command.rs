//! The commands that are running.
//!
//! One task follows each command from its start to its exit, and it alone removes the command from
//! the table. No client is needed for that, so commands go on when their connections are gone, as
//! they all are in a fork's child.

mod cgroup;
mod channel;
mod environment;
mod fanout;
mod launch;
mod reaper;
mod supervise;

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use forkyard_agent_protocol::envd::{
    Code, Input, ProcessConfig, PtySize, RpcError, Selector, Signal, StartRequest,
};
use forkyard_agent_protocol::logs::Stream;
use parking_lot::Mutex;

pub use cgroup::Cgroups;
pub(crate) use environment::check_template_variables;
pub(crate) use fanout::Subscription;
pub(crate) use launch::{PATH, PATH_TO_KEEP};

use crate::defaults::Defaults;
use crate::log::Log;
use crate::users::User;
use cgroup::Cgroup;
use channel::Channel;
use fanout::Fanout;
use supervise::OutputReader;

const MAX_COMMANDS: usize = 2048;

#[derive(Clone)]
pub struct Commands(Arc<Table>);

struct Table {
    running: Mutex<BTreeMap<u32, Arc<Command>>>,
    variables: Mutex<BTreeMap<String, String>>,
    defaults: Mutex<Arc<Defaults>>,
    cgroups: Cgroups,
    log: Log,
}

pub(crate) struct Command {
    pub pid: u32,
    pub config: ProcessConfig,
    pub tag: Option<String>,
    cgroup: Cgroup,
    terminal: Option<Channel>,
    /// The command's input. It stays locked through a write, so that inputs do not interleave.
    input: tokio::sync::Mutex<Option<Channel>>,
    output: Fanout,
    killed_by_client: AtomicBool,
    asked_to_end: AtomicBool,
}

impl Commands {
    /// From here on, the runtime reaps every child of this process.
    pub fn new(cgroups: Cgroups) -> io::Result<Self> {
        reaper::start()?;
        Ok(Self(Arc::new(Table {
            running: Mutex::default(),
            variables: Mutex::default(),
            defaults: Mutex::default(),
            cgroups,
            log: Log::default(),
        })))
    }

    /// Replaces the variables that later commands start with.
    pub fn set_variables(&self, variables: BTreeMap<String, String>) {
        *self.0.variables.lock() = variables;
    }

    pub(crate) fn defaults(&self) -> Arc<Defaults> {
        self.0.defaults.lock().clone()
    }

    pub(crate) fn set_defaults(&self, defaults: Defaults) {
        *self.0.defaults.lock() = defaults.into();
    }

    pub(crate) fn log(&self) -> &Log {
        &self.0.log
    }

    pub(crate) fn start(
        &self,
        request: StartRequest,
        user: &User,
        groups: &[u32],
        timeout: Option<Duration>,
    ) -> Result<(u32, Subscription), RpcError> {
        if self.0.running.lock().len() >= MAX_COMMANDS {
            let message = format!("{MAX_COMMANDS} commands are running already; end some first");
            return Err(RpcError::new(Code::ResourceExhausted, message));
        }
        let cgroup = self.0.cgroups.create().map_err(|error| {
            RpcError::new(Code::Internal, format!("cannot make the command's cgroup: {error}"))
        })?;
        let launched = launch::launch(
            &request,
            user,
            groups,
            &self.defaults(),
            &self.0.variables.lock(),
            &cgroup,
        )?;
        let command = Arc::new(Command {
            pid: launched.pid,
            config: request.process,
            tag: request.tag,
            cgroup,
            terminal: request.pty.and(launched.input.clone()),
            input: launched.input.into(),
            output: Fanout::new(),
            killed_by_client: false.into(),
            asked_to_end: false.into(),
        });
        let subscription = command.subscribe();
        self.0.running.lock().insert(command.pid, command.clone());

        let table = self.0.clone();
        table.log.note(command.pid, Stream::Start, &command.config.label());
        let readers = launched
            .outputs
            .into_iter()
            .map(|source| OutputReader::on(source, command.pid, &table.log));
        let mut readers: Vec<_> = readers.collect();
        tokio::spawn(async move {
            let outcome = supervise::follow(&command, &mut readers, launched.exit, timeout).await;
            table.running.lock().remove(&command.pid);
            let status = match &outcome {
                Ok(exit) => exit.error.as_ref().unwrap_or(&exit.status),
                Err(error) => &error.message,
            };
            table.log.note(command.pid, Stream::End, status);
            command.output.finish(outcome);
            // The client's answer goes out before the cgroup is torn down.
            tokio::task::yield_now().await;
            drop(command);
            supervise::drain(readers).await;
        });
        Ok((launched.pid, subscription))
    }

    pub(crate) fn list(&self) -> Vec<Arc<Command>> {
        self.0.running.lock().values().cloned().collect()
    }

    pub(crate) fn find(&self, selector: &Selector) -> Result<Arc<Command>, RpcError> {
        let running = self.0.running.lock();
        let found = match selector {
            Selector::Pid(pid) => running.get(pid).ok_or_else(|| format!("pid {pid}")),
            Selector::Tag(tag) => running
                .values()
                .find(|command| command.tag.as_ref() == Some(tag))
                .ok_or_else(|| format!("tag {tag:?}")),
        };
        found
            .cloned()
            .map_err(|name| RpcError::new(Code::NotFound, format!("process with {name} not found")))
    }
}

impl Command {
    pub fn subscribe(&self) -> Subscription {
        self.output.subscribe()
    }

    /// Signals the command and all that it started. A kill answers once the command is gone.
    pub async fn signal(&self, signal: Signal) -> Result<(), RpcError> {
        self.cgroup.signal(signal).map_err(|error| self.refusal("cannot be signalled", error))?;
        self.asked_to_end.store(true, Ordering::Relaxed);
        if signal == Signal::Kill {
            self.killed_by_client.store(true, Ordering::Relaxed);
            self.output.finished().await;
            self.cgroup.emptied().await;
        }
        Ok(())
    }

    /// Kills what the command has left in the background.
    pub async fn kill_remaining(&self) {
        _ = self.cgroup.signal(Signal::Kill);
        self.cgroup.emptied().await;
    }

    pub async fn send_input(&self, input: Input) -> Result<(), RpcError> {
        let bytes = match (input, &self.terminal) {
            (Input::Stdin(bytes), None) | (Input::Pty(bytes), Some(_)) => bytes,
            (Input::Stdin(_), Some(_)) => {
                return Err(self.refusal("has a terminal", "send pty input"));
            }
            (Input::Pty(_), None) => {
                return Err(self.refusal("has no terminal", "send stdin input"));
            }
        };
        let input = self.input.lock().await;
        let channel = input.as_ref().ok_or_else(|| {
            self.refusal("has its stdin closed", "start it with stdin enabled to send input")
        })?;
        tokio::select! {
            biased;
            sent = channel.write_all(&bytes.0) => sent.map_err(|e| self.refusal("takes no input", e)),
            () = self.output.finished() => Err(self.refusal("takes no input", "it has ended")),
        }
    }

    pub async fn close_stdin(&self) -> Result<(), RpcError> {
        if self.terminal.is_some() {
            return Err(self.refusal("has a terminal", "send Ctrl+D (0x04) to end its input"));
        }
        *self.input.lock().await = None;
        Ok(())
    }

    pub fn resize(&self, size: PtySize) -> Result<(), RpcError> {
        let terminal =
            self.terminal.as_ref().ok_or_else(|| self.refusal("has no terminal", "start a pty"))?;
        terminal.resize(size).map_err(|error| self.refusal("cannot be resized", error))
    }

    fn refusal(&self, state: &str, detail: impl std::fmt::Display) -> RpcError {
        RpcError::new(Code::FailedPrecondition, format!("process {} {state}: {detail}", self.pid))
    }
}
