//! Makes empty machines: a network slot, a VM in the pager, and a VMM that has no guest yet.

use std::num::NonZeroU32;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use forkyard_model::{Contents, Shape, VirtualHardware};
use forkyard_net::Slots;
use forkyard_rpc::pager::{Attach, Open, Opened, VmId};
use forkyard_sys::IoContext;
use forkyard_vmm::{CpuWeight, LaunchSpec, Launched, Launcher};

use super::Machine;
use super::pager_vm::PagerVm;
use crate::error::Error;
use crate::host::Host;
use crate::host::image::Images;
use crate::pager::Pager;

/// What a VMM is launched as, before it has a guest. A spare serves only a run with the same spec.
#[derive(Clone, PartialEq, Eq)]
pub struct MachineSpec {
    pub shape: Shape,
    /// The devices and processor to build. `None` is for a snapshot that records no hardware.
    pub hardware: Option<Arc<VirtualHardware>>,
}

#[derive(Clone)]
pub struct MachineFactory {
    pub(super) launcher: Arc<Launcher>,
    /// The image that every booting guest boots from. No disk has a kernel or drivers of its own.
    pub images: Images,
    /// The weight that new VMMs are launched with.
    pub(super) weight: CpuWeight,
    disk_mib_per_second: NonZeroU32,
    slots: Slots,
    pub pager: Pager,
    /// The folder in which each machine gets a folder of its own.
    pub(super) dir: PathBuf,
}

impl MachineFactory {
    pub fn new(host: &Host, slots: Slots, pager: Pager, dir: &Path) -> Self {
        Self {
            launcher: host.launcher.clone(),
            images: host.images.clone(),
            weight: CpuWeight::FULL,
            disk_mib_per_second: host.disk_mib_per_second,
            slots,
            pager,
            dir: dir.to_owned(),
        }
    }

    pub(super) fn pager_vm(&self, id: VmId) -> PagerVm {
        PagerVm::new(self.pager.clone(), id, &self.dir)
    }

    /// Makes a machine for a guest with these contents. A guest that has only a disk boots, and any
    /// other is restored. Cancelling this call leaks a VM in the pager.
    pub async fn make(mut self, spec: &MachineSpec, contents: Contents) -> Result<Machine, Error> {
        let shape = spec.shape;
        let boot = match contents {
            Contents::DiskOnly => Some(self.images.boot(&self.launcher).await?),
            Contents::Everything => None,
        };
        let mut slot = self.slots.make().await?;
        let external = self.launcher.maps_own_memory();
        let open = Open { shape, external, disk_mib_per_second: self.disk_mib_per_second };
        let Opened { vm, mounts, files, memory_socket } = self.pager.open(open).await?.into_inner();
        let pager_vm = self.pager_vm(vm);
        let launched = async {
            std::fs::create_dir(&pager_vm.dir).context("make a VMM's folder")?;
            let launch = LaunchSpec {
                shape,
                weight: self.weight,
                virtual_hardware: spec.hardware.as_deref(),
                dir: &pager_vm.dir,
                memory_socket: &memory_socket,
                mounts: &mounts,
                files: &files,
                tap: slot.take_tap(),
                namespace: slot.namespace().as_fd(),
                boot: boot.as_ref(),
            };
            let Launched { vmm, agent, user } = self.launcher.launch(launch).await?;
            let attach = Attach { vm, pid: vmm.id().pid, user, external };
            if let Err(status) = self.pager.attach(attach).await {
                vmm.destroy().await;
                return Err(status.into());
            }
            Ok((vmm, agent))
        };
        match launched.await {
            Ok((vmm, agent)) => Ok(Machine::new(shape, pager_vm, slot, vmm, agent)),
            Err(error) => {
                pager_vm.close().await;
                Err(error)
            }
        }
    }
}
