//! The snapshots and layers that this host has.
//!
//! A snapshot is held from its capture or first use until the worker releases it. Images and layers
//! live for as long as a snapshot or a VM uses them; the library only watches them, so that a
//! stored layer is on the host once and so that [`trim`] knows every user of a page.

pub mod fold;
mod in_use;
mod load;
mod publish;
mod snapshot;
mod trim;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Instant;

use forkyard_model::{LayerId, Shape, SnapshotId};
use forkyard_rpc::WorkerChannels;
use forkyard_snapshot_format::pages_in;
use forkyard_store::{Cache, Store};
use parking_lot::Mutex;
pub use snapshot::{MAX_WORKING_SET, Snapshot, WorkingSet};
use tokio::sync::{Notify, OnceCell, Semaphore};

use crate::disk::Room;
use crate::error::Error;
use crate::image::Image;
use crate::layer::{Layer, Space};
use crate::memory::Memory;

pub struct Library {
    pub store: Store,
    pub cache: Arc<Cache>,
    pub room: Arc<Room>,
    lenders: WorkerChannels,
    /// Where disk layers are made.
    dir: PathBuf,
    snapshots: Mutex<HashMap<SnapshotId, Arc<OnceCell<Arc<Snapshot>>>>>,
    /// Layers by their ids in the store, and by the aliases under which they are lent.
    named: Mutex<HashMap<LayerId, Weak<Layer>>>,
    users: Mutex<Users>,
    untidy: Notify,
    /// Held through a pass of [`trim`], with when the last began.
    trimmed: tokio::sync::Mutex<Option<Instant>>,
    uploads: Semaphore,
}

#[derive(Default)]
struct Users {
    /// By serial: every layer that has been in an image.
    layers: HashMap<u64, Weak<Layer>>,
    images: Vec<Weak<Image>>,
    memories: Vec<Weak<Memory>>,
}

impl Library {
    pub fn start(
        store: Store,
        cache: Arc<Cache>,
        lenders: WorkerChannels,
        dir: PathBuf,
    ) -> Arc<Self> {
        let (snapshots, named, users, untidy, trimmed) = Default::default();
        let uploads = Semaphore::new(publish::UPLOADS_AT_ONCE);
        let room = Room::new(dir.clone(), cache.clone()).into();
        let library = Arc::new(Self {
            store,
            cache,
            room,
            lenders,
            dir,
            snapshots,
            named,
            users,
            untidy,
            trimmed,
            uploads,
        });
        tokio::spawn(library.clone().keep_trimmed());
        library
    }

    pub fn empty_layer(&self, space: Space, shape: Shape) -> Result<Layer, Error> {
        match space {
            Space::Memory => Layer::memory(pages_in(shape.memory_mib)),
            Space::Disk => Layer::disk(&self.dir),
        }
    }

    /// The caller must still hold whatever image `image` was derived from.
    pub fn admit(&self, image: Image) -> Arc<Image> {
        let image = Arc::new(image);
        let layers = [image.memory.layers(), image.disk.layers()];
        let layers = layers.iter().flat_map(|layers| layers.keys());
        let mut users = self.users.lock();
        users.layers.extend(layers.map(|layer| (layer.serial(), Arc::downgrade(layer))));
        users.images.push(Arc::downgrade(&image));
        image.clone()
    }

    /// A VM may go on using pages that its newest image has folded into another layer.
    pub fn watch(&self, memory: &Arc<Memory>) {
        self.users.lock().memories.push(Arc::downgrade(memory));
    }

    pub fn hold(&self, id: SnapshotId, snapshot: Snapshot) {
        self.snapshots.lock().insert(id, Arc::new(Arc::new(snapshot).into()));
    }

    pub fn held(&self) -> Vec<SnapshotId> {
        self.snapshots.lock().keys().copied().collect()
    }

    pub fn release(&self, id: SnapshotId) {
        let released = self.snapshots.lock().remove(&id);
        self.discard(released);
    }

    /// Drops what may be the last user of large layers, which is slow, off the caller's thread.
    pub fn discard(&self, user: impl Send + 'static) {
        tokio::task::spawn_blocking(move || drop(user));
        self.untidy.notify_one();
    }

    /// The stored layers that a run would find on this host, in whole or in part.
    pub fn cached(&self) -> Vec<LayerId> {
        let named: Vec<_> = self.named.lock().values().filter_map(Weak::upgrade).collect();
        let in_use = named.iter().filter_map(|layer| Some(layer.stored()?.id));
        in_use.chain(self.cache.layers()).collect()
    }

    pub fn memory_bytes(&self) -> u64 {
        self.layers().iter().map(|layer| layer.memory_bytes()).sum()
    }

    /// The memory that captures will take as they are copied. It blocks.
    pub fn uncopied_bytes(&self) -> u64 {
        self.layers().iter().map(|layer| layer.pending_bytes()).sum()
    }

    fn layers(&self) -> Vec<Arc<Layer>> {
        self.users.lock().layers.values().filter_map(Weak::upgrade).collect()
    }
}
