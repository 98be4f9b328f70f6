//! What a run's owner publishes about it. Only the owner writes the status.

use std::sync::Arc;

use forkyard_rpc::worker::Timings;

use crate::guest::GuestClient;
use crate::machine::MachineRecord;

pub enum Status {
    /// The run is being started or adopted.
    Starting,
    /// Requests may enter the guest, and its traffic may leave, as long as the run's gate is open.
    Serving(ReadyRun),
    /// Requests into the guest, its answers and its outgoing traffic all wait.
    Blocked(ReadyRun),
    Failed(String),
    Stopped,
}

/// What others may know of a run from the moment that it is ready.
#[derive(Clone)]
pub struct ReadyRun {
    pub timings: Timings,
    pub guest: Arc<GuestClient>,
    pub machine: MachineRecord,
}

impl Status {
    pub fn of_ready(run: ReadyRun, is_blocked: bool) -> Self {
        if is_blocked { Self::Blocked(run) } else { Self::Serving(run) }
    }

    pub fn ready(&self) -> Option<&ReadyRun> {
        match self {
            Self::Serving(run) | Self::Blocked(run) => Some(run),
            Self::Starting | Self::Failed(_) | Self::Stopped => None,
        }
    }

    pub fn guest(&self) -> Option<Arc<GuestClient>> {
        self.ready().map(|run| run.guest.clone())
    }

    /// Blocks or unblocks a run that is ready.
    pub fn set_blocked(&mut self, is_blocked: bool) {
        let Some(run) = self.ready().cloned() else { return };
        // Answers to requests that are already inside must wait too. In a pause the guest runs on
        // after its flush, and could acknowledge a write that the snapshot's disk lacks.
        run.guest.mute(is_blocked);
        *self = Self::of_ready(run, is_blocked);
    }
}
