//! Guest memory under Firecracker, into which no library can be preloaded.
//!
//! The VMM maps a snapshot once, in one of two ways. Mapped as a file, its clean pages are shared
//! with every VM of that snapshot. Served through its own userfaultfd, each page is a private copy,
//! but a miss fetches no more than the guest needs. Either way, the VMM writes its dirty pages into
//! a file in its jail while it is stopped. The pager copies them from there into a layer, which the
//! VMM cannot write.
//!
//! The VMM does not count the pages that its guest frees as changed. The fault handler is told of
//! them, and [`freed`] finds them in a mapped file. Those of a guest that booted are not found.

mod freed;

use std::fs::File;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};

use forkyard_snapshot_format::{PAGE_BYTES, Page, offset_of};
use forkyard_sys::IoContext;
use forkyard_sys::mapping::{CHANGES_FILE, Listener};
use freed::FreedPages;
use parking_lot::Mutex;
use rangemap::RangeSet;
use rustix::fs::{AtFlags, Mode, OFlags, openat, unlinkat};
use serde::Deserialize;
use tokio::task::spawn_blocking;

use super::{Backing, Binding, Capture, GuestMemory};
use crate::error::Error;
use crate::failure::FailureSignal;
use crate::image::{Extents, Image, PendingRead};
use crate::layer::{Layer, ProcessMemory};
use crate::page_faults::{FaultHandler, FaultThread, Region, Served};
use crate::sparse_file::written_pages;

pub struct ExternalMemory {
    pages: Page,
    /// The VMM's root. Nothing in it is to be trusted.
    jail: OwnedFd,
    listener: Listener,
    /// The contents of the file that the VMM maps, if it maps one.
    file: OnceLock<Arc<Image>>,
    freed_in_file: Mutex<Option<FreedPages>>,
    fault_thread: OnceLock<FaultThread>,
    cold: Mutex<RangeSet<Page>>,
}

/// One region of the guest's memory, as Firecracker describes it.
#[derive(Deserialize)]
struct FirecrackerRegion {
    base_host_virt_addr: u64,
    size: u64,
    offset: u64,
}

impl ExternalMemory {
    /// `pid` is the VMM's.
    pub fn new(
        pages: Page,
        jail: OwnedFd,
        listener: Listener,
        pid: Option<i32>,
    ) -> Result<Self, Error> {
        let freed_in_file =
            pid.map(FreedPages::of).transpose().context("watch the VMM's memory")?;
        Ok(Self {
            pages,
            jail,
            listener,
            file: OnceLock::new(),
            freed_in_file: Mutex::new(freed_in_file),
            fault_thread: OnceLock::new(),
            cold: Mutex::default(),
        })
    }

    /// Returns the pages that the guest has freed since the last call.
    fn take_freed(&self) -> RangeSet<Page> {
        if let Some(faults) = self.fault_handler() {
            return std::mem::take(&mut faults.state.lock().freed);
        }
        let found = self.freed_in_file.lock().as_mut().map(|freed| freed.take(self.pages));
        // A failure only leaves free pages in the snapshot.
        let warn =
            |error: &_| tracing::warn!(%error, "cannot find the pages that a guest has freed");
        found.transpose().inspect_err(warn).ok().flatten().unwrap_or_default()
    }

    /// Waits for the VMM's userfaultfd, and answers its faults from `extents`.
    fn serve(&self, extents: Extents, failure: FailureSignal) -> Result<&FaultThread, Error> {
        let (layout, userfault) = self.listener.accept_userfault().context("meet the VMM")?;
        let regions = regions(&layout, self.pages)
            .ok_or(Error::Misuse("the VMM's memory is not of the VM's shape"))?;
        let thread = FaultHandler::serve(regions, userfault, (extents, Served::External), failure)?;
        Ok(self.fault_thread.get_or_init(|| thread))
    }
}

#[tonic::async_trait]
impl GuestMemory for ExternalMemory {
    async fn bind(self: Arc<Self>, binding: Binding) -> Result<(), Error> {
        let Binding { image, restores, as_file, snapshots, failure, .. } = binding;
        if !(restores && as_file) {
            *self.freed_in_file.lock() = None;
        }
        if !restores {
            return Ok(());
        }
        if as_file {
            let memory = Image { memory: image.memory.clone(), disk: Extents::default() };
            _ = self.file.set(snapshots.track_image(memory));
        } else {
            // The VMM connects only once it has the state of its devices.
            spawn_blocking(move || match self.serve(image.memory.clone(), failure.clone()) {
                Ok(faults) => snapshots.track_fault_handler(faults),
                Err(error) => failure.raise(&error),
            });
        }
        Ok(())
    }

