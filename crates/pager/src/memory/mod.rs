//! One VM's memory, inside its VMM's process.
//!
//! A page is in one of three states:
//! - *backed*: absent, or mapped from a layer's file. `backing` says what it holds.
//! - *clean*: private but write-protected, and equal to the VM's last snapshot.
//! - *dirty*: private, and writable or in `unsaved`. The kernel's page tables are the only record of
//!   the writable ones.
//!
//! Every change to the VMM's page tables is made under `state`, after looking there for what the
//! page should hold now, so that an answer which arrives late can never install an old page.

mod capture;
mod faults;
mod read_ahead;
mod windows;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use forkyard_image::{Chunk, Page, offset_of};
use forkyard_sys::mapping::Mapper;
use forkyard_sys::pagemap::Pagemap;
use forkyard_sys::userfault::{Report, Userfault};
use parking_lot::Mutex;
use rangemap::RangeSet;
use read_ahead::ReadAhead;
use rustix::event::{EventfdFlags, eventfd};
use windows::{Plan, Windows};

use crate::error::{Alarm, Doing, Error};
use crate::image::Extents;
use crate::layer::{Layer, ProcessMemory};

pub struct Memory {
    pages: Page,
    process: Arc<ProcessMemory>,
    pagemap: Pagemap,
    userfault: Userfault,
    state: Mutex<State>,
    alarm: Alarm,
    /// Wakes the thread that answers faults, to end it.
    closing: OwnedFd,
}

struct State {
    mapper: Mapper,
    windows: Windows,
    /// In a shared window, this names no layer but the one that is mapped there.
    backing: Extents,
    /// The layers that are being copied from this VM, each with its pages that are still clean.
    copying: BTreeMap<Arc<Layer>, RangeSet<Page>>,
    /// Pages that may be write-protected though they are in no snapshot. The next capture has them.
    unsaved: RangeSet<Page>,
    /// The chunks that have faulted, until the run is ready.
    touched: Option<Vec<Chunk>>,
    read_ahead: ReadAhead,
}

impl State {
    /// Until the ranges are registered, the guest reads the file with no word to the pager. So
    /// either the guest is not running, or the layer holds all of them.
    fn map(&mut self, layer: &File, ranges: &[Range<Page>]) -> Result<(), Error> {
        self.mapper.map(layer, ranges).doing("map a layer into the VMM")?;
        ranges.iter().for_each(|range| self.windows.add(range.clone(), true));
        Ok(())
    }
}

impl Memory {
    /// Takes over the memory of the VMM behind `mapper`, which then reads as zeros.
    pub fn attach(mut mapper: Mapper, pages: Page, alarm: Alarm) -> Result<Arc<Self>, Error> {
        let pid = mapper.pid().doing("identify the VMM")?;
        let pagemap = Pagemap::of(pid).doing("open the VMM's page map")?;
        let file = File::open(format!("/proc/{pid}/mem")).doing("open the VMM's memory")?;
        // Its answer also shows that the pid was still its own when those were opened.
        let (address, userfault) = mapper.attach(pages).doing("take over the guest's memory")?;
        let memory = Arc::new(Self {
            pages,
            process: Arc::new(ProcessMemory { file, address }),
            pagemap,
            userfault,
            state: Mutex::new(State {
                mapper,
                windows: Windows::new(pages),
                backing: Extents::default(),
                copying: BTreeMap::new(),
                unsaved: RangeSet::new(),
                touched: Some(Vec::new()),
                read_ahead: ReadAhead::default(),
            }),
            alarm,
            closing: eventfd(0, EventfdFlags::CLOEXEC).doing("make an event descriptor")?,
        });
        memory.register(0..pages, Report::OnlyProtected)?;
        let (served, runtime) = (memory.clone(), tokio::runtime::Handle::current());
        std::thread::Builder::new()
            .name("faults".into())
            .spawn(move || served.answer_faults(&runtime))
            .doing("start a thread for page faults")?;
        Ok(memory)
    }

    /// Makes untouched memory read as `extents`. Nothing is read or copied yet.
    pub fn bind(&self, extents: &Extents, working_set: &[Chunk]) -> Result<(), Error> {
        let plan = Plan::of(extents, self.pages, &working_set.iter().copied().collect());
        let mut state = self.state.lock();
        state.backing = extents.clone();
        let mut by_layer = BTreeMap::<_, Vec<_>>::new();
        for (range, layer) in &plan.shared {
            by_layer.entry(layer).or_default().push(range.clone());
        }
        let spans: RangeSet<_> = plan.shared.iter().map(|(range, _)| range.clone()).collect();
        let spans = Vec::from_iter(spans);
        // The layer with the most extents is laid under all the others in a few long mappings.
        let mut by_layer = Vec::from_iter(by_layer);
        by_layer.sort_by_key(|(_, ranges)| Reverse(ranges.len()));
        for (number, (layer, ranges)) in by_layer.iter().enumerate() {
            state.map(&layer.read_only()?, if number == 0 { &spans } else { ranges })?;
        }
        spans.into_iter().try_for_each(|span| self.register(span, Report::File))?;
        for range in plan.copied {
            self.register(range.clone(), Report::Anonymous)?;
            state.windows.add(range, false);
        }
        Ok(())
    }

    pub fn backing(&self) -> Extents {
        self.state.lock().backing.clone()
    }

    /// Stops recording faults, and returns the chunks that have had one.
    pub fn take_touched(&self) -> Vec<Chunk> {
        self.state.lock().touched.take().unwrap_or_default()
    }

    /// Ends the thread that answers faults. The VMM ends when the last reference is dropped.
    pub fn close(&self) {
        _ = rustix::io::write(&self.closing, &1u64.to_ne_bytes());
    }

    fn register(&self, range: Range<Page>, report: Report) -> Result<(), Error> {
        self.userfault.register(self.addresses(range), report).doing("register guest memory")
    }

    fn addresses(&self, range: Range<Page>) -> Range<u64> {
        self.process.address + offset_of(range.start)..self.process.address + offset_of(range.end)
    }
}
