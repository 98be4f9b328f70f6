//! Guest memory under QEMU. The preload library's thread in the VMM maps layers as the pager says,
//! which is what lets VMs share their pages.

mod capture;
mod plan;
mod release;
mod translated;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use forkyard_snapshot_format::{Chunk, Page};
use forkyard_sys::IoContext;
use forkyard_sys::mapping::{Listener, Mapper};
use forkyard_sys::pagemap::Pagemap;
use forkyard_sys::userfault::Report;
use parking_lot::Mutex;
use plan::Plan;
use rangemap::RangeSet;
use tokio::task::spawn_blocking;
use translated::TranslatedCode;

use super::{Backing, Binding, Capture, GuestMemory};
use crate::brake::Brake;
use crate::error::Error;
use crate::failure::FailureSignal;
use crate::image::{Extents, PendingRead};
use crate::layer::ProcessMemory;
use crate::page_faults::mappings::Kind;
use crate::page_faults::{FaultHandler, FaultThread, Region, Served, State};
use crate::snapshots::LocalSnapshots;

/// The VMM ends when this is dropped.
pub struct MappedMemory {
    pub faults: FaultThread,
    pages: Page,
    process: Arc<ProcessMemory>,
    pagemap: Pagemap,
    mapper: Mutex<Mapper>,
    /// When the VMM will have made up for the time that its slow answers have cost.
    in_debt_until: Mutex<Instant>,
    /// Whether the VMM can drop pages. It cannot if a worker of the first release launched it.
    drops_pages: bool,
    brake: Arc<Brake>,
    /// This is looked for at the first shrink.
    code: OnceLock<Option<TranslatedCode>>,
}

#[tonic::async_trait]
impl GuestMemory for MappedMemory {
    async fn bind(self: Arc<Self>, binding: Binding) -> Result<(), Error> {
        let Binding { image, working_set, prefetch, .. } = binding;
        let faults = Arc::clone(&self.faults);
        let map = move || self.map_extents(&image.memory, &working_set).map(|()| working_set);
        let working_set = spawn_blocking(map).await??;
        tokio::spawn(async move {
            // Whatever fails here fails again in a fault, if the guest needs it.
            _ = prefetch.await;
            spawn_blocking(move || faults.premap(working_set));
        });
        Ok(())
    }

    fn fault_handler(&self) -> Option<&Arc<FaultHandler>> {
        Some(&self.faults)
    }

    fn read_file(&self, _: Range<Page>) -> Result<PendingRead, Error> {
        Err(Error::Misuse("the VM is not external"))
    }

    fn captures_may_overlap(&self) -> bool {
        true
    }

    async fn write_protect(self: Arc<Self>) -> Result<(), Error> {
        spawn_blocking(move || self.write_protect_dirty()).await?
    }

    fn take_capture(&self) -> Result<Capture, Error> {
        self.capture_dirty(&mut self.faults.state.lock(), &std::iter::once(0..self.pages).collect())
    }

    fn copy(&self, capture: &Capture, frees_all: &dyn Fn() -> bool) -> Result<(), Error> {
        self.copy_and_remap(capture, frees_all)
    }

    fn can_shrink(&self) -> bool {
        self.drops_pages
    }

    fn write_back(&self, within: &RangeSet<Page>) -> Result<Option<Capture>, Error> {
        self.capture_running(within)
    }

    fn drop_clean(&self, within: Range<Page>, base: &Extents) -> Result<(), Error> {
        self.drop_clean_pages(within, base)
    }

    fn drop_code(&self, snapshots: &LocalSnapshots) -> Result<Extents, Error> {
        self.drop_translated_code(snapshots)?;
        let code = self.code.get().and_then(Option::as_ref);
        Ok(code.map(|code| code.faults.backing()).unwrap_or_default())
    }

    fn mark_cold(&self, pages: &RangeSet<Page>) -> usize {
        self.faults.state.lock().mark_cold(pages)
    }

