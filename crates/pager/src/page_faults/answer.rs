//! Where a page fault is answered.
//!
//! Each VM has one thread, which answers the faults whose pages are on the host. A fault that needs
//! the store or a lender becomes a task, so the VM's other processors and devices do not wait
//! behind it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use forkyard_snapshot_format::{Chunk, Mask, PAGE_BYTES, Page};
use forkyard_sys::IoContext;
use forkyard_sys::userfault::{Access, Events, Fault};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use tokio::runtime::Handle;

use super::mappings::Kind;
use super::{FaultHandler, Served, State};
use crate::error::Error;
use crate::layer::{Layer, LockedChunk};
use crate::stats;
use crate::working_set::MAX_WORKING_SET;

enum Installed {
    FromMemory,
    FromSpill,
    /// This layer must fetch the page first.
    Lacking(Arc<Layer>),
}

impl FaultHandler {
    pub(super) fn answer_faults(self: Arc<Self>, runtime: &Handle) {
        if let Err(error) = self.listen(runtime) {
            self.failure.raise(&error);
        }
    }

    fn listen(self: &Arc<Self>, runtime: &Handle) -> Result<(), Error> {
        let mut sample_counter = (0..stats::TIME_ONE_FAULT_IN).cycle();
        loop {
            let mut ready = [
                PollFd::new(&self.userfault, PollFlags::IN),
                PollFd::new(&self.closing, PollFlags::IN),
            ];
            retry_on_intr(|| poll(&mut ready, None)).context("wait for page faults")?;
            if !ready[1].revents().is_empty() {
                return Ok(());
            }
            for fault in self.take_faults()? {
                let began = (sample_counter.next() == Some(0)).then(Instant::now);
                // The fault stays unanswered, and the worker ends the run. Others are still
                // answered, so that the VMM does not hang in the meantime.
                if let Err(error) = self.answer(fault, began, runtime) {
                    self.failure.raise(&error);
                }
            }
        }
    }

    /// Reads the waiting faults, and forgets the pages that the VMM is removing. A removal goes
    /// ahead as soon as it is read, so without the lock a capture or an answer could come between.
    fn take_faults(&self) -> Result<Vec<Fault>, Error> {
        let mut state = self.state.lock();
        let Events { faults, removals } = self.userfault.events().context("read page faults")?;
        let removed = removals.into_iter().flat_map(|addresses| self.pages_at(addresses));
        removed.for_each(|pages| state.forget(pages));
        Ok(faults)
    }

    /// Answers one fault, or starts the task that will. The fault is timed if `began` is set.
    fn answer(
        self: &Arc<Self>,
        fault: Fault,
        began: Option<Instant>,
        runtime: &Handle,
    ) -> Result<(), Error> {
        let answered = |faults: &stats::Faults| {
            faults.count.increment(1);
            if let Some(began) = began {
                faults.seconds.record(began.elapsed());
            }
        };
        let page = (self.page_at(fault.address))
            .ok_or(Error::Misuse("a fault lies outside the guest's memory"))?;
        let mut state = self.state.lock();
        if fault.access == Access::Protected {
            return self.allow_write(&mut state, page).map(|()| answered(&stats::PROTECTED_FAULTS));
        }
        if let Some(touched) = &mut state.touched
            && touched.len() < MAX_WORKING_SET * 16
        {
            touched.push(Chunk::of(page));
        }
        state.cold.remove(Chunk::of(page).pages());
        match self.install(&state, page, fault.access)? {
            Installed::FromMemory => answered(&stats::HOST_FAULTS),
            Installed::FromSpill => answered(&stats::SPILL_FAULTS),
            Installed::Lacking(layer) => {
                stats::STORE_FAULTS.count.increment(1);
                let ahead = state.read_ahead.after_miss(page);
                let ahead = state.backing.chunks(ahead).remove(&layer).unwrap_or_default();
                runtime.spawn(self.clone().fetch(layer, page, fault.access, ahead));
            }
        }
        Ok(())
    }

    /// Answers a write to a page that is write-protected.
    fn allow_write(&self, state: &mut State, page: Page) -> Result<(), Error> {
        for (layer, clean) in state.copying.iter_mut().filter(|(_, clean)| clean.contains(&page)) {
            layer.copy_before_write(Chunk::of(page));
            clean.remove(page..page + 1);
        }
        let addresses = self.addresses(page..page + 1);
        Ok(self.userfault.unprotect(addresses).context("let the guest write")?)
    }

    async fn fetch(
        self: Arc<Self>,
        layer: Arc<Layer>,
        page: Page,
        access: Access,
        ahead: BTreeMap<Chunk, Mask>,
    ) {
        let demanded = async {
            let started = Instant::now();
            let is_lent = layer.stored().is_none();
            let mut lacking = Installed::Lacking(layer.clone());
            while let Installed::Lacking(layer) = lacking {
                layer.fetch(&Chunk::covering(page..page + 1).collect()).await?;
                lacking =
                    tokio::task::block_in_place(|| self.install(&self.state.lock(), page, access))?;
            }
            tracing::debug!(page, layer = layer.serial(), took = ?started.elapsed(), "fetched");
            stats::fetched(is_lent, started.elapsed());
            Ok(())
        };
        let demanded = async { demanded.await.unwrap_or_else(|error| self.failure.raise(&error)) };
        // A page that cannot be read ahead fails the run only if the guest comes to need it.
        let work = futures::future::join(demanded, layer.fetch(&ahead));
        tokio::select! {
            _ = work => {}
            _ = self.failure.raised() => {}
        }
    }

