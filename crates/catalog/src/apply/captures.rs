//! Orders captures of running sandboxes.
//!
//! An order stands while anything has a use for its snapshot, even after the run that it names
//! has been paused, rolled back or killed. The worker captures a run before it stops it.

use forkyard_model::{Contents, SandboxId, SnapshotId, UnixMillis};

use super::Entry;
use crate::{Kept, Pending, Rejection, Sandbox, Snapshot, State};

impl Entry<'_> {
    pub(super) fn pause(
        &mut self,
        id: &SandboxId,
        snapshot: SnapshotId,
        contents: Contents,
        now: UnixMillis,
    ) -> Result<(), Rejection> {
        if self.was_ordered(id, snapshot)? {
            return Ok(());
        }
        let sandbox = self.order_capture(id, snapshot, contents, true, None)?;
        let state = State::Pausing { snapshot, since: now };
        self.store(Sandbox { state, ..sandbox }.with_request(request_for(snapshot)));
        Ok(())
    }

    /// Whether `snapshot` has been ordered of the sandbox already. An order that has failed is not
    /// given again, and its repeat gets the same failure.
    pub(super) fn was_ordered(
        &self,
        id: &SandboxId,
        snapshot: SnapshotId,
    ) -> Result<bool, Rejection> {
        let sandbox = self.catalog.sandbox(id)?;
        if sandbox.used_snapshots().any(|used| used == snapshot) {
            return Ok(true);
        }
        match &sandbox.last_failure {
            Some((failed, why)) if *failed == snapshot => Err(Rejection::NotCaptured(why.clone())),
            // The snapshot's objects may be on their way to being deleted, so its id must not be
            // used again.
            _ => Ok(sandbox.has_seen_request(request_for(snapshot))),
        }
    }

    /// Writes a pending snapshot of `source`, and returns that sandbox. Unless the snapshot is
    /// kept, the caller must store a sandbox that uses it.
    pub(super) fn order_capture(
        &mut self,
        source: &SandboxId,
        id: SnapshotId,
        contents: Contents,
        publish: bool,
        kept: Option<Kept>,
    ) -> Result<Sandbox, Rejection> {
        let sandbox = self.catalog.capturable(source)?.clone();
        self.catalog.check_unused(id)?;
        let ancestor = self.catalog.next_capture(source)?;
        let borrows = ancestor.pending.as_ref().and_then(|order| {
            if ancestor.origin == sandbox.worker { order.borrows } else { Some(ancestor.id) }
        });
        self.put_snapshot(Snapshot {
            id,
            team: Some(sandbox.team.clone()),
            manifest: id,
            origin: sandbox.worker.clone(),
            contents,
            pending: Some(Pending {
                source: source.clone(),
                epoch: sandbox.epoch,
                publish,
                ordered: self.revision,
                borrows,
                ordered_by: self.context.trace,
            }),
            kept,
            ..ancestor
        });
        if publish {
            self.add_hold(id, &sandbox.worker);
        }
        self.reassign(&sandbox.worker);
        Ok(sandbox)
    }
}

/// The number by which a sandbox remembers the request that chose a snapshot's id.
pub(super) fn request_for(SnapshotId(id): SnapshotId) -> u64 {
    (u128::from_le_bytes(id) >> 64) as u64
}
