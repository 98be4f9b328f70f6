//! Records that a pending snapshot has reached the store, or that it never will.

use forkyard_model::limits::MAX_REASON_CHARS;
use forkyard_model::{Incarnation, LayerUse, SnapshotId, UnixMillis};

use super::Entry;
use super::deadlines::{RETRY_PAUSE_AFTER, paused};
use crate::{
    Cause, DOUBTFUL_STARTS_LEVEL, EndReason, Move, Rejection, Sandbox, Saves, Snapshot, State,
};

impl Entry<'_> {
    pub(super) fn publish(
        &mut self,
        id: SnapshotId,
        incarnation: Incarnation,
        layers: Vec<LayerUse>,
        now: UnixMillis,
    ) -> Result<(), Rejection> {
        let mut snapshot = self.order_for(id, incarnation)?.clone();
        let order = match snapshot.pending.take() {
            None => return Ok(()),
            Some(pending) if !pending.publish => return Err(Rejection::OrderClosed(id)),
            Some(pending) => pending,
        };
        self.catalog.check_live(&layers)?;
        self.reassign(&snapshot.origin);
        self.reassigned.extend(self.catalog.users_of(id).map(|user| user.worker.clone()));
        if let Some(kept) = &mut snapshot.kept {
            kept.expires_at = kept.expires_at + now.since(kept.created_at);
            let created_at = kept.created_at;
            let team = snapshot.team.as_ref();
            kept.name.take_if(|name| team.is_none_or(|it| !self.free_name(it, name, created_at)));
        }
        self.record_held_layers(id, &layers);
        self.put_snapshot(Snapshot { layers, ..snapshot });
        order.borrows.into_iter().for_each(|borrowed| self.release(borrowed));

        let Ok(mut sandbox) = self.catalog.sandbox(&order.source).cloned() else { return Ok(()) };
        if let State::Pausing { snapshot, since: at } = sandbox.state
            && snapshot == id
        {
            if sandbox.transit.is_some() {
                let cause = Cause::Drain;
                let from = sandbox.worker.clone();
                sandbox.last_move =
                    Some(Move { cause, from, to: id, at, restored_to: None, landed_at: None });
            }
            self.store(paused(sandbox, id, now));
        } else if let last @ Some(_) = sandbox.saves.under_way.filter(|save| save.snapshot == id) {
            sandbox.saves = Saves { last, due: sandbox.saves.due, ..Saves::default() };
            self.store(sandbox);
        }
        Ok(())
    }

    pub(super) fn abandon(
        &mut self,
        id: SnapshotId,
        incarnation: Incarnation,
        reason: &str,
        now: UnixMillis,
    ) -> Result<(), Rejection> {
        self.order_for(id, incarnation)?;
        self.close_order(id, reason, now);
        Ok(())
    }

    /// Closes the order for a pending snapshot that will not be stored. Each sandbox that needed
    /// the snapshot in the store is told why.
    pub(super) fn close_order(&mut self, id: SnapshotId, reason: &str, now: UnixMillis) {
        let Some(mut snapshot) = self.catalog.snapshot(id).cloned() else { return };
        let Some(pending) = snapshot.pending.as_mut() else { return };
        let source = pending.source.clone();
        let was_kept = snapshot.kept.is_some();
        let reason: String = reason.chars().take(MAX_REASON_CHARS).collect();
        if std::mem::take(&mut pending.publish) {
            // A fork's children on the origin go on; the others lack what was not stored.
            let stranded =
                self.catalog.users_of(id).filter(|child| child.worker != snapshot.origin);
            let stranded: Vec<_> = stranded.cloned().collect();
            self.reassign(&snapshot.origin);
            self.put_snapshot(snapshot);
            self.stop_keeping(id);
            for child in stranded {
                // A save of the child's own is whole in the store, so the run needs no lender, and
                // descends from that save from now on. Its checkpoints go, since they may use layers
                // that only the lender held. Format level 1 loses the run too.
                match child.newer_save().filter(|_| self.catalog.level() >= DOUBTFUL_STARTS_LEVEL) {
                    Some(save) => {
                        self.reassign(&child.worker);
                        let checkpoints = Vec::new();
                        self.store(Sandbox { snapshot: save.snapshot, checkpoints, ..child });
                    }
                    None => self.handle_lost_run(child, EndReason::Failed(reason.clone()), now),
                }
            }
        }
        let Ok(mut sandbox) = self.catalog.sandbox(&source).cloned() else { return };
        let was_checkpoint = sandbox.checkpoints.extract_if(.., |c| c.snapshot == id).count() > 0;
        if sandbox.saves.under_way.take_if(|save| save.snapshot == id).is_some() {
            sandbox.saves.failure = Some((now, reason));
            return self.store(sandbox);
        } else if sandbox.pausing() == Some(id) {
            sandbox.state = State::Running;
            // Whoever asked for the pause meant to save the sandbox, and gets the time to ask
            // again.
            sandbox.deadline = sandbox.deadline.max(now + RETRY_PAUSE_AFTER);
            if sandbox.transit.take().is_some() {
                sandbox.saves.failure = Some((now, reason.clone()));
                // Without a last save, a drain stops the sandbox again only after a new save has
                // worked.
                sandbox.saves.last.take_if(|_| sandbox.spec.policy.autosave.is_none());
            }
        } else if !was_kept && !was_checkpoint {
            return;
        }
        self.store(Sandbox { last_failure: Some((id, reason)), ..sandbox });
    }

    /// The snapshot, if `incarnation` is the one that was ordered to make it.
    fn order_for(&self, id: SnapshotId, incarnation: Incarnation) -> Result<&Snapshot, Rejection> {
        let snapshot = self.catalog.snapshot(id).ok_or(Rejection::OrderClosed(id))?;
        self.catalog.current_worker(&snapshot.origin, incarnation)?;
        Ok(snapshot)
    }
}