    fn fault_handler(&self) -> Option<&Arc<FaultHandler>> {
        self.fault_thread.get().map(|thread| &**thread)
    }

    fn read_file(&self, pages: Range<Page>) -> Result<PendingRead, Error> {
        let image = self.file.get().ok_or(Error::Misuse("the VM is not bound to a file"))?;
        PendingRead::start(&image.memory, pages)
    }

    /// The VMM's jail has room for the pages of only one capture.
    fn captures_may_overlap(&self) -> bool {
        false
    }

    /// The VMM tracks its own dirty pages, so there is nothing to protect.
    async fn write_protect(self: Arc<Self>) -> Result<(), Error> {
        Ok(())
    }

    /// Takes the file of changes away from the VMM. Until the file is unlinked the VMM adds to it,
    /// so a failure here loses no change.
    fn take_capture(&self) -> Result<Capture, Error> {
        let action = "take the guest's dirty pages from its VMM";
        let layer = Layer::memory(self.pages)?;
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = openat(&self.jail, CHANGES_FILE, flags, Mode::empty()).context(action)?;
        let file = File::from(file);
        let found = file.metadata().context(action)?;
        if !found.is_file() || found.len() != offset_of(self.pages) {
            return Err(Error::Misuse("the VMM's changes are not of the VM's shape"));
        }
        let pages = written_pages(&file, self.pages).context(action)?.into_iter().collect();
        unlinkat(&self.jail, CHANGES_FILE, AtFlags::empty()).context(action)?;
        let source = Arc::new(ProcessMemory { file, address: 0 });
        let layer = Arc::new(layer.capturing(source.clone(), Clone::clone(&pages)));
        Ok(Capture { layer, pages, freed: self.take_freed(), only_in: Some(source) })
    }

    /// The pager cannot change this VMM's mappings, so the VM keeps its own copy of each page.
    fn copy(&self, capture: &Capture, _: &dyn Fn() -> bool) -> Result<(), Error> {
        capture.layer.copy_all()
    }

    /// The VMM has a copy of each page that it has touched, so a page stays cold for good.
    fn mark_cold(&self, pages: &RangeSet<Page>) -> usize {
        self.cold.lock().extend(pages.iter().cloned());
        0
    }

    fn backing(&self) -> Backing {
        let in_file = self.file.get().map(|image| image.memory.clone());
        let extents = in_file.or_else(|| Some(self.fault_thread.get()?.backing()));
        Backing { extents: extents.unwrap_or_default(), cold: self.cold.lock().clone() }
    }
}

fn regions(layout: &[u8], pages: Page) -> Option<Vec<Region>> {
    let mut regions = Vec::new();
    let mut next = 0;
    for FirecrackerRegion { base_host_virt_addr: address, size, offset } in
        serde_json::from_slice::<Vec<FirecrackerRegion>>(layout).ok()?
    {
        let is_aligned = (address | size).is_multiple_of(PAGE_BYTES as u64);
        if !is_aligned || size == 0 || address >= 1 << 57 || offset != offset_of(next) {
            return None;
        }
        let first = next;
        next = next.checked_add((size / PAGE_BYTES as u64).try_into().ok()?)?;
        regions.push(Region { pages: first..next, address });
    }
    (next == pages).then_some(regions)
}

#[test]
fn a_layout_must_cover_the_guest_exactly() {
    let starts = |mappings: &[(u64, u64, u64)]| {
        let describe = |(address, size, offset): &(u64, u64, u64)| {
            format!(r#"{{"base_host_virt_addr":{address},"size":{size},"offset":{offset}}}"#)
        };
        let layout = format!("[{}]", mappings.iter().map(describe).collect::<Vec<_>>().join(","));
        let regions = regions(layout.as_bytes(), 3)?;
        Some(regions.iter().map(|region| region.pages.start).collect::<Vec<_>>())
    };
    assert_eq!(starts(&[(1 << 40, 8192, 0), (1 << 30, 4096, 8192)]), Some(vec![0, 2]));
    assert_eq!(starts(&[(1 << 40, 8192, 0)]), None);
    assert_eq!(starts(&[(1 << 40, 8192, 0), (1 << 30, 4096, 4096)]), None);
    assert_eq!(starts(&[(1, 12288, 0)]), None);
    assert_eq!(starts(&[(!4095, 12288, 0)]), None);
    assert_eq!(starts(&[(4096, (1 << 44) + 12288, 0)]), None);
}
