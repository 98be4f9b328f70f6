//! Keeps the checkpoints that a sandbox takes before its commands.
//!
//! A checkpoint is taken before anyone knows whether its command will start. So from format level 2
//! it is first proposed, and pushes out an older one only once it is confirmed.

use forkyard_model::limits::MAX_LABEL_CHARS;
use forkyard_model::{Contents, SandboxId};

use super::Entry;
use crate::{Checkpoint, CheckpointChange, Rejection, Sandbox};

/// How far proposed checkpoints may take a sandbox past its policy's count. The bound is needed
/// because a gateway that dies confirms none.
const MAX_PROPOSED: usize = 8;

impl Entry<'_> {
    pub(super) fn change_checkpoints(
        &mut self,
        id: &SandboxId,
        change: CheckpointChange,
    ) -> Result<(), Rejection> {
        let mut sandbox = self.catalog.sandbox(id)?.clone();
        match change {
            CheckpointChange::Propose(checkpoint) => {
                return self.take_checkpoint(id, checkpoint, MAX_PROPOSED);
            }
            CheckpointChange::Confirm(snapshot) => {
                // Later checkpoints are left for their own commands to confirm.
                let mut newest_first = sandbox.checkpoints.iter().rev();
                if let Some(later) = newest_first.position(|it| it.snapshot == snapshot) {
                    trim_checkpoints(&mut sandbox, later);
                }
            }
            CheckpointChange::Withdraw(snapshot) => {
                sandbox.checkpoints.retain(|it| it.snapshot != snapshot);
            }
        }
        self.store(sandbox);
        Ok(())
    }

    /// Orders a checkpoint, and leaves the sandbox with at most `extra` more than its policy says.
    pub(super) fn take_checkpoint(
        &mut self,
        id: &SandboxId,
        mut checkpoint: Checkpoint,
        extra: usize,
    ) -> Result<(), Rejection> {
        let snapshot = checkpoint.snapshot;
        if self.was_ordered(id, snapshot)? {
            return Ok(());
        }
        if self.catalog.running(id)?.spec.policy.checkpoints == 0 {
            return Err(Rejection::NoCheckpoint(id.clone()));
        }
        let mut sandbox = self.order_capture(id, snapshot, Contents::Everything, false, None)?;
        checkpoint.label = checkpoint.label.chars().take(MAX_LABEL_CHARS).collect();
        sandbox.checkpoints.push(checkpoint);
        trim_checkpoints(&mut sandbox, extra);
        self.store(sandbox);
        Ok(())
    }
}

/// Drops a sandbox's oldest checkpoints, until it has at most `extra` more than its policy says.
pub(super) fn trim_checkpoints(sandbox: &mut Sandbox, extra: usize) {
    let room = sandbox.spec.policy.checkpoints as usize + extra;
    sandbox.checkpoints.drain(..sandbox.checkpoints.len().saturating_sub(room));
}
