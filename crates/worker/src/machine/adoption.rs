//! Takes over the machines that an earlier worker left, and ends those that no run has.

use std::collections::HashSet;

use forkyard_net::Slot;
use forkyard_rpc::pager::VmId;
use forkyard_vmm::{Adopted, Vmm};

use super::pager_vm::PagerVm;
use super::{Machine, MachineFactory, MachineRecord};
use crate::error::Error;

pub struct AdoptedMachine {
    pub machine: Machine,
    /// False if the earlier worker left the guest's vCPUs stopped.
    pub is_running: bool,
}

impl MachineFactory {
    /// Takes over an earlier worker's machine. A failure ends all that is left of the machine.
    pub async fn adopt(&self, record: MachineRecord) -> Result<AdoptedMachine, Error> {
        let pager_vm = self.pager_vm(record.vm);
        let adopted = tokio::select! {
            biased;
            adopted = Vmm::adopt(record.kind, record.vmm, &pager_vm.dir) => adopted.map_err(Error::from),
            // The VMM may be stuck on a page that will never come.
            Ok(fault) = async { self.pager.clone().watch(record.vm).await } => {
                Err(Error::Pager(fault.into_inner()))
            }
        };
        match adopted {
            Ok(Adopted { vmm, agent, namespace, is_running }) => {
                let slot = Slot::adopt(namespace.into());
                let machine = Machine::new(record.shape, pager_vm, slot, vmm, agent);
                Ok(AdoptedMachine { machine, is_running })
            }
            Err(error) => {
                tokio::spawn(pager_vm.close());
                Err(error)
            }
        }
    }

    /// Ends `vms`, and the VMMs and folders of all machines but `kept`, in the background.
    pub fn discard(&self, vms: &[VmId], kept: &[MachineRecord]) -> std::io::Result<()> {
        let mut unwanted: HashSet<_> = vms.iter().copied().collect();
        for entry in std::fs::read_dir(&self.dir)? {
            unwanted.extend(entry?.file_name().to_str().and_then(PagerVm::id_of_folder));
        }
        for record in kept {
            unwanted.remove(&record.vm);
        }
        for vm in unwanted {
            tokio::spawn(self.pager_vm(vm).close());
        }
        self.launcher.jails.sweep(&kept.iter().map(|record| record.vmm.pid).collect())
    }
}
