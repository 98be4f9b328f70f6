//! What a machine has besides its VMM and its slot: a VM in the pager, and a folder named after it.

use std::path::{Path, PathBuf};

use forkyard_rpc::pager::VmId;

use crate::error::Error;
use crate::pager::Pager;

const FOLDER_PREFIX: &str = "vm-";

pub struct PagerVm {
    pub pager: Pager,
    pub id: VmId,
    /// The folder for the VMM's sockets and its jail.
    pub dir: PathBuf,
}

impl PagerVm {
    /// `parent` is the folder in which all of a factory's machines have theirs.
    pub fn new(pager: Pager, id: VmId, parent: &Path) -> Self {
        Self { pager, id, dir: parent.join(format!("{FOLDER_PREFIX}{id}")) }
    }

    /// The VM that a folder of this name belongs to, if it is a VM's folder.
    pub fn id_of_folder(name: &str) -> Option<VmId> {
        name.strip_prefix(FOLDER_PREFIX)?.parse().ok().map(VmId)
    }

    /// Waits until the pager can no longer serve the VM, and says why. Safe to cancel.
    pub fn failure(&self) -> impl Future<Output = Error> + use<> {
        let mut pager = self.pager.clone();
        let id = self.id;
        async move {
            pager.watch(id).await.map_or_else(Error::from, |fault| Error::Pager(fault.into_inner()))
        }
    }

    /// Closes the VM, which makes the pager kill its VMM, and removes its folder.
    pub async fn close(mut self) {
        // This call fails only if the pager is gone, and then so is the VM.
        _ = self.pager.close(self.id).await;
        _ = tokio::fs::remove_dir_all(&self.dir).await;
    }
}
