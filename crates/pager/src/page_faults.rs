//! One VM's memory, inside its VMM's process.
//!
//! A page is in one of three states:
//! - *backed*: absent, or mapped from a layer's file. `backing` says what it holds.
//! - *clean*: private but write-protected, and equal to the VM's last snapshot.
//! - *dirty*: private, and writable or in `uncaptured`. The kernel's page tables are the only record of
//!   the writable ones.
//!
//! Every change to the VMM's page tables is made under `state`, after looking there for what the
//! page should hold now, so that an answer which arrives late can never install an old page.
//!
//! That is memory which is [`MappedMemory`] as the pager says. An [`ExternalMemory`] VMM maps its own and finds
//! its own changes, and here has at most its faults answered.

mod answer;
pub mod mappings;
mod read_ahead;

use std::collections::BTreeMap;
use std::ops::{Deref, Range};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use forkyard_snapshot_format::{Chunk, PAGE_BYTES, Page, offset_of};
use forkyard_sys::IoContext;
use forkyard_sys::userfault::{Report, Userfault};
use mappings::Mappings;
use parking_lot::Mutex;
use rangemap::RangeSet;
use read_ahead::ReadAhead;
use rustix::event::{EventfdFlags, eventfd};

use crate::error::Error;
use crate::failure::FailureSignal;
use crate::image::Extents;
use crate::layer::Layer;

pub struct FaultHandler {
    /// In order, and with no page left out.
    regions: Vec<Region>,
    pub userfault: Userfault,
    /// The VMM has mapped none of the layers, so a fault brings in its page's neighbours too.
    copies_chunks: bool,
    pub state: Mutex<State>,
    pub failure: FailureSignal,
    /// Wakes the thread that answers faults, to end it.
    closing: OwnedFd,
}

/// Pages that are next to each other in the VMM, and where the first is.
pub struct Region {
    pub pages: Range<Page>,
    pub address: u64,
}

pub struct State {
    pub mappings: Mappings,
    /// In a shared window, this names no layer but the one that is mapped there.
    pub backing: Extents,
    /// The layers that are being copied from this VM, each with its pages that are still clean.
    pub copying: BTreeMap<Arc<Layer>, RangeSet<Page>>,
    /// Pages that may be write-protected though they are in no snapshot. The next capture has them.
    pub uncaptured: RangeSet<Page>,
    /// The chunks that have faulted, until the run is ready.
    touched: Option<Vec<Chunk>>,
    read_ahead: ReadAhead,
}

/// The thread that answers faults holds the memory too, so it must be told when no VM does: an
/// attach can finish after its caller has given up, or after the VM was closed.
pub struct FaultThread(Arc<FaultHandler>);

impl Deref for FaultThread {
    type Target = Arc<FaultHandler>;

    fn deref(&self) -> &Arc<FaultHandler> {
        &self.0
    }
}

impl Drop for FaultThread {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl FaultHandler {
    /// Starts to answer the faults that `report` names.
    pub fn serve(
        regions: Vec<Region>,
        userfault: Userfault,
        (backing, report): (Extents, Report),
        failure: FailureSignal,
    ) -> Result<FaultThread, Error> {
        let state = Mutex::new(State {
            mappings: Mappings::new(regions.last().map_or(0, |last| last.pages.end)),
            backing,
            copying: BTreeMap::new(),
            uncaptured: RangeSet::new(),
            touched: Some(Vec::new()),
            read_ahead: ReadAhead::default(),
        });
        let closing = eventfd(0, EventfdFlags::CLOEXEC).context("make an event descriptor")?;
        let copies_chunks = report == Report::Anonymous;
        let memory = Arc::new(Self { regions, userfault, copies_chunks, state, failure, closing });
        memory
            .regions
            .iter()
            .try_for_each(|region| memory.register(region.pages.clone(), report))?;
        let (served, runtime) = (memory.clone(), tokio::runtime::Handle::current());
        std::thread::Builder::new()
            .name("faults".into())
            .spawn(move || served.answer_faults(&runtime))
            .context("start a thread for page faults")?;
        Ok(FaultThread(memory))
    }

    pub fn backing(&self) -> Extents {
        self.state.lock().backing.clone()
    }

    /// Stops recording faults, and returns the chunks that have had one.
    pub fn take_touched(&self) -> Vec<Chunk> {
        self.state.lock().touched.take().unwrap_or_default()
    }

    /// Ends the thread that answers faults.
    pub fn close(&self) {
        _ = rustix::io::write(&self.closing, &1u64.to_ne_bytes());
    }

    pub fn register(&self, range: Range<Page>, report: Report) -> Result<(), Error> {
        Ok(self
            .userfault
            .register(self.addresses(range), report)
            .context("register guest memory")?)
    }

    /// `range` lies within one region.
    pub fn addresses(&self, range: Range<Page>) -> Range<u64> {
        let region = &self.regions[self.regions.partition_point(|it| it.pages.end <= range.start)];
        let address = |page| region.address + offset_of(page - region.pages.start);
        address(range.start)..address(range.end)
    }

    fn page_at(&self, address: u64) -> Option<Page> {
        self.regions.iter().find_map(|region| {
            let nth = address.checked_sub(region.address)? / PAGE_BYTES as u64;
            region.pages.clone().nth(nth.try_into().ok()?)
        })
    }
}
