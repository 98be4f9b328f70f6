//! The code that an emulator has translated for its guest, which is most of an idle sandbox's memory
//! under emulation. A shrink moves it into a layer, and it comes back as the guest's pages do.
//!
//! The code is in no snapshot, and no device reads or writes it. So the VMM need not be halted, and
//! the fault handler's backing is the only record of where it is.

use std::fs::File;
use std::sync::Arc;

use forkyard_snapshot_format::Page;
use forkyard_sys::IoContext;

use super::MappedMemory;
use crate::error::Error;
use crate::image::{Extents, Image};
use crate::layer::{Layer, ProcessMemory};
use crate::page_faults::{FaultHandler, FaultThread, Region, Served};
use crate::snapshots::LocalSnapshots;

pub struct TranslatedCode {
    pub faults: FaultThread,
    pages: Page,
    process: Arc<ProcessMemory>,
}

impl MappedMemory {
    pub(super) fn drop_translated_code(&self, snapshots: &LocalSnapshots) -> Result<(), Error> {
        let code = match self.code.get() {
            Some(code) => code,
            None => {
                let code = self.attach_code(snapshots)?;
                self.code.get_or_init(|| code)
            }
        };
        let Some(TranslatedCode { faults, pages, process }) = code else { return Ok(()) };
        // While this is locked, the emulator can neither add a page nor write a protected one.
        let mut state = faults.state.lock();
        let action = "find the emulator's code";
        let private = self.pagemap.private(process.address, 0..*pages).context(action)?;
        for range in &private {
            faults.userfault.protect(faults.addresses(range.clone())).context(action)?;
        }
        let layer =
            Layer::memory(*pages)?.capturing(process.clone(), private.iter().cloned().collect());
        layer.copy_all()?;
        state.backing.overlay(private.iter().cloned(), &Arc::new(layer));
        snapshots.track_image(Image { memory: state.backing.clone(), disk: Extents::default() });
        let guest = self.faults.state.lock();
        self.ask(&guest, "drop the emulator's code", |mapper| mapper.drop_code(&private))
    }

    /// Returns `None` if the VMM is no emulator.
    fn attach_code(&self, snapshots: &LocalSnapshots) -> Result<Option<TranslatedCode>, Error> {
        let file = File::try_clone(&self.process.file).context("open the VMM's memory")?;
        let guest = self.faults.state.lock();
        let found = self.ask(&guest, "find the emulator's code", |mapper| mapper.attach_code())?;
        drop(guest);
        let Some((address, pages, userfault)) = found else { return Ok(None) };
        let regions = vec![Region { pages: 0..pages, address }];
        let empty = (Extents::default(), Served::Code);
        let faults = FaultHandler::serve(regions, userfault, empty, self.faults.failure.clone())?;
        snapshots.track_fault_handler(&faults);
        Ok(Some(TranslatedCode { faults, pages, process: ProcessMemory { file, address }.into() }))
    }
}
