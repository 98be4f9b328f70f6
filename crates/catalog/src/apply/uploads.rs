//! What follows when a snapshot reaches the store, or never will.

use forkyard_model::limits::MAX_REASON_CHARS;
use forkyard_model::{
    Contents, Incarnation, LayerUse, Shape, SnapshotId, TemplateName, UnixMillis, WorkerName,
};

use super::Entry;
use super::deadlines::{RETRY_PAUSE_AFTER, paused};
use crate::{EndReason, Rejection, Row, Sandbox, Snapshot, State, Template};

impl Entry<'_> {
    pub(super) fn add_template(
        &mut self,
        name: TemplateName,
        worker: &WorkerName,
        incarnation: Incarnation,
        id: SnapshotId,
        shape: Shape,
        layers: Vec<LayerUse>,
    ) -> Result<(), Rejection> {
        let compat = self.catalog.incarnate(worker, incarnation)?.offer.compat.clone();
        let known = self.catalog.template(&name).cloned();
        let mut template = known.unwrap_or(Template { name, snapshots: Vec::new() });
        if self.catalog.builds_of(&template).any(|build| build.compat == compat) {
            return Ok(());
        }
        if self.catalog.snapshot(id).is_some() {
            return Err(Rejection::IdTaken(id.to_string()));
        }
        let offers = self.catalog.workers().map(|worker| &worker.offer);
        self.reassigned.extend(offers.filter(|o| o.compat == compat).map(|o| o.name.clone()));
        self.put_snapshot(Snapshot {
            id,
            manifest: id,
            shape,
            compat,
            origin: worker.clone(),
            layers,
            contents: Contents::Everything,
            pending: None,
            kept: None,
        });
        template.snapshots.push(id);
        self.put(Row::Template(template));
        Ok(())
    }

    pub(super) fn publish(
        &mut self,
        id: SnapshotId,
        incarnation: Incarnation,
        layers: Vec<LayerUse>,
        now: UnixMillis,
    ) -> Result<(), Rejection> {
        let mut snapshot = self.order_for(id, incarnation)?.clone();
        let source = match snapshot.pending.take() {
            None => return Ok(()),
            Some(pending) if !pending.publish => return Err(Rejection::OrderClosed(id)),
            Some(pending) => pending.source,
        };
        self.reassign(&snapshot.origin);
        self.reassigned.extend(self.catalog.holders(id).map(|holder| holder.worker.clone()));
        if let Some(kept) = &mut snapshot.kept {
            kept.expires_at = kept.expires_at + now.since(kept.created_at);
            let created_at = kept.created_at;
            kept.name.take_if(|name| !self.free_name(name, created_at));
        }
        self.put_snapshot(Snapshot { layers, ..snapshot });
        if let Some(sandbox) =
            self.catalog.sandbox(&source).ok().filter(|s| s.pausing() == Some(id))
        {
            self.store(paused(sandbox.clone(), id, now));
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
        self.give_up(id, reason, Some(now));
        Ok(())
    }

    /// Closes the order for a pending snapshot. Whatever needed it in the store is told why.
    pub(super) fn give_up(&mut self, id: SnapshotId, reason: &str, now: Option<UnixMillis>) {
        let Some(mut snapshot) = self.catalog.snapshot(id).cloned() else { return };
        let Some(pending) = snapshot.pending.as_mut() else { return };
        let (source, was_kept) = (pending.source.clone(), snapshot.kept.is_some());
        let reason: String = reason.chars().take(MAX_REASON_CHARS).collect();
        if std::mem::take(&mut pending.publish) {
            // A fork's children on the origin go on; the others lack what was not stored.
            let stranded = self.catalog.holders(id).filter(|child| child.worker != snapshot.origin);
            let stranded: Vec<_> = stranded.map(|child| child.id.clone()).collect();
            self.reassign(&snapshot.origin);
            self.put_snapshot(snapshot);
            self.stop_keeping(id);
            for child in &stranded {
                self.end(child, EndReason::Failed(reason.clone()));
            }
        }
        let Ok(mut sandbox) = self.catalog.sandbox(&source).cloned() else { return };
        let was_checkpoint = sandbox.checkpoints.extract_if(.., |c| c.snapshot == id).count() > 0;
        if sandbox.pausing() == Some(id) {
            sandbox.state = State::Running;
            // Whoever asked for the pause meant to save it, and gets the time to ask again.
            if let Some(now) = now {
                sandbox.deadline = sandbox.deadline.max(now + RETRY_PAUSE_AFTER);
            }
        } else if !was_kept && !was_checkpoint {
            return;
        }
        self.store(Sandbox { setback: Some((id, reason)), ..sandbox });
    }

    /// The snapshot, if `incarnation` is the one that was ordered to make it.
    fn order_for(&self, id: SnapshotId, incarnation: Incarnation) -> Result<&Snapshot, Rejection> {
        let snapshot = self.catalog.snapshot(id).ok_or(Rejection::OrderClosed(id))?;
        self.catalog.incarnate(&snapshot.origin, incarnation)?;
        Ok(snapshot)
    }
}
