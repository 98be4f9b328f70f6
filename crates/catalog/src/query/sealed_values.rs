//! Counts the values that are sealed under each key, so that an operator knows which keys are still
//! needed.
//!
//! The count must be of one moment. In batches it could miss a value that a fork had carried to a row
//! behind the cursor, and the operator would then discard a key that is in use.

use std::collections::BTreeMap;
use std::sync::Arc;

use forkyard_model::{Sealed, SealingKeyId, Spec};

use crate::{Catalog, Secret};

/// Pointers to the specs and secrets that a catalog had at one moment.
pub struct SealedValues {
    specs: Vec<Arc<Spec>>,
    secrets: Vec<Arc<Secret>>,
}

impl Catalog {
    pub fn sealed_values(&self) -> SealedValues {
        let kept = self.snapshots().filter_map(|snapshot| Some(&snapshot.kept.as_ref()?.spec));
        SealedValues {
            specs: self.sandboxes().map(|sandbox| &sandbox.spec).chain(kept).cloned().collect(),
            secrets: self.secrets.values().cloned().collect(),
        }
    }
}

impl SealedValues {
    pub fn count_by_key(&self) -> BTreeMap<SealingKeyId, u64> {
        let in_specs = self.specs.iter().flat_map(|spec| {
            spec.env.values().chain(spec.network.headers().map(|header| &header.value))
        });
        let in_secrets =
            self.secrets.iter().flat_map(|it| it.placeholder.iter().chain([&it.value]));
        let mut counts = BTreeMap::new();
        for key in in_specs.chain(in_secrets).filter_map(Sealed::key) {
            *counts.entry(key).or_default() += 1;
        }
        counts
    }
}
