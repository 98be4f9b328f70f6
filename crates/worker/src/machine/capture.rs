//! Captures a machine's guest into a snapshot.
//!
//! 1. The pager prepares, while the guest still runs.
//! 2. The agent flushes the guest's file systems, if the disk must be whole without the memory.
//!    It then also gives back the disk blocks and the memory that the snapshot need not contain.
//! 3. The agent freezes the guest's processes, if their memory is captured.
//! 4. The VMM stops the vCPUs, and saves the devices if memory is captured.
//! 5. The pager takes the capture. From then on, children can start from the snapshot.
//!
//! A capture that fails leaves the guest running, unless the guest can never run again.

use std::time::{Duration, Instant};

use forkyard_model::{Contents, SnapshotId};
use forkyard_rpc::chain;
use forkyard_rpc::pager::{Changed, DeviceState, Prepare, TakeCapture};

use super::agent::AgentClient;
use super::{FREEZE_DEADLINE, HANDSHAKE_DEADLINE, Machine, StopError};
use crate::error::Error;

/// A guest that is stuck or hostile delays a capture by this much at its flush. The limit is long
/// because an honest guest may have gigabytes to write.
const FLUSH_DEADLINE: Duration = Duration::from_secs(120);
/// How long a freeze is trusted to last: half of what an agent waits before it thaws its processes
/// by itself. A guest whose vCPU waits for the store can take longer to stop, and is frozen again.
const STAYS_FROZEN_FOR: Duration = Duration::from_secs(5);
const FREEZE_ATTEMPTS: u32 = 3;

pub struct CaptureOptions {
    pub contents: Contents,
    /// Set if the disk must be whole without the memory. A disk-only capture flushes in any case.
    pub flush: Option<FlushFor>,
    /// Set to have the pager rewrite sparse stored layers, except those of the listed snapshots.
    pub compact_exempt: Option<Vec<SnapshotId>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum FlushFor {
    Pause,
    /// A kept snapshot, or a template.
    Snapshot,
    /// The guest keeps its cache and waits for no report, since its user has asked for nothing and
    /// may be at work.
    Autosave,
}

pub struct Captured {
    /// When the guest's processes stopped running.
    pub stopped_at: Instant,
    pub changed: Changed,
}

impl Machine {
    /// Captures the guest, and leaves it stopped if the capture succeeds.
    pub async fn capture(
        &mut self,
        snapshot: SnapshotId,
        options: CaptureOptions,
    ) -> Result<Captured, Error> {
        let CaptureOptions { contents, flush, compact_exempt } = options;
        let prepare = Prepare { vm: self.pager_vm.id, contents, compact_exempt };
        self.pager_vm.pager.prepare(prepare).await?;
        if contents == Contents::DiskOnly {
            self.ask_agent(HANDSHAKE_DEADLINE, async |agent| agent.flush(false).await).await?;
        } else if let Some(purpose) = flush {
            self.flush_for(purpose).await?;
        }
        let stopped_at = Instant::now();
        let taken = async {
            self.freeze_and_stop(contents).await?;
            self.take_capture(snapshot, contents).await
        };
        match taken.await {
            Ok(changed) => Ok(Captured { stopped_at, changed }),
            Err(StopError::Resumable(error)) => {
                if self.resume().await.is_ok() {
                    self.thaw().await;
                }
                Err(error)
            }
            Err(StopError::Fatal(error)) => Err(error),
        }
    }

    /// Captures the guest, and resumes its vCPUs. After a success, the guest's processes stay
    /// frozen until [`Machine::thaw`].
    pub async fn capture_and_resume(
        &mut self,
        snapshot: SnapshotId,
        options: CaptureOptions,
    ) -> Result<Captured, Error> {
        let captured = self.capture(snapshot, options).await?;
        self.resume().await?;
        Ok(captured)
    }

    /// The first failure for each purpose fails the capture, so that the sandbox's user learns of
    /// it. Later failures do not, or a stuck guest could never be paused, saved or drained.
    pub async fn flush_for(&mut self, purpose: FlushFor) -> Result<(), Error> {
        let release_memory = purpose != FlushFor::Autosave;
        match self.ask_agent(FLUSH_DEADLINE, async |agent| agent.flush(release_memory).await).await
        {
            Ok(()) => self.failed_flushes.clear(),
            Err(error @ Error::Agent { .. }) if self.failed_flushes.insert(purpose) => {
                return Err(Error::NotFlushed(error.into()));
            }
            failed => tolerate_agent(failed, "the snapshot's disk may lack what its memory has")?,
        }
        Ok(())
    }

    /// Freezes the guest's processes, if their memory is to be captured, and stops its vCPUs.
    async fn freeze_and_stop(&mut self, contents: Contents) -> Result<(), StopError> {
        let mut retries = 1..FREEZE_ATTEMPTS;
        loop {
            let freezes = contents == Contents::Everything && self.agent.may_freeze();
            if freezes {
                let frozen = self.ask_agent(FREEZE_DEADLINE, AgentClient::freeze).await;
                tolerate_agent(frozen, "the snapshot's processes may run before they are reseeded")
                    .map_err(StopError::Fatal)?;
            }
            let frozen_at = Instant::now();
            self.stop().await?;
            let may_have_thawed = freezes && frozen_at.elapsed() > STAYS_FROZEN_FOR;
            if !may_have_thawed || retries.next().is_none() {
                return Ok(());
            }
            self.resume().await.map_err(StopError::Fatal)?;
        }
    }

    /// Saves the devices of a stopped guest, and has the pager take its memory and disk.
    async fn take_capture(
        &mut self,
        snapshot: SnapshotId,
        contents: Contents,
    ) -> Result<Changed, StopError> {
        let pager_failure = self.pager_vm.failure();
        let take = async {
            let devices = match contents {
                Contents::Everything => Some(DeviceState(self.vmm.save_devices().await?)),
                Contents::DiskOnly => None,
            };
            let request = TakeCapture { vm: self.pager_vm.id, snapshot, devices };
            Ok(self.pager_vm.pager.take_capture(request).await?.into_inner())
        };
        tokio::select! {
            biased;
            taken = take => taken.map_err(StopError::Resumable),
            error = pager_failure => Err(StopError::Fatal(error)),
        }
    }
}

/// Logs a failure of the agent and goes on, since a guest's memory is worth saving even if its
/// agent does not play its part. Any other failure is returned.
fn tolerate_agent(outcome: Result<(), Error>, consequence: &str) -> Result<(), Error> {
    match outcome {
        Err(error @ Error::Agent { .. }) => {
            tracing::warn!(error = chain(&error), "{consequence}");
            Ok(())
        }
        outcome => outcome,
    }
}
