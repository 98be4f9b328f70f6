//! The running totals of what each team has, from which its quotas and its share of the catalog are
//! checked.

use std::collections::BTreeMap;
use std::io;

use forkyard_model::{Blob, LayerId, LayerUse, Resources};
use serde::Serialize;

use crate::{Sandbox, Snapshot};

/// One team's part of the indexes.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct TeamTotals {
    pub sandboxes: u64,
    pub running: Resources,
    pub snapshots: u64,
    /// The layers of the team's durable snapshots, which is all that format level 1 counts.
    pub durable_layers: LayerTotals,
    /// Those layers, and the ones that the team's pending snapshots and holds keep in the store.
    pub needed_layers: LayerTotals,
    pub blob_bytes: u64,
    /// The largest size that the team's kept snapshots which are still uploading could come to.
    pub uploading_bytes: u64,
    /// The encoded size of the team's rows in the catalog.
    pub row_bytes: u64,
}

pub(crate) fn count(total: &mut u64, amount: u64, present: bool) {
    *total = if present { total.saturating_add(amount) } else { total.saturating_sub(amount) };
}

impl TeamTotals {
    pub fn blob(&mut self, blob: Blob, present: bool) {
        count(&mut self.blob_bytes, blob.bytes, present);
    }

    pub fn sandbox(&mut self, sandbox: &Sandbox, present: bool) {
        count(&mut self.sandboxes, 1, present);
        // A sandbox in transit keeps its share, so that a move is never refused.
        if !sandbox.is_at_rest() {
            count(&mut self.running.vcpus, sandbox.shape.vcpus.into(), present);
            count(&mut self.running.memory_mib, sandbox.shape.memory_mib.into(), present);
        }
    }

    pub fn snapshot(
        &mut self,
        Snapshot { kept, pending, shape, layers, .. }: &Snapshot,
        present: bool,
    ) {
        let is_kept = u64::from(kept.is_some());
        count(&mut self.snapshots, is_kept, present);
        self.needed_layers.count(layers, present);
        if pending.is_some() {
            let most = shape.memory_bytes() + shape.disk_bytes();
            return count(&mut self.uploading_bytes, is_kept * most, present);
        }
        self.durable_layers.count(layers, present);
    }
}

/// Some layers, each of which counts once however many rows name it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct LayerTotals {
    /// How many rows name each layer, by the layer's id and size.
    uses: BTreeMap<(LayerId, u64), u64>,
    pub bytes: u128,
}

impl LayerTotals {
    pub fn count(&mut self, layers: &[LayerUse], present: bool) {
        for layer in layers {
            let key = (layer.id, layer.stored_bytes);
            let bytes = u128::from(layer.stored_bytes);
            let uses = self.uses.entry(key).or_default();
            count(uses, 1, present);
            match (*uses, present) {
                (1, true) => self.bytes += bytes,
                (0, _) => {
                    self.uses.remove(&key);
                    self.bytes = self.bytes.saturating_sub(bytes);
                }
                _ => {}
            }
        }
    }

    /// The sizes with which a layer is counted. There is one, unless workers disagree.
    pub fn sizes_of(&self, id: LayerId) -> impl Iterator<Item = u64> {
        self.uses.range((id, 0)..=(id, u64::MAX)).map(|((_, bytes), _)| *bytes)
    }
}

/// The length of a value as control nodes store it.
pub(crate) fn encoded_bytes(value: &impl Serialize) -> u64 {
    struct Counter(u64);
    impl io::Write for Counter {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.0 += bytes.len() as u64;
            Ok(bytes.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    let mut counter = Counter(0);
    // The counter never fails, and a value that cannot be encoded never gets into the log.
    _ = rmp_serde::encode::write_named(&mut counter, value);
    counter.0
}
