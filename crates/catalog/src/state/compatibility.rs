//! Decides which workers can restore a snapshot's memory, and what a capture on a worker will need.
//!
//! There are two ways to match. A worker restores whatever has its own kind, which is all that
//! format level 1 knows. From level 2, a snapshot also records its [`Needs`] and a worker its
//! [`Capabilities`](forkyard_model::Capabilities), and any worker that meets those needs will do.
//! Nothing here reads the level: below level 2 no offer has capabilities, so the first way is the
//! only one.

use std::sync::Arc;

use forkyard_model::{Compat, Contents, Incompatibility, Needs, VirtualHardware};

use crate::{Offer, Sandbox, Snapshot};

/// The first format level at which an offer may have capabilities.
pub const HARDWARE_LEVEL: u32 = 2;

impl Offer {
    pub fn restores(&self, saved: &Compat) -> bool {
        saved.is_same_kind(&self.compat) || matches!(self.compare(saved), Some(None))
    }

    /// Why this worker cannot restore that memory, if there is more to say than that its kind
    /// differs.
    pub(crate) fn shortfall<'a>(&self, saved: &'a Compat) -> Option<Incompatibility<'a>> {
        self.compare(saved).flatten()
    }

    /// Compares a snapshot's needs with this worker's capabilities. The outer `None` means that
    /// they cannot be compared, and the inner `None` that the worker meets the needs.
    fn compare<'a>(&self, saved: &'a Compat) -> Option<Option<Incompatibility<'a>>> {
        let (capabilities, needs) = self.capabilities.as_ref().zip(saved.needs.as_ref())?;
        let is_alike = saved.vmm == self.compat.vmm && saved.accelerator == self.compat.accelerator;
        is_alike.then(|| capabilities.shortfall(needs, saved.accelerator))
    }

    /// The hardware that this worker is told to build for a guest. For a guest of its own kind it
    /// is told nothing, and builds exactly what it would at level 1.
    pub(crate) fn hardware_for(&self, guest: &Compat) -> Option<Arc<VirtualHardware>> {
        let needs = guest.needs.as_ref().filter(|_| !guest.is_same_kind(&self.compat))?;
        Some(needs.hardware.clone())
    }

    /// What a capture needs of a sandbox's run on this worker, which started from `ancestor`. The
    /// run's VMM can outlive an upgrade of the worker, so the answer may describe the worker as it
    /// was before.
    pub(crate) fn running(&self, sandbox: &Sandbox, ancestor: &Snapshot) -> Compat {
        let has_booted = sandbox.contents_of(ancestor) == Contents::DiskOnly;
        match sandbox.started_under.as_deref().filter(|(epoch, _)| *epoch == sandbox.epoch) {
            Some((_, then)) if has_booted || then.needs.is_some() => then.clone(),
            Some(_) => ancestor.compat.clone(),
            None if has_booted => self.booted(),
            None => self.restored(&ancestor.compat),
        }
    }

    /// What a capture needs of a guest that boots on this worker.
    pub(crate) fn booted(&self) -> Compat {
        match &self.capabilities {
            Some(capabilities) => self.needing(capabilities.capture_of(&capabilities.boots)),
            None => self.compat.clone(),
        }
    }

    /// What a capture needs of a guest that this worker restored from `saved`. The hardware is the
    /// same, but the state is now this worker's VMM's.
    fn restored(&self, saved: &Compat) -> Compat {
        match self.capabilities.as_ref().zip(saved.needs.as_ref()) {
            Some((capabilities, needs)) if !saved.is_same_kind(&self.compat) => {
                self.needing(capabilities.capture_of(&needs.hardware))
            }
            _ => self.describe(saved).unwrap_or_else(|| saved.clone()),
        }
    }

    /// Adds the needs to `saved`, if `saved` lacks them and is of this worker's kind.
    pub(crate) fn describe(&self, saved: &Compat) -> Option<Compat> {
        let capabilities = self.capabilities.as_ref().filter(|_| *saved == self.compat)?;
        Some(Compat {
            needs: Some(capabilities.capture_of(&capabilities.unrecorded)),
            ..saved.clone()
        })
    }

    /// A `Compat` that matches by `needs` alone. Its version and `cpu_class` are only for people to
    /// read, and no worker's kind has such a `cpu_class`.
    fn needing(&self, needs: Needs) -> Compat {
        let VirtualHardware { revision, cpu, .. } = &*needs.hardware;
        Compat {
            vmm: self.compat.vmm.clone(),
            vmm_version: format!("{}-r{revision}", needs.saved_by.vmm),
            accelerator: self.compat.accelerator,
            cpu_class: format!("{} family {} model {}", cpu.vendor, cpu.family, cpu.model),
            needs: Some(needs),
        }
    }

    /// Whether this worker can restore a build of a template, and would give a new build the same
    /// hardware.
    pub(crate) fn would_build(&self, build: &Snapshot) -> bool {
        let boots = self.capabilities.as_ref().map(|capabilities| &capabilities.boots);
        self.restores(&build.compat) && self.hardware_for(&build.compat).as_ref() == boots
    }

    /// The build that this worker starts sandboxes from: one that it would have built itself or,
    /// until there is one, any that suits it.
    pub(crate) fn choose<'a>(
        &self,
        builds: impl IntoIterator<Item = &'a Snapshot>,
    ) -> Option<&'a Snapshot> {
        let suited = builds.into_iter().filter(|build| build.suits(self));
        suited.reduce(
            |best, next| {
                if !self.would_build(best) && self.would_build(next) { next } else { best }
            },
        )
    }
}

impl Snapshot {
    /// Whether a worker can start a run from this snapshot. A disk boots on any kind of worker.
    pub fn suits(&self, worker: &Offer) -> bool {
        self.contents == Contents::DiskOnly || worker.restores(&self.compat)
    }
}
