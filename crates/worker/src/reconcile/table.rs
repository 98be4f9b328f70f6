//! What the reconciler publishes after each assignment, for the servers to look runs up in.

use std::collections::HashMap;
use std::sync::Arc;

use forkyard_model::{Epoch, Revision, SandboxId, SnapshotId};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::run::{Run, Stories};
use crate::snapshot::Snapshot;

/// The runs and captures as of one revision of the assignment.
#[derive(Default)]
pub struct RunTable {
    pub revision: Revision,
    pub(super) runs: HashMap<SandboxId, Arc<Run>>,
    /// The snapshots that are pending here.
    pub captures: HashMap<SnapshotId, Arc<Snapshot>>,
    /// A token for each upload, which is cancelled when the upload ends. That may be after its
    /// order is closed.
    pub uploads: HashMap<SnapshotId, CancellationToken>,
    /// The stories that are not yet stored in full, including those of runs that have just ended.
    pub stories: Option<Stories>,
}

impl RunTable {
    pub fn get(&self, sandbox: &SandboxId, epoch: Epoch) -> Option<Arc<Run>> {
        self.runs.get(sandbox).filter(|run| run.epoch == epoch).cloned()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&SandboxId, &Arc<Run>)> {
        self.runs.iter()
    }
}

pub type Runs = watch::Receiver<RunTable>;
