//! Takes pages away from a running guest: those that it has freed, and its private copies of pages
//! that a layer has too.
//!
//! A page leaves the VMM only under the lock of the fault handler's state, and only once no capture
//! has yet to copy it.

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use forkyard_snapshot_format::{Page, pieces};
use forkyard_sys::IoContext;
use forkyard_sys::mapping::{Mapper, REPORT_BYTES, reported_pages};
use forkyard_sys::userfault::Report;
use rangemap::RangeSet;
use tokio::net::UnixDatagram;
use tokio::task::spawn_blocking;

use super::MappedMemory;
use crate::error::Error;
use crate::image::Extents;
use crate::layer::Layer;
use crate::page_faults::State;
use crate::page_faults::mappings::Kind;

/// A smaller run of freed pages is not worth a mapping that saves its faults the trip to the pager.
const MIN_ZEROED_PAGES: usize = 64;

/// Faults are turned on for aligned blocks of this size, which bounds the number of mappings.
const BLOCK_PAGES: Page = 512;

/// Others wait while a VMM answers a request. Beyond a prompt answer each time, it may use one in
/// this many parts of the time, and this much at a stretch.
const PROMPT: Duration = Duration::from_millis(250);
const SLOW_ONE_IN: u32 = 10;
const LONGEST_DELAY: Duration = Duration::from_secs(60);

/// Answers the VMM's reports of freed pages, until the VMM or its memory has gone.
pub async fn serve_reports(memory: Weak<MappedMemory>, reports: OwnedFd) -> io::Result<()> {
    // A Unix datagram socket reads a `SEQPACKET` socket as well, and reads nothing at its end.
    let reports = UnixDatagram::from_std(reports.into())?;
    let mut report = [0; REPORT_BYTES];
    while reports.recv(&mut report).await? == REPORT_BYTES
        && let Some(memory) = memory.upgrade()
    {
        let failure = memory.faults.failure.clone();
        let freed = spawn_blocking(move || memory.free(reported_pages(report))).await?;
        freed.unwrap_or_else(|error| failure.raise(&error));
        reports.send(&[0]).await?;
    }
    Ok(())
}

impl MappedMemory {
    /// Makes `pages` zeros, and gives their memory back.
    fn free(&self, pages: Range<Page>) -> Result<(), Error> {
        if pages.is_empty() || pages.end > self.pages {
            return Err(Error::Misuse("the VMM reported pages that its guest does not have"));
        }
        pieces(pages, super::capture::PAGES_A_PIECE).try_for_each(|piece| {
            let mut state = self.faults.state.lock();
            state.forget(piece.clone());
            let is_zeros = state.mappings.split(piece.clone()).all(|(_, it)| it == Kind::Zeros);
            let ranges = std::slice::from_ref(&piece);
            if is_zeros || piece.len() < MIN_ZEROED_PAGES || state.mappings.is_full() {
                return self.ask(&state, "free guest memory", |mapper| mapper.drop_pages(ranges));
            }
            self.ask(&state, "free guest memory", |mapper| mapper.map_zeros(ranges))?;
            state.mappings.add(piece.clone(), Kind::Zeros);
            self.faults.register(piece, Report::OnlyProtected)
        })
    }

    /// Drops the clean private pages in `within`, which `base` must have. The guest
    /// cannot write one meanwhile, since that takes the state's lock.
    pub(super) fn drop_clean_pages(
        &self,
        within: Range<Page>,
        base: &Extents,
    ) -> Result<(), Error> {
        let state = &mut *self.faults.state.lock();
        let clean = self.pagemap.clean(self.process.address, within.clone());
        let mut clean = RangeSet::from_iter(clean.context("find the guest's clean pages")?);
        for not_in_base in
            [&state.uncaptured, &state.freed].into_iter().chain(state.copying.values())
        {
            not_in_base.overlapping(&within).for_each(|range| clean.remove(range.clone()));
        }
        self.drop_pages(state, Vec::from_iter(clean), base)
    }

    /// Drops the private pages in `within` that have been copied into `layer` and are still clean.
    pub(super) fn drop_copied_pages(
        &self,
        layer: &Arc<Layer>,
        within: Range<Page>,
    ) -> Result<(), Error> {
        let state = &mut *self.faults.state.lock();
        let private = self.pagemap.clean(self.process.address, within.clone());
        let private = RangeSet::from_iter(private.context("find the guest's clean pages")?);
        let Some(clean) = state.copying.get(layer) else { return Ok(()) };
        let overlaps = private.iter().flat_map(|range| {
            clean.overlapping(range).map(|run| run.start.max(range.start)..run.end.min(range.end))
        });
        let ranges = overlaps.collect();
        self.drop_pages(state, ranges, &Extents::from_iter([(within, layer.clone())]))
    }

    fn drop_pages(
        &self,
        state: &mut State,
        ranges: Vec<Range<Page>>,
        base: &Extents,
    ) -> Result<(), Error> {
        if ranges.is_empty() {
            return Ok(());
        }
        for range in &ranges {
            // The pages count as newly cold, even if they have come back with no fault of their own.
            state.cold.remove(range.clone());
            state.backing.remove(range.clone());
            for (extent, layer) in base.within(range.clone()) {
                self.report_missing_pages(state, &extent)?;
                state.backing.overlay([extent], layer);
            }
        }
        self.ask(state, "drop guest memory", |mapper| mapper.drop_pages(&ranges))
    }

    /// Makes sure that the kernel supplies no zeros by itself within `range`.
    fn report_missing_pages(&self, state: &mut State, range: &Range<Page>) -> Result<(), Error> {
        let blocks = match state.mappings.is_full() {
            true => 0..self.pages,
            false => {
                range.start - range.start % BLOCK_PAGES..range.end.next_multiple_of(BLOCK_PAGES)
            }
        };
        let zeros = state.mappings.split(blocks).filter(|(_, kind)| *kind == Kind::Zeros);
        let zeros = zeros.filter(|(part, _)| part.start < range.end && range.start < part.end);
        for (part, _) in zeros.collect::<Vec<_>>() {
            self.faults.register(part.clone(), Report::Anonymous)?;
            state.mappings.add(part, Kind::Copied);
        }
        Ok(())
    }

    /// Has the VMM change its memory, even if it is braked. The state must be locked, so that a VMM
    /// that was found halted under that lock stays so.
    pub(super) fn ask<T>(
        &self,
        _locked: &State,
        action: &'static str,
        request: impl FnOnce(&mut Mapper) -> io::Result<T>,
    ) -> Result<T, Error> {
        let began = Instant::now();
        let answer = self.brake.lifted(|| request(&mut self.mapper.lock())).and_then(|answer| {
            let mut in_debt_until = self.in_debt_until.lock();
            *in_debt_until =
                began.max(*in_debt_until) + began.elapsed().saturating_sub(PROMPT) * SLOW_ONE_IN;
            let is_prompt = *in_debt_until - began < LONGEST_DELAY * SLOW_ONE_IN;
            is_prompt
                .then_some(answer)
                .ok_or_else(|| io::Error::other("the VMM keeps answering slowly"))
        });
        // The VMM may yet carry out a request that timed out, when its pages are no longer guarded.
        answer.context(action).map_err(Error::from).inspect_err(|it| self.faults.failure.raise(it))
    }
}
