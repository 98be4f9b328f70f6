//! The object store, in which a delete may take effect long after it was sent.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use forkyard_model::*;

/// A guest's whole state, as the number of the last write that it took.
pub type Contents = u64;

#[derive(Default)]
pub struct Bucket {
    pub objects: BTreeSet<Object>,
    manifests: BTreeMap<SnapshotId, (Contents, Vec<LayerId>)>,
    deletes: Vec<(Duration, Object)>,
    pub down_until: Duration,
}

impl Bucket {
    pub fn put_manifest(&mut self, id: SnapshotId, contents: Contents, layers: Vec<LayerId>) {
        self.objects.insert(Object::Manifest(id));
        self.manifests.insert(id, (contents, layers));
    }

    pub fn manifest(&self, id: SnapshotId) -> Option<&(Contents, Vec<LayerId>)> {
        self.manifests.get(&id).filter(|_| self.objects.contains(&Object::Manifest(id)))
    }

    pub fn delete_at(&mut self, time: Duration, object: Object) {
        self.deletes.push((time, object));
    }

    /// Carries out the deletes that are due, and returns how many objects went.
    pub fn tick(&mut self, now: Duration) -> usize {
        let due = self.deletes.extract_if(.., |(time, _)| *time <= now);
        due.filter(|(_, object)| self.objects.remove(object)).count()
    }
}
