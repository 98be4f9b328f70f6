//! A guest's memory. The pager's captures and binds see VMMs only through this trait.
//!
//! [`GuestMemory`] has two implementations:
//! - [`MappedMemory`], under QEMU. The preload library's thread maps what the pager tells it to,
//!   and the pager finds the dirty pages in the VMM's page tables.
//! - [`ExternalMemory`], under Firecracker. The VMM maps its own memory, and writes its dirty pages
//!   to a file.
//!
//! Both have their faults answered by [`crate::page_faults`].

mod external;
mod mapped;

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use external::ExternalMemory;
use forkyard_snapshot_format::{Chunk, Page};
use forkyard_sys::mapping::Listener;
use mapped::MappedMemory;
use rangemap::RangeSet;
use tokio::task::{JoinHandle, spawn_blocking};

use crate::brake::Brake;
use crate::error::Error;
use crate::failure::FailureSignal;
use crate::image::{Extents, Image, PendingRead};
use crate::layer::{Layer, ProcessMemory};
use crate::page_faults::FaultHandler;
use crate::snapshots::LocalSnapshots;

/// What a VM needs of its memory. `vm/capture.rs` describes the steps of a capture in order.
#[tonic::async_trait]
pub trait GuestMemory: Send + Sync {
    /// Gives the empty memory its contents. A VM calls this once, before its guest runs.
    async fn bind(self: Arc<Self>, binding: Binding) -> Result<(), Error>;

    /// The handler of this memory's faults, if the VMM has given the pager a userfaultfd.
    fn fault_handler(&self) -> Option<&Arc<FaultHandler>>;

    /// Starts a read of the file that the VMM maps as its memory.
    fn read_file(&self, pages: Range<Page>) -> Result<PendingRead, Error>;

    /// Whether a capture may be taken while earlier ones are still being copied.
    fn captures_may_overlap(&self) -> bool;

    /// Write-protects dirty pages while the guest runs, so that `take_capture` has less to do.
    async fn write_protect(self: Arc<Self>) -> Result<(), Error>;

    /// Fixes the dirty pages as the contents of a new layer, and copies none of them. The VM must
    /// be stopped. This call blocks, and so do all those below.
    fn take_capture(&self) -> Result<Capture, Error>;

    /// Copies the rest of the capture's pages into its layer, and frees the VM's own copy of those
    /// that it has not written since, if it can. It frees scattered pages, which are slow to come
    /// back, only while `frees_all` says so. After an error the capture is lost, and
    /// [`Capture::replacement_layer`] says what stands for it.
    fn copy(&self, capture: &Capture, frees_all: &dyn Fn() -> bool) -> Result<(), Error>;

    /// Whether the pager can take private pages away from the VMM, with the next three calls.
    fn can_shrink(&self) -> bool {
        false
    }

    /// Does as `take_capture` does, for the pages in `within` of a VM that may be running. Returns
    /// `None` if that cannot be done now.
    fn write_back(&self, _within: &RangeSet<Page>) -> Result<Option<Capture>, Error> {
        Ok(None)
    }

    /// Frees the VM's own copy of the pages in `within` that are the same in `base`.
    fn drop_clean(&self, _within: Range<Page>, _base: &Extents) -> Result<(), Error> {
        Ok(())
    }

    /// Moves an emulator's translated code into a layer, and returns where all of it now is.
    fn drop_code(&self, _snapshots: &LocalSnapshots) -> Result<Extents, Error> {
        Ok(Extents::default())
    }

    /// Marks `pages` as cold, and returns how many of those that come from layers were not yet.
    fn mark_cold(&self, pages: &RangeSet<Page>) -> usize;

    fn backing(&self) -> Backing;
}

/// The pages that a guest has from layers, or would get from them if it touched them.
#[derive(Default)]
pub struct Backing {
    pub extents: Extents,
    /// Pages that the guest has not touched since it was shrunk.
    pub cold: RangeSet<Page>,
}

/// What a VM's memory is bound to.
pub struct Binding {
    pub image: Arc<Image>,
    pub working_set: Vec<Chunk>,
    /// The task that fetches `working_set` onto this host.
    pub prefetch: JoinHandle<()>,
    /// Whether the guest is restored with its memory. Otherwise it boots.
    pub restores: bool,
    /// Whether a VMM that maps its own memory maps it from a file, and so sends no userfaultfd.
    pub as_file: bool,
    pub snapshots: Arc<LocalSnapshots>,
    pub failure: FailureSignal,
}

/// The pages that a VM had written since its last capture, and the layer that they go into.
pub struct Capture {
    pub layer: Arc<Layer>,
    pub pages: RangeSet<Page>,
    /// The pages that the guest had freed. Those that are not in `pages` too are zeros.
    freed: RangeSet<Page>,
    /// The file that has the pages, if they cannot be found in the VM again.
    only_in: Option<Arc<ProcessMemory>>,
}

impl Capture {
    /// Changes the VM's previous image into the captured one.
    pub fn apply(&self, memory: &mut Extents) {
        self.freed.iter().for_each(|range| memory.remove(range.clone()));
        memory.overlay(self.pages.iter().cloned(), &self.layer);
    }

    /// The layer that the VM's image must name in place of this capture's, after its copy has
    /// failed. There is none if the next capture will have the pages anyway.
    pub fn replacement_layer(&self, pages: Page) -> Result<Option<Arc<Layer>>, Error> {
        let Some(source) = self.only_in.clone() else { return Ok(None) };
        Ok(Some(Arc::new(Layer::memory(pages)?.capturing(source, self.pages.clone()))))
    }
}

/// Binds the socket to which a VMM connects. An `external` VMM maps its own memory.
pub fn listen(path: &Path, external: bool) -> io::Result<Listener> {
    if external { Listener::bind_stream(path) } else { Listener::bind(path) }
}

/// The implementation of [`GuestMemory`] that a VMM needs.
pub enum MemoryKind {
    Mapped,
    External { jail: OwnedFd },
}

impl MemoryKind {
    /// `jail` is the VMM's root folder.
    pub fn new(external: bool, jail: OwnedFd) -> Self {
        if external { Self::External { jail } } else { Self::Mapped }
    }

    /// Makes the empty memory of the VMM that connects to `listener`.
    pub async fn attach(
        self,
        listener: Listener,
        pages: Page,
        snapshots: &LocalSnapshots,
        brake: Arc<Brake>,
        failure: FailureSignal,
    ) -> Result<Arc<dyn GuestMemory>, Error> {
        match self {
            Self::Mapped => {
                let attach = move || MappedMemory::attach(&listener, pages, brake, failure);
                let mapped = spawn_blocking(attach).await??;
                snapshots.track_fault_handler(&mapped.faults);
                Ok(mapped)
            }
            Self::External { jail } => {
                Ok(Arc::new(ExternalMemory::new(pages, jail, listener, brake.pid())?))
            }
        }
    }
}
