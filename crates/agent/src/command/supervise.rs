//! Following one command to its end.

use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use forkyard_agent_protocol::envd::{Base64, Code, Exit, Output, RpcError, Signal};
use futures::future::join_all;
use procfs_core::{FromRead, VmStat};
use rustix::process::WaitStatus;

use super::Command;
use super::channel::{CHUNK_BYTES, Channel};
use super::launch::Source;
use super::reaper::PendingExit;
use crate::log::{Log, Recorder};

/// How long what a signalled command started may outlast it.
const GRACE: Duration = Duration::from_secs(2);
const SIGKILL: i32 = 9;
/// How a shell reports that its child died of SIGKILL.
const SHELL_SIGKILL: i32 = 128 + SIGKILL;

/// One of a command's outputs. All that is read from it is logged.
pub struct OutputReader {
    channel: Channel,
    label: fn(Base64) -> Output,
    recorder: Recorder,
}

impl OutputReader {
    pub fn on((channel, label, stream): Source, pid: u32, log: &Log) -> Self {
        Self { channel, label, recorder: log.recorder(pid, stream) }
    }

    async fn read(&mut self) -> Option<Bytes> {
        self.channel.read().await.inspect(|chunk| self.recorder.record(chunk))
    }
}

/// Relays output until the command's own process exits. That ends the command, even if something it
/// left in the background still has the pipes open.
pub async fn follow(
    command: &Command,
    readers: &mut [OutputReader],
    mut exit: PendingExit,
    timeout: Option<Duration>,
) -> Result<Exit, RpcError> {
    let relay = async {
        join_all(readers.iter_mut().map(|reader| relay(command, reader))).await;
        std::future::pending().await
    };
    let expiry = async {
        let Some(timeout) = timeout else { return std::future::pending().await };
        // Tokio's timers follow the monotonic clock, which a restore does not move.
        tokio::time::sleep(timeout).await;
        timeout
    };
    let outcome = tokio::select! {
        biased;
        status = &mut exit => status.map(|status| describe(command, status)).map_err(|_| {
            RpcError::new(Code::Internal, "the command's exit status was lost")
        }),
        timeout = expiry => Err(expire(command, exit, timeout).await),
        never = relay => never,
    };
    // A shell dies of SIGTERM at once. Whatever ignored it could never be reached again.
    if command.asked_to_end.load(Ordering::Relaxed) {
        _ = tokio::time::timeout(GRACE, command.cgroup.emptied()).await;
        _ = command.cgroup.signal(Signal::Kill);
    }
    for OutputReader { channel, label, recorder } in readers {
        let rest = Bytes::from(channel.buffered());
        recorder.record(&rest);
        for chunk in rest.chunks(CHUNK_BYTES) {
            command.output.publish(label(Base64(rest.slice_ref(chunk))));
        }
    }
    outcome
}

async fn relay(command: &Command, reader: &mut OutputReader) {
    while let Some(chunk) = reader.read().await {
        command.output.publish((reader.label)(Base64(chunk)));
        command.output.wait_until_wanted().await;
        tokio::task::yield_now().await;
    }
}

async fn expire(command: &Command, exit: PendingExit, timeout: Duration) -> RpcError {
    if let Err(error) = command.cgroup.signal(Signal::Kill) {
        return RpcError::new(Code::Internal, format!("cannot kill an overdue command: {error}"));
    }
    let _ = exit.await;
    command.cgroup.emptied().await;
    let timeout = humantime::format_duration(timeout);
    RpcError::new(Code::DeadlineExceeded, format!("the command was killed after {timeout}"))
}

/// Reads what background processes write later, which would otherwise block them or kill them
/// with SIGPIPE.
pub async fn drain(readers: Vec<OutputReader>) {
    join_all(readers.into_iter().map(|mut reader| async move {
        while reader.read().await.is_some() {
            tokio::task::yield_now().await;
        }
    }))
    .await;
}

fn describe(command: &Command, wait: WaitStatus) -> Exit {
    let exit_code = wait.exit_status().unwrap_or(-1);
    let signal = wait.terminating_signal();
    let status = match signal {
        Some(SIGKILL) => "signal: killed".into(),
        Some(signal) => format!("signal: {signal}"),
        None => format!("exit status {exit_code}"),
    };
    let unexplained_kill = (signal == Some(SIGKILL) || exit_code == SHELL_SIGKILL)
        && !command.killed_by_client.load(Ordering::Relaxed);
    let error = match exit_code {
        0 => None,
        _ if unexplained_kill && has_new_oom_kill() => {
            Some(format!("{status}: the sandbox ran out of memory"))
        }
        _ => Some(status.clone()),
    };
    Exit { exit_code, exited: signal.is_none(), status, error }
}

/// Whether the OOM killer has killed a process since the last call. The memory controller could say
/// which, but would slow every command's start.
fn has_new_oom_kill() -> bool {
    static SEEN: AtomicI64 = AtomicI64::new(0);
    let counters = VmStat::from_file("/proc/vmstat").ok();
    let kills = counters.and_then(|VmStat(counters)| counters.get("oom_kill").copied());
    kills.is_some_and(|kills| SEEN.swap(kills, Ordering::Relaxed) < kills)
}
