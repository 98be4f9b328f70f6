//! Following one command to its end.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use forkyard_guest::envd::{Base64, Code, Exit, RpcError, Signal};
use futures::future::join_all;
use rustix::process::WaitStatus;

use super::Command;
use super::channel::CHUNK_BYTES;
use super::launch::Source;
use super::reaper::PendingExit;

const SIGKILL: i32 = 9;
/// How a shell reports that its child died of SIGKILL.
const SHELL_SIGKILL: i32 = 128 + SIGKILL;

/// Relays output until the command's own process exits. That ends the command, even if something
/// it left in the background still holds the pipes.
pub async fn follow(
    command: &Command,
    outputs: &[Source],
    mut exit: PendingExit,
    timeout: Option<Duration>,
) -> Result<Exit, RpcError> {
    let relay = async {
        join_all(outputs.iter().map(|source| relay(command, source))).await;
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
    for (channel, label) in outputs {
        let rest = Bytes::from(channel.buffered());
        for chunk in rest.chunks(CHUNK_BYTES) {
            command.output.publish(label(Base64(rest.slice_ref(chunk))));
        }
    }
    outcome
}

async fn relay(command: &Command, (channel, label): &Source) {
    while let Some(chunk) = channel.read().await {
        command.output.publish(label(Base64(chunk)));
        command.output.room().await;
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
pub async fn discard(outputs: Vec<Source>) {
    join_all(outputs.into_iter().map(|(channel, _)| async move {
        while channel.read().await.is_some() {
            tokio::task::yield_now().await;
        }
    }))
    .await;
}

fn describe(command: &Command, wait: WaitStatus) -> Exit {
    let (exit_code, signal) = (wait.exit_status().unwrap_or(-1), wait.terminating_signal());
    let status = match signal {
        Some(SIGKILL) => "signal: killed".into(),
        Some(signal) => format!("signal: {signal}"),
        None => format!("exit status {exit_code}"),
    };
    let unexplained_kill = (signal == Some(SIGKILL) || exit_code == SHELL_SIGKILL)
        && !command.killed_by_client.load(Ordering::Relaxed);
    let error = match exit_code {
        0 => None,
        _ if unexplained_kill && oom_killer_has_struck() => {
            Some(format!("{status}: the sandbox ran out of memory"))
        }
        _ => Some(status.clone()),
    };
    Exit { exit_code, exited: signal.is_none(), status, error }
}

/// Whether it has since the last time of asking. The memory controller could say whom it struck,
/// but would slow every command's start.
fn oom_killer_has_struck() -> bool {
    static SEEN: AtomicU64 = AtomicU64::new(0);
    let counters = std::fs::read_to_string("/proc/vmstat").unwrap_or_default();
    let kills = counters.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok());
    kills.is_some_and(|kills| SEEN.swap(kills, Ordering::Relaxed) < kills)
}
