//! Answers one VM's page faults, and keeps the state of its pages. [`answer`] has the path of a
//! fault.
//!
//! A page is in one of three states:
//! - *backed*: absent, or mapped from a layer's file. `State::backing` says what it contains.
//! - *clean*: private but write-protected, and equal to the VM's last snapshot.
//! - *dirty*: private, and either writable or in `State::uncaptured`. The kernel's page tables are
//!   the only record of the writable ones.
//!
//! The fault thread, its fetches and the VM's captures share the state. Every change to the VMM's
//! page tables is made under its lock, after looking there for what the page should contain now, so
//! an answer that arrives late can never install an old page. A VMM that maps its own memory finds
//! its own dirty pages, and uses only the answers to faults.
//!
//! The state is in memory. If the pager crashes, the VMM ends too.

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
use crate::stats;

pub struct FaultHandler {
    /// The guest's memory, in order and with no page left out.
    regions: Vec<Region>,
    pub userfault: Userfault,
    served: Served,
    pub state: Mutex<State>,
    pub failure: FailureSignal,
    /// Wakes the thread that answers faults, to end it.
    closing: OwnedFd,
}

/// The kind of memory that a handler serves.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Served {
    /// A guest's memory, into which the pager maps layers.
    Mapped,
    /// A guest's memory, which its VMM has mapped by itself. A fault fills the whole chunk.
    External,
    /// An emulator's translated code. It is rewritten all the time, so it is not write-protected.
    Code,
}

/// Pages that are next to each other in the VMM, and the address of the first.
pub struct Region {
    pub pages: Range<Page>,
    pub address: u64,
}

pub struct State {
    pub mappings: Mappings,
    /// The layer behind each backed page. A page is copied in unless its layer is mapped there.
    pub backing: Extents,
    /// The layers that are being copied from this VM, each with its pages that are still clean.
    pub copying: BTreeMap<Arc<Layer>, RangeSet<Page>>,
    /// Pages that may be write-protected though they are in no snapshot. The next capture has them.
    pub uncaptured: RangeSet<Page>,
    /// Pages that the guest has freed, and that the VM's image may still have.
    pub freed: RangeSet<Page>,
    /// Pages that the guest has not touched since it was shrunk.
    pub cold: RangeSet<Page>,
    /// The chunks that have faulted, until the run is ready.
    touched: Option<Vec<Chunk>>,
    read_ahead: ReadAhead,
}

impl State {
    /// Makes `pages` read as zeros once the VMM has dropped them, and leaves them out of later
    /// snapshots. The captures that have yet to copy them do so first.
    pub fn forget(&mut self, pages: Range<Page>) {
        for (layer, clean) in self.copying.iter_mut().filter(|(_, clean)| clean.overlaps(&pages)) {
            // If the copy fails, the layer is lost but the VM is not.
            _ = layer.copy_range(pages.clone());
            clean.remove(pages.clone());
        }
        self.backing.remove(pages.clone());
        self.uncaptured.remove(pages.clone());
        stats::FREED_MEMORY.increment((pages.len() * PAGE_BYTES) as u64);
        self.freed.insert(pages);
    }

    /// Marks `pages` as cold, and returns how many backed pages were not yet.
    pub fn mark_cold(&mut self, pages: &RangeSet<Page>) -> usize {
        let warm = pages.iter().flat_map(|range| self.cold.gaps(range));
        let backed = warm.flat_map(|range| self.backing.within(range));
        let count = backed.map(|(range, _)| range.len()).sum();
        self.cold.extend(pages.iter().cloned());
        self.read_ahead = ReadAhead::default();
        count
    }
}

/// Ends the fault thread on drop. That thread owns the handler too, so it must be told when no VM
/// does: an attach can finish after its caller has given up, or after the VM was closed.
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
    /// Starts to answer the faults in `regions`.
    pub fn serve(
        regions: Vec<Region>,
        userfault: Userfault,
        (backing, served): (Extents, Served),
        failure: FailureSignal,
    ) -> Result<FaultThread, Error> {
        let state = Mutex::new(State {
            mappings: Mappings::new(regions.last().map_or(0, |last| last.pages.end)),
            backing,
            copying: BTreeMap::new(),
            uncaptured: RangeSet::new(),
            freed: RangeSet::new(),
            cold: RangeSet::new(),
            touched: Some(Vec::new()),
            read_ahead: ReadAhead::default(),
        });
        let closing = eventfd(0, EventfdFlags::CLOEXEC).context("make an event descriptor")?;
        let report =
            if served == Served::Mapped { Report::OnlyProtected } else { Report::Anonymous };
        let handler = Arc::new(Self { regions, userfault, served, state, failure, closing });
        handler
            .regions
            .iter()
            .try_for_each(|region| handler.register(region.pages.clone(), report))?;
        let for_thread = handler.clone();
        let runtime = tokio::runtime::Handle::current();
        std::thread::Builder::new()
            .name("faults".into())
            .spawn(move || for_thread.answer_faults(&runtime))
            .context("start a thread for page faults")?;
        Ok(FaultThread(handler))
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
        let addresses = self.addresses(range);
        Ok(self.userfault.register(addresses, report).context("register guest memory")?)
    }

    /// Returns the VMM's addresses for `range`, which must lie within one region.
    pub fn addresses(&self, range: Range<Page>) -> Range<u64> {
        let region = &self.regions[self.regions.partition_point(|it| it.pages.end <= range.start)];
        let address = |page| region.address + offset_of(page - region.pages.start);
        address(range.start)..address(range.end)
    }

    /// Returns the guest's pages that lie at `addresses`.
    fn pages_at(&self, addresses: Range<u64>) -> impl Iterator<Item = Range<Page>> {
        let within = move |region: &Region| {
            let page = |address: u64| {
                let nth = address.saturating_sub(region.address) / PAGE_BYTES as u64;
                region.pages.start + nth.min(region.pages.len() as u64) as Page
            };
            page(addresses.start)..page(addresses.end)
        };
        self.regions.iter().map(within).filter(|pages| !pages.is_empty())
    }

    fn page_at(&self, address: u64) -> Option<Page> {
        self.regions.iter().find_map(|region| {
            let nth = address.checked_sub(region.address)? / PAGE_BYTES as u64;
            region.pages.clone().nth(nth.try_into().ok()?)
        })
    }
}