    /// Gives the guest `page` and wakes it, unless the page must be fetched first.
    fn install(&self, state: &State, page: Page, access: Access) -> Result<Installed, Error> {
        let chunk = Chunk::of(page);
        let wanted = chunk.mask(&(page..page + 1));
        // Protection is what tells a copy that was only read from one that has been written.
        let protects = self.served != Served::Code;
        let protected = protects && access == Access::Read;
        let mut installed = Installed::FromMemory;
        match state.backing.get(page) {
            None if self.served == Served::External => self.zero(state, chunk)?,
            None => self.copy(page, None, protected)?,
            Some(layer) => {
                let found = layer.with_chunk(chunk, wanted, |mut locked| {
                    let is_spilled = locked.spilled().has(page);
                    let (mapped, copied) = backed_by(state, layer, chunk);
                    if is_spilled {
                        installed = Installed::FromSpill;
                        locked.restore(mapped)?;
                    }
                    if (locked.resident() & mapped).has(page) {
                        return self.share(state, chunk, locked.resident() & mapped);
                    }
                    // One read of a spilled chunk serves all its pages. And KVM waits for a missing
                    // page by writing to it, even if its guest only reads: without the rest of the
                    // chunk, all that such a guest had read would be in its next capture.
                    let rest = if is_spilled || self.served != Served::Mapped {
                        copied
                    } else {
                        Mask::NONE
                    };
                    let pages = locked.read(wanted | rest)?;
                    self.copy(page, pages.page(page), protected)?;
                    let mut rest = chunk.runs(pages.mask().without(wanted)).flatten();
                    rest.try_for_each(|other| self.copy(other, pages.page(other), protects))
                })?;
                if found.is_none() {
                    return Ok(Installed::Lacking(layer.clone()));
                }
            }
        }
        self.userfault.wake(self.addresses(page..page + 1)).context("wake the guest")?;
        Ok(installed)
    }

    /// Maps zeros wherever `chunk` has no layer, for a VMM that finds its own dirty pages. Such a
    /// VMM reads the freed ones too at a capture, and copies would take their memory again.
    fn zero(&self, state: &State, chunk: Chunk) -> Result<(), Error> {
        let backed = state.backing.within(chunk.pages());
        let unbacked = |rest: Mask, (pages, _)| rest.without(chunk.mask(&pages));
        for run in chunk.runs(backed.fold(chunk.mask(&chunk.pages()), unbacked)) {
            self.userfault.zero(self.addresses(run)).context("map zeros")?;
        }
        Ok(())
    }

    /// Gives the guest a private page, of zeros if it has no `contents`.
    fn copy(&self, page: Page, contents: Option<&[u8]>, protected: bool) -> Result<(), Error> {
        let contents = contents.and_then(|bytes| bytes.first_chunk()).unwrap_or(&[0; PAGE_BYTES]);
        let address = self.addresses(page..page + 1).start;
        Ok(self.userfault.copy(address, contents, protected).context("copy in a page")?)
    }

    /// Maps what the host has in memory of these chunks ahead of any fault. It copies nothing.
    pub fn premap(&self, chunks: impl IntoIterator<Item = Chunk>) -> Result<(), Error> {
        for chunk in chunks {
            let state = self.state.lock();
            for layer in state.backing.chunks(chunk.pages()).into_keys() {
                let (mapped, _) = backed_by(&state, layer, chunk);
                let share =
                    |locked: LockedChunk| self.share(&state, chunk, locked.resident() & mapped);
                layer.with_chunk(chunk, Mask::NONE, share)?;
            }
        }
        Ok(())
    }

    /// Maps `pages` from the files that are mapped where they lie.
    fn share(&self, state: &State, chunk: Chunk, pages: Mask) -> Result<(), Error> {
        for (run, _) in chunk.runs(pages).flat_map(|run| state.mappings.split(run)) {
            self.userfault.share(self.addresses(run)).context("map a shared page")?;
        }
        Ok(())
    }
}

/// The pages of `chunk` that come from `layer`: those where its file is mapped, and the others.
fn backed_by(state: &State, layer: &Arc<Layer>, chunk: Chunk) -> (Mask, Mask) {
    let mut mapped = Mask::NONE;
    let mut copied = Mask::NONE;
    let backed = state.backing.within(chunk.pages()).filter(|(_, other)| *other == layer);
    for (pages, kind) in backed.flat_map(|(range, _)| state.mappings.split(range)) {
        match kind == Kind::Layer(layer.serial()) {
            true => mapped |= chunk.mask(&pages),
            false => copied |= chunk.mask(&pages),
        }
    }
    (mapped, copied)
}
