//! Plans the release of the holds that a worker no longer needs.

use std::collections::BTreeSet;

use forkyard_model::{Incarnation, LayerUse, Revision, SnapshotId, WorkerName};

use crate::state::workers::by_snapshot;
use crate::{Catalog, Command, Rejection};

impl Catalog {
    /// The command that drops or narrows the holds of a worker which uses only `in_use`, and had
    /// taken up the orders as far as `applied` when it looked. Of a snapshot that has layers in
    /// `only_layers`, the worker uses nothing else.
    pub fn release(
        &self,
        name: &WorkerName,
        incarnation: Incarnation,
        applied: Revision,
        in_use: &BTreeSet<SnapshotId>,
        only_layers: &[LayerUse],
    ) -> Result<Option<Command>, Rejection> {
        let worker = self.current_worker(name, incarnation)?;
        let order = |id: &SnapshotId| self.snapshot(*id)?.pending.as_ref().filter(|it| it.publish);
        // What the worker's previous incarnation lent may be in the store, in layers that this
        // incarnation has yet to see.
        let mut uploads = self.index.pending_on.get(name).filter_map(order);
        if uploads.any(|order| order.ordered < worker.registered) {
            return Ok(None);
        }
        let only_layers = by_snapshot(only_layers);
        let mut snapshots = Vec::new();
        let mut except = Vec::new();
        for id in self.index.holds_of.get(name).filter(|id| order(id).is_none()) {
            let hold = self.holds.get(&(*id, name.clone()));
            let Some(hold) = hold.filter(|hold| hold.since <= applied) else { continue };
            let left = match only_layers.get(id) {
                Some(used) if self.has_layer_holds() => hold.narrowed_to(used),
                None if !in_use.contains(id) => None,
                _ => continue,
            };
            if left.as_ref() != Some(hold) {
                snapshots.push(*id);
                except.extend(left.into_iter().flat_map(|left| left.layers));
            }
        }
        if snapshots.is_empty() {
            return Ok(None);
        }
        Ok(Some(Command::Release { worker: name.clone(), incarnation, snapshots, except }))
    }
}