    fn backing(&self) -> Backing {
        let state = self.faults.state.lock();
        let mut backing = Backing { extents: state.backing.clone(), cold: state.cold.clone() };
        drop(state);
        // A guest's write copies a page with no trip to the pager, so only its page tables tell.
        let end = backing.extents.iter().last().map_or(0, |(range, _)| range.end);
        let private = self.pagemap.private(self.process.address, 0..end).unwrap_or_default();
        private.into_iter().for_each(|range| backing.extents.remove(range));
        backing
    }
}

impl MappedMemory {
    /// Takes over the memory of the VMM that connects to `listener`, which then reads as zeros.
    pub fn attach(
        listener: &Listener,
        pages: Page,
        brake: Arc<Brake>,
        failure: FailureSignal,
    ) -> Result<Arc<Self>, Error> {
        let mut mapper = listener.accept().context("meet the VMM")?;
        let pid = mapper.pid().context("identify the VMM")?;
        let pagemap = Pagemap::of(pid).context("open the VMM's page map")?;
        let file = File::open(format!("/proc/{pid}/mem")).context("open the VMM's memory")?;
        // The VMM's answer also shows that the pid was still its own when those files were opened.
        let (address, userfault) = mapper.attach(pages).context("take over the guest's memory")?;
        let reports = mapper.ask_for_reports().context("ask the VMM for freed pages")?;
        let regions = vec![Region { pages: 0..pages, address }];
        let zeros = (Extents::default(), Served::Mapped);
        let memory = Arc::new(Self {
            faults: FaultHandler::serve(regions, userfault, zeros, failure)?,
            pages,
            process: Arc::new(ProcessMemory { file, address }),
            pagemap,
            mapper: Mutex::new(mapper),
            in_debt_until: Instant::now().into(),
            drops_pages: reports.is_some(),
            brake,
            code: OnceLock::new(),
        });
        if let Some(reports) = reports {
            tokio::spawn(release::serve_reports(Arc::downgrade(&memory), reports));
        }
        Ok(memory)
    }

    /// Makes untouched memory read as `extents`. Nothing is read or copied yet.
    fn map_extents(&self, extents: &Extents, working_set: &[Chunk]) -> Result<(), Error> {
        let plan = Plan::of(extents, self.pages, &working_set.iter().copied().collect());
        let mut state = self.faults.state.lock();
        state.backing = extents.clone();
        let mut by_layer = BTreeMap::<_, Vec<_>>::new();
        for (range, layer) in &plan.shared {
            by_layer.entry(layer).or_default().push(range.clone());
        }
        let spans: RangeSet<_> = plan.shared.iter().map(|(range, _)| range.clone()).collect();
        let spans = Vec::from_iter(spans);
        // To save mappings, the layer with the most extents is mapped first, over each whole span.
        // The other layers' extents are then mapped on top of it.
        let mut by_layer = Vec::from_iter(by_layer);
        by_layer.sort_by_key(|(_, ranges)| Reverse(ranges.len()));
        for (number, (layer, ranges)) in by_layer.iter().enumerate() {
            let ranges = if number == 0 { &spans } else { ranges };
            self.map(&mut state, &layer.read_only()?, layer.serial(), ranges)?;
        }
        spans.into_iter().try_for_each(|span| self.faults.register(span, Report::File))?;
        for range in plan.copied {
            self.faults.register(range.clone(), Report::Anonymous)?;
            state.mappings.add(range, Kind::Copied);
        }
        Ok(())
    }

    /// Maps `ranges` of a layer's file into the VMM. Until they are registered, the guest reads the
    /// file without a fault. So either the guest must not be running, or all of them must be pinned
    /// in the layer.
    fn map(
        &self,
        state: &mut State,
        file: &File,
        serial: u64,
        ranges: &[Range<Page>],
    ) -> Result<(), Error> {
        self.ask(state, "map a layer into the VMM", |mapper| mapper.map(file, ranges))?;
        ranges.iter().for_each(|range| state.mappings.add(range.clone(), Kind::Layer(serial)));
        Ok(())
    }
}
