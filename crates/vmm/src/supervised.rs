//! A VMM's process in its jail, with the two ways to wait on it: for one step, with a deadline, or
//! for its end.

use std::sync::Arc;
use std::time::Duration;

use tokio::net::UnixStream;
use tokio::sync::SetOnce;
use tokio::time::timeout;

use crate::Error;
use crate::console::Console;
use crate::jail::Cgroup;
use crate::process::Process;

/// The timeout of an ordinary step. Each takes milliseconds on a host that is not overloaded.
pub const STEP_TIMEOUT: Duration = Duration::from_secs(120);

/// The timeout of a step that waits for a running guest's faults and disk reads. It outlasts the
/// pager's own wait for a store that is down, since giving up loses the guest.
pub const GUEST_STEP_TIMEOUT: Duration = Duration::from_secs(20 * 60);

/// How long a VMM that has failed a step gets to end, so that its own output can be given as the
/// reason.
const FINAL_OUTPUT_WAIT: Duration = Duration::from_millis(500);

/// Set, with the cause, if a guest stops for good and its VMM's process stays.
pub type Halted = Arc<SetOnce<&'static str>>;

pub struct Supervised {
    pub process: Process,
    pub console: Console,
    pub cgroup: Cgroup,
    pub halted: Halted,
}

/// A new VMM that answers its driver, `D`.
pub struct Started<D> {
    pub supervised: Supervised,
    pub driver: D,
    /// The serial line to the guest's agent, if the VMM has a device for one.
    pub agent: Option<UnixStream>,
    /// The user that the VMM runs as.
    pub user: u32,
}

impl Supervised {
    /// Waits for a new process to be ready. If that fails, the process is ended.
    pub async fn await_start<D>(
        mut self,
        ready: impl Future<Output = Result<D, Error>>,
    ) -> Result<(Self, D), Error> {
        match self.step(STEP_TIMEOUT, "start", ready).await {
            Ok(driver) => Ok((self, driver)),
            Err(error) => {
                self.destroy().await;
                Err(error)
            }
        }
    }

    pub async fn destroy(mut self) {
        self.process.kill();
        self.process.ended().await;
        _ = tokio::task::spawn_blocking(move || self.cgroup.remove()).await;
    }

    pub async fn step<T>(
        &mut self,
        limit: Duration,
        action: &'static str,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        tokio::select! {
            done = timeout(limit, work) => match done {
                Ok(Ok(value)) => Ok(value),
                Ok(Err(error)) => Err(timeout(FINAL_OUTPUT_WAIT, self.ended()).await.unwrap_or(error)),
                Err(_) => {
                    // The VMM is killed, because its monitor is in an unknown state now.
                    self.process.kill();
                    Err(Error::Refused { action, cause: format!("no answer in {limit:?}") })
                }
            },
            ended = self.ended() => Err(ended),
        }
    }

    pub async fn ended(&mut self) -> Error {
        let status = tokio::select! {
            status = self.process.ended() => status,
            cause = self.halted.wait() => (*cause).to_owned(),
        };
        _ = timeout(FINAL_OUTPUT_WAIT, self.console.drained()).await;
        Error::Ended { status, output: self.console.tail() }
    }
}
