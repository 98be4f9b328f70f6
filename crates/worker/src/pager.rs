//! Starts, finds and watches the worker's pager process. The pager outlives the worker, and its
//! life is the worker's incarnation.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::pin::pin;
use std::process::Stdio;
use std::time::Duration;

use forkyard_model::Incarnation;
use forkyard_rpc::pager::{self, Inventory, SOCKET_NAME};
use forkyard_rpc::{MAX_MESSAGE_BYTES, unix_channel};
use forkyard_sys::IoContext;
use rustix::io::Errno;
use rustix::process::{
    Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, pidfd_open, pidfd_send_signal, waitid,
};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncReadExt, Interest};
use tokio::net::UnixStream;
use tokio::net::unix::pipe::Receiver;
use tokio::time::{sleep, timeout};

use crate::error::Error;
use crate::measurement::Measurements;
use crate::stats;

pub type Pager = pager::pager_client::PagerClient<tonic::transport::Channel>;

/// A pager that takes longer to answer is said to be stalled.
const STALL_THRESHOLD: Duration = Duration::from_secs(5);
const ASK_AGAIN_AFTER: Duration = Duration::from_millis(100);

pub struct PagerProcess {
    pidfd: AsyncFd<OwnedFd>,
    client: Pager,
    pub incarnation: Incarnation,
}

/// A descriptor that becomes readable when that process ends.
pub fn pidfd(pid: u32) -> io::Result<OwnedFd> {
    Ok(pidfd_open(Pid::from_raw(pid as i32).ok_or(Errno::SRCH)?, PidfdFlags::empty())?)
}

impl PagerProcess {
    /// Starts a pager. If `config.tied` is set, the pager ends when `lifeline` becomes readable.
    pub async fn start(config: &pager::Config, lifeline: Stdio) -> Result<Self, Error> {
        let (printed, output) = io::pipe().context("start the pager")?;
        // This path is the running binary, even after an upgrade has replaced its file.
        let pid = std::process::Command::new("/proc/self/exe")
            .arg0("forkyard")
            .arg("pager")
            .arg(serde_json::to_string(config).context("configure the pager")?)
            .stdin(lifeline)
            .stdout(output)
            .process_group(0)
            .spawn()
            .map(|child| child.id())
            .context("start the pager")?;
        let pidfd = watch(pid).context("watch the pager")?;
        let pager = Self { pidfd, client: client(&config.dir), incarnation: config.incarnation };
        let mut printed = Receiver::from_owned_fd(printed.into()).context("start the pager")?;
        match printed.read_u8().await {
            Ok(_) => Ok(pager),
            Err(_) => Err(pager.ended().await),
        }
    }

    /// Takes over the pager that an earlier worker started in `dir`, if that is still alive. This
    /// waits for a stalled pager, which may have the only copy of its sandboxes.
    pub async fn find(dir: &Path) -> Result<Option<(Self, Inventory)>, Error> {
        use io::ErrorKind::{ConnectionRefused, NotFound};
        let socket = match UnixStream::connect(dir.join(SOCKET_NAME)).await {
            Err(error) if matches!(error.kind(), ConnectionRefused | NotFound) => return Ok(None),
            socket => socket.context("reach the pager")?,
        };
        let pid = socket.peer_cred().context("identify the pager")?.pid().unwrap_or_default();
        let pidfd = match watch(pid as u32) {
            Err(error) if pid != 0 && Errno::from_io_error(&error) == Some(Errno::SRCH) => {
                return Ok(None);
            }
            pidfd => pidfd.context("watch the pager, which must be in the same PID namespace")?,
        };
        let client = client(dir);
        // The pager's answer also shows that the pid was still its own.
        let inventory = tokio::select! {
            inventory = insist(|| async { client.clone().take_over(()).await }) => inventory,
            _ = pidfd.readable() => return Ok(None),
        };
        Ok(Some((Self { pidfd, client, incarnation: inventory.incarnation }, inventory)))
    }

    pub fn client(&self) -> Pager {
        self.client.clone()
    }

    /// Kills the pager, and with it all its VMMs.
    pub async fn stop(&self) {
        _ = pidfd_send_signal(&self.pidfd, Signal::KILL);
        self.ended().await;
    }

    pub async fn ended(&self) -> Error {
        _ = self.pidfd.readable().await;
        // Only the pager's parent learns how it ended.
        let reap = WaitIdOptions::EXITED | WaitIdOptions::NOHANG;
        let status = waitid(WaitId::PidFd(self.pidfd.as_fd()), reap).ok().flatten();
        Error::PagerEnded(match status.map(|it| (it.exit_status(), it.terminating_signal())) {
            Some((Some(code), _)) => format!("exit status {code}"),
            Some((_, Some(signal))) => format!("signal {signal}"),
            _ => "it was killed, or crashed".to_owned(),
        })
    }
}

fn watch(pid: u32) -> io::Result<AsyncFd<OwnedFd>> {
    forkyard_sys::guest::register(pidfd(pid)?, Interest::READABLE)
}

fn client(dir: &Path) -> Pager {
    Pager::new(unix_channel(dir.join(SOCKET_NAME))).max_decoding_message_size(MAX_MESSAGE_BYTES)
}

/// Returns once the pager has answered, and so never if it is dead.
///
/// Call this before reporting a failure. The death of the pager fails everything at once, and
/// control is told of that by the next incarnation.
pub async fn until_alive(pager: &Pager) {
    let ping = || async { pager.clone().ping(()).await };
    while ping().await.is_err() {
        sleep(STALL_THRESHOLD).await;
    }
}

/// Returns once the pager has answered. While the pager is stalled, this logs an error and sets a
/// metric.
pub async fn check(pager: &Pager) {
    insist(|| async { pager.clone().ping(()).await }).await
}

async fn insist<T, F>(call: impl Fn() -> F) -> T
where
    F: Future<Output = Result<tonic::Response<T>, tonic::Status>>,
{
    let mut answer = pin!(async {
        loop {
            match call().await {
                Ok(answer) => return answer.into_inner(),
                Err(_) => sleep(ASK_AGAIN_AFTER).await,
            }
        }
    });
    loop {
        let answer = timeout(STALL_THRESHOLD, &mut answer).await;
        metrics::gauge!(stats::PAGER_STALLED).set(u8::from(answer.is_err()));
        match answer {
            Ok(answer) => return answer,
            Err(_) => tracing::error!(
                "the pager does not answer, so the lease is not renewed; continue it, or kill it \
                 and lose this worker's running sandboxes"
            ),
        }
    }
}

/// The pager's metrics, which the worker serves after its own.
#[derive(Clone)]
pub struct PagerMetrics {
    pub(crate) pager: Pager,
    pub(crate) memory: Measurements,
}

impl PagerMetrics {
    /// Sets the gauges of the pager's last measurement of memory, if that is recent. Call this
    /// with a new recorder each time, so that a series ends with its sandbox.
    pub fn record_memory(&self) {
        if let Some(latest) = self.memory.latest() {
            stats::record_memory(&latest);
        }
    }

    /// Returns an empty page if the pager is stalled.
    pub async fn render(&self) -> String {
        let page = timeout(STALL_THRESHOLD, self.pager.clone().metrics(())).await;
        page.ok().and_then(Result::ok).map(tonic::Response::into_inner).unwrap_or_default()
    }
}
