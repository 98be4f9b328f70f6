//! Where a page fault is answered.
//!
//! Each VM has one thread, which answers the faults whose pages are on the host. A fault that needs
//! the store or a lender becomes a task, so the VM's other processors and devices do not wait
//! behind it.

use std::sync::Arc;
use std::time::Instant;

use forkyard_snapshot_format::{Chunk, PAGE_BYTES, Page};
use forkyard_sys::IoContext;
use forkyard_sys::userfault::{Access, Fault};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use tokio::runtime::Handle;

use super::{FaultHandler, State};
use crate::error::Error;
use crate::layer::{Layer, LockedChunk};
use crate::stats;
use crate::working_set::MAX_WORKING_SET;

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
            for fault in self.userfault.faults().context("read page faults")? {
                let began = (sample_counter.next() == Some(0)).then(Instant::now);
                // The fault stays unanswered, and the worker ends the run. Others are still
                // answered, so that the VMM does not hang in the meantime.
                if let Err(error) = self.answer(fault, began, runtime) {
                    self.failure.raise(&error);
                }
            }
        }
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
        match self.install(&state, page, fault.access)? {
            None => answered(&stats::HOST_FAULTS),
            Some(layer) => {
                stats::STORE_FAULTS.count.increment(1);
                let ahead = state.read_ahead.after_miss(page);
                let ahead = state.backing.chunks(ahead).remove(&layer).unwrap_or_default();
                let ahead = ahead.into_keys().collect();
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
        ahead: Vec<Chunk>,
    ) {
        let demanded = async {
            let started = Instant::now();
            let is_lent = layer.stored().is_none();
            let mut lacking = Some(layer.clone());
            while let Some(layer) = lacking {
                layer.fetch(&[Chunk::of(page)]).await?;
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

    /// Gives the guest `page` and wakes it, or else returns the layer that must fetch it first.
    fn install(
        &self,
        state: &State,
        page: Page,
        access: Access,
    ) -> Result<Option<Arc<Layer>>, Error> {
        let chunk = Chunk::of(page);
        let copy = |contents: Option<&[u8]>| {
            let contents =
                contents.and_then(|bytes| bytes.first_chunk()).unwrap_or(&[0; PAGE_BYTES]);
            // Protection is what tells a copy that was only read from one that has been written.
            let address = self.addresses(page..page + 1).start;
            self.userfault.copy(address, contents, access == Access::Read).context("copy in a page")
        };
        match state.backing.get(page) {
            None => copy(None)?,
            Some(layer) => {
                let installed = layer.with_chunk(chunk, |locked| {
                    if locked.mask.has(page) && state.mappings.is_shared(page) {
                        return self.share(state, layer, chunk, &locked);
                    }
                    let pages = locked.read(chunk.mask(&(page..page + 1)))?;
                    copy(pages.runs(pages.mask()).next().map(|(_, bytes)| bytes))?;
                    if self.copies_chunks {
                        self.copy_rest(state, layer, chunk, &locked)
                    } else {
                        Ok(())
                    }
                })?;
                if installed.is_none() {
                    return Ok(Some(layer.clone()));
                }
            }
        }
        self.userfault.wake(self.addresses(page..page + 1)).context("wake the guest")?;
        Ok(None)
    }

    /// Copies in the rest of a chunk, write-protected. KVM waits for a missing page by writing to
    /// it, even if its guest only reads. So without this, all that a guest had read would be in its
    /// next capture.
    fn copy_rest(
        &self,
        state: &State,
        layer: &Arc<Layer>,
        chunk: Chunk,
        locked: &LockedChunk,
    ) -> Result<(), Error> {
        let pages = locked.read(locked.mask)?;
        for (backed, _) in state.backing.within(chunk.pages()).filter(|(_, it)| *it == layer) {
            for (first, bytes) in pages.runs(chunk.mask(&backed)) {
                for (page, contents) in (first..).zip(bytes.as_chunks().0) {
                    let address = self.addresses(page..page + 1).start;
                    self.userfault.copy(address, contents, true).context("copy in a page")?;
                }
            }
        }
        Ok(())
    }

    /// Maps what the host has of these chunks ahead of any fault. It copies nothing.
    pub fn premap(&self, chunks: impl IntoIterator<Item = Chunk>) -> Result<(), Error> {
        for chunk in chunks {
            let state = self.state.lock();
            for layer in state.backing.chunks(chunk.pages()).into_keys() {
                layer.with_chunk(chunk, |locked| self.share(&state, layer, chunk, &locked))?;
            }
        }
        Ok(())
    }

    /// Maps every page of `chunk` that comes from `layer` and lies in a shared mapping.
    fn share(
        &self,
        state: &State,
        layer: &Arc<Layer>,
        chunk: Chunk,
        locked: &LockedChunk,
    ) -> Result<(), Error> {
        let backed = state.backing.within(chunk.pages()).filter(|(_, other)| *other == layer);
        let mappings = backed.flat_map(|(range, _)| state.mappings.split(range));
        for (mapping, _) in mappings.filter(|(_, shared)| *shared) {
            for run in chunk.runs(locked.mask & chunk.mask(&mapping)) {
                self.userfault.share(self.addresses(run)).context("map a shared page")?;
            }
        }
        Ok(())
    }
}
