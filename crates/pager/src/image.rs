//! A VM's memory and disk as ranges of layers, and reading bytes through them.

pub mod merge;
mod read;
pub mod sparse;

use std::sync::Arc;

pub use read::PendingRead;

use crate::layer::Layer;
use crate::remote_snapshot::RemoteSnapshot;

pub type Extents = forkyard_snapshot_format::Extents<Arc<Layer>>;

/// An immutable memory and disk. Each is registered with `LocalSnapshots::track_image`, so that its
/// pages are not trimmed while it is alive.
#[derive(Clone, Default)]
pub struct Image {
    pub memory: Extents,
    pub disk: Extents,
}

impl Image {
    /// The borrowed snapshots whose upload this image still depends on.
    pub fn remote_snapshots(&self) -> Vec<Arc<RemoteSnapshot>> {
        let layers = self.memory.layers().into_keys().chain(self.disk.layers().into_keys());
        layers
            .filter(|layer| layer.stored().is_none())
            .filter_map(|l| l.remote().cloned())
            .collect()
    }
}
