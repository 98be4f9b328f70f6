use forkyard_model::{Incarnation, LayerUse, Shape, SnapshotId, TemplateName, WorkerName};

use super::Entry;
use crate::{EndReason, Key, Rejection, Row, Snapshot, Template};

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
        let built = self.catalog.template(&name).map(|template| template.snapshots.clone());
        let mut snapshots = built.unwrap_or_default();
        if snapshots.iter().filter_map(|id| self.catalog.snapshot(*id)).any(|s| s.compat == compat)
        {
            return Ok(());
        }
        if self.catalog.snapshot(id).is_some() {
            return Err(Rejection::IdTaken(id.to_string()));
        }
        let offers = self.catalog.workers().map(|worker| &worker.offer);
        self.reassigned.extend(offers.filter(|o| o.compat == compat).map(|o| o.name.clone()));
        let origin = worker.clone();
        self.put(Row::Snapshot(Snapshot {
            id,
            shape,
            compat,
            origin,
            layers,
            pending: None,
            kept: None,
            contents: Default::default(),
        }));
        snapshots.push(id);
        self.put(Row::Template(Template { name, snapshots }));
        Ok(())
    }

    /// The snapshot, if `incarnation` is the one that was ordered to make it.
    pub(super) fn order_for(
        &self,
        id: SnapshotId,
        incarnation: Incarnation,
    ) -> Result<&Snapshot, Rejection> {
        let snapshot = self.catalog.snapshot(id).ok_or(Rejection::OrderClosed(id))?;
        self.catalog.incarnate(&snapshot.origin, incarnation)?;
        Ok(snapshot)
    }

    pub(super) fn publish(
        &mut self,
        id: SnapshotId,
        incarnation: Incarnation,
        layers: Vec<LayerUse>,
    ) -> Result<(), Rejection> {
        let snapshot = self.order_for(id, incarnation)?.clone();
        match &snapshot.pending {
            None => return Ok(()),
            Some(pending) if !pending.publish => return Err(Rejection::OrderClosed(id)),
            Some(_) => {}
        }
        self.reassign(&snapshot.origin);
        let children = self.catalog.children_of(id).map(|child| child.worker.clone());
        self.reassigned.extend(children);
        self.put(Row::Snapshot(Snapshot { layers, pending: None, ..snapshot }));
        Ok(())
    }

    /// Closes the order to publish. The children on the origin go on; the others can never start.
    pub(super) fn abandon(&mut self, id: SnapshotId, reason: &str) {
        let Some(mut snapshot) = self.catalog.snapshot(id).cloned() else { return };
        let Some(pending) = snapshot.pending.as_mut().filter(|pending| pending.publish) else {
            return;
        };
        pending.publish = false;
        let stranded: Vec<_> = (self.catalog.children_of(id))
            .filter(|child| child.worker != snapshot.origin)
            .map(|child| child.id.clone())
            .collect();
        self.reassign(&snapshot.origin);
        self.put(Row::Snapshot(snapshot));
        let reason = EndReason::Failed(reason.to_owned()).shortened();
        for child in &stranded {
            self.end(child, reason.clone());
        }
    }

    /// Forgets a snapshot that no sandbox or template uses.
    pub(super) fn release(&mut self, id: SnapshotId, template: &TemplateName) {
        let named = self.catalog.template(template).is_some_and(|t| t.snapshots.contains(&id));
        if named || self.catalog.children_of(id).next().is_some() {
            return;
        }
        if let Some(snapshot) = self.catalog.snapshot(id).filter(|s| s.pending.is_some()) {
            self.reassigned.insert(snapshot.origin.clone());
        }
        self.delete(Key::Snapshot(id));
    }
}
