//! The snapshots and layers that this host has.
//!
//! [`LocalSnapshots`] owns a snapshot from its capture or first use until the worker releases it.
//! Images and layers live for as long as a snapshot or a VM uses them. They are tracked here only
//! by weak references, so that a stored layer is on the host once and so that [`trim`] knows every
//! user of a page. All of this is in memory, and a crash loses what is not in the store.

mod compact;
mod in_use;
mod lend;
mod load;
mod publish;
mod trim;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use forkyard_model::{LayerId, Shape, SnapshotId};
use forkyard_rpc::WorkerChannels;
use forkyard_snapshot_format::pages_in;
use forkyard_store::{Cache, Store};
use parking_lot::Mutex;
use tokio::sync::{Notify, OnceCell, Semaphore, watch};

use crate::disk::SpaceReclaimer;
use crate::error::Error;
use crate::image::Image;
use crate::layer::{Layer, Space, SpillSpace};
use crate::page_faults::FaultHandler;
use crate::working_set::WorkingSet;

const DEMAND_LASTS: Duration = Duration::from_secs(60);

pub struct Snapshot {
    pub shape: Shape,
    pub image: Arc<Image>,
    pub devices: Vec<u8>,
    pub working_set: WorkingSet,
    demand: Mutex<Demand>,
}

#[derive(Default)]
struct Demand {
    is_template: bool,
    starts: u64,
    last_start: Option<Instant>,
}

impl Snapshot {
    pub fn new(shape: Shape, image: Arc<Image>, devices: Vec<u8>, working_set: WorkingSet) -> Self {
        Self { shape, image, devices, working_set, demand: Mutex::default() }
    }

    pub fn mark_as_template(&self) {
        self.demand.lock().is_template = true;
    }

    pub fn count_start(&self) {
        let mut demand = self.demand.lock();
        demand.starts += 1;
        demand.last_start = Some(Instant::now());
    }

    /// Whether more runs are likely to start from this snapshot, so that its pages are worth keeping
    /// in memory while no guest uses them.
    pub fn is_in_demand(&self) -> bool {
        let Demand { is_template, starts, last_start } = *self.demand.lock();
        is_template || starts > 1 && last_start.is_some_and(|at| at.elapsed() < DEMAND_LASTS)
    }
}

pub struct LocalSnapshots {
    pub store: Store,
    pub cache: Arc<Cache>,
    pub spill: Arc<SpillSpace>,
    pub reclaimer: Arc<SpaceReclaimer>,
    lenders: WorkerChannels,
    /// Where disk layers are made.
    dir: PathBuf,
    by_id: Mutex<HashMap<SnapshotId, Arc<OnceCell<Arc<Snapshot>>>>>,
    /// A channel for each snapshot that is being compacted, which closes when that is done.
    compacting: Mutex<HashMap<SnapshotId, watch::Receiver<()>>>,
    /// Layers by their ids in the store, and by the aliases under which they are lent.
    named_layers: Mutex<HashMap<LayerId, Weak<Layer>>>,
    tracked: Mutex<Tracked>,
    needs_trim: Notify,
    /// When the last pass of [`trim`] began. It stays locked through each pass.
    last_trim: tokio::sync::Mutex<Option<Instant>>,
    upload_slots: Semaphore,
}

#[derive(Default)]
struct Tracked {
    /// Every layer that has been in an image, by its serial.
    layers: HashMap<u64, Weak<Layer>>,
    images: Vec<Weak<Image>>,
    fault_handlers: Vec<Weak<FaultHandler>>,
}

impl LocalSnapshots {
    pub fn start(
        store: Store,
        cache: Arc<Cache>,
        lenders: WorkerChannels,
        dir: PathBuf,
        spill: SpillSpace,
        memory_reserve_bytes: u64,
    ) -> Arc<Self> {
        let upload_slots = Semaphore::new(publish::uploads_at_once(memory_reserve_bytes));
        let reclaimer = SpaceReclaimer::new(dir.clone(), cache.clone()).into();
        let snapshots = Arc::new(Self {
            store,
            cache,
            spill: spill.into(),
            reclaimer,
            lenders,
            dir,
            by_id: Mutex::default(),
            compacting: Mutex::default(),
            named_layers: Mutex::default(),
            tracked: Mutex::default(),
            needs_trim: Notify::default(),
            last_trim: tokio::sync::Mutex::default(),
            upload_slots,
        });
        tokio::spawn(snapshots.clone().trim_periodically());
        snapshots
    }

    pub fn empty_layer(&self, space: Space, shape: Shape) -> Result<Layer, Error> {
        match space {
            Space::Memory => Layer::memory(pages_in(shape.memory_mib)),
            Space::Disk => Layer::disk(&self.dir),
        }
    }

    /// Tracks a new image, so that its pages are not trimmed. The caller must still have whatever
    /// image `image` was derived from.
    pub fn track_image(&self, image: Image) -> Arc<Image> {
        let image = Arc::new(image);
        let layers = [image.memory.layers(), image.disk.layers()];
        let layers = layers.iter().flat_map(|layers| layers.keys());
        let mut tracked = self.tracked.lock();
        tracked.layers.extend(layers.map(|layer| (layer.serial(), Arc::downgrade(layer))));
        tracked.images.push(Arc::downgrade(&image));
        image.clone()
    }

    /// Tracks the pages that back a VM's memory. The VM may go on using pages that its newest image
    /// has merged into another layer.
    pub fn track_fault_handler(&self, handler: &Arc<FaultHandler>) {
        self.tracked.lock().fault_handlers.push(Arc::downgrade(handler));
    }

    pub fn insert(&self, id: SnapshotId, snapshot: Snapshot) {
        self.by_id.lock().insert(id, Arc::new(Arc::new(snapshot).into()));
    }

    pub fn ids(&self) -> Vec<SnapshotId> {
        self.by_id.lock().keys().copied().collect()
    }

    pub fn all(&self) -> Vec<Arc<Snapshot>> {
        self.by_id.lock().values().filter_map(|cell| cell.get().cloned()).collect()
    }

    pub fn release(&self, id: SnapshotId) {
        let released = self.by_id.lock().remove(&id);
        self.discard(released);
    }

    /// Drops what may be the last user of large layers, which is slow, off the caller's thread.
    pub fn discard(&self, user: impl Send + 'static) {
        tokio::task::spawn_blocking(move || drop(user));
        self.needs_trim.notify_one();
    }

    /// The stored layers that a run would find on this host, in whole or in part.
    pub fn cached(&self) -> Vec<LayerId> {
        let named_layers: Vec<_> =
            self.named_layers.lock().values().filter_map(Weak::upgrade).collect();
        let in_use = named_layers.iter().filter_map(|layer| Some(layer.stored()?.id));
        in_use.chain(self.cache.layers()).collect()
    }

    pub fn memory_bytes(&self) -> u64 {
        self.layers().iter().map(|layer| layer.memory_bytes()).sum()
    }

    /// The memory that captures will take as they are copied. This call blocks.
    pub fn uncopied_bytes(&self) -> u64 {
        self.layers().iter().map(|layer| layer.pending_bytes()).sum()
    }

    pub fn layers(&self) -> Vec<Arc<Layer>> {
        self.tracked.lock().layers.values().filter_map(Weak::upgrade).collect()
    }
}
