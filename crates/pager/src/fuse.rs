//! Serves a folder for each VM through FUSE. The folder has the VM's disk as one raw file and, if
//! its VMM maps its own memory, that memory too. The host never looks inside either.
//!
//! Two more files make up for what Firecracker lacks: a drive that takes its guest's discards, and
//! a *lifeline*, which ties the process that opens it to the VM and to the pager.
//!
//! A jail is shown its own folder alone. The VMs of one snapshot find one inode under the name of
//! their memory, so the kernel caches each of its pages once.

mod requests;

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use forkyard_model::SnapshotId;
use forkyard_rpc::pager::VmId;
use forkyard_sys::IoContext;
use fuser::{INodeNo, MountOption, SessionACL};
use lru::LruCache;
use parking_lot::{Mutex, RwLock};
use requests::FuseServer;
use tokio::runtime::Handle;

use crate::disk::Throttle;
use crate::error::Error;
use crate::vm::Vm;

const THREADS: usize = 4;

/// How many snapshots keep their inode numbers. One that is forgotten gets another, and its pages
/// are then cached again.
const SNAPSHOTS_REMEMBERED: NonZeroUsize = NonZeroUsize::new(4096).expect("not zero");

type Folders = Arc<RwLock<HashMap<VmId, Arc<Folder>>>>;

pub struct Folder {
    pub vm: Arc<Vm>,
    throttle: Throttle,
    /// The user that the VM's VMM runs as.
    pub user: OnceLock<u32>,
    memory: OnceLock<Node>,
    /// The VMM gets SIGHUP when these close.
    lifeline: OnceLock<[OwnedFd; 2]>,
}

/// A file or folder in the mount. No inode number is used twice, so nothing that the kernel has
/// cached is ever stale.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Node {
    Root,
    Folder(VmId),
    Disk(VmId),
    Memory(u64),
    Discards(VmId),
    Lifeline(VmId),
}

impl Node {
    /// How many sorts of node there are besides the root.
    const SORTS: u64 = 5;

    fn inode(self) -> INodeNo {
        let (number, sort) = match self {
            Self::Root => return INodeNo::ROOT,
            Self::Folder(VmId(number)) => (number, 0),
            Self::Disk(VmId(number)) => (number, 1),
            Self::Discards(VmId(number)) => (number, 2),
            Self::Lifeline(VmId(number)) => (number, 3),
            Self::Memory(number) => (number, 4),
        };
        INodeNo(Self::SORTS * (number + 1) + sort)
    }

    fn of(INodeNo(inode): INodeNo) -> Self {
        match ((inode / Self::SORTS).checked_sub(1), inode % Self::SORTS) {
            (None, _) => Self::Root,
            (Some(number), 0) => Self::Folder(VmId(number)),
            (Some(number), 1) => Self::Disk(VmId(number)),
            (Some(number), 2) => Self::Discards(VmId(number)),
            (Some(number), 3) => Self::Lifeline(VmId(number)),
            (Some(number), _) => Self::Memory(number),
        }
    }
}

pub struct FuseMount {
    folders: Folders,
    memories: Mutex<LruCache<SnapshotId, Node>>,
    /// The mount point, which only the pager's mount namespace has.
    path: PathBuf,
}

impl FuseMount {
    pub fn at(dir: &Path) -> Result<Self, Error> {
        std::fs::create_dir_all(dir).context("make a mount point")?;
        let path = dir.canonicalize().context("make a mount point")?;
        let folders = Folders::default();
        let mut config = fuser::Config::default();
        config.mount_options = vec![MountOption::FSName("forkyard".into()), MountOption::NoAtime];
        config.n_threads = Some(THREADS);
        config.acl = SessionACL::All;
        let files = FuseServer { folders: folders.clone(), runtime: Handle::current() };
        let session =
            fuser::Session::new(files, &path, &config).context("mount FUSE for the disks")?;
        std::thread::spawn(move || session.run());
        Ok(Self { folders, memories: Mutex::new(LruCache::new(SNAPSHOTS_REMEMBERED)), path })
    }

    pub fn add(&self, id: VmId, vm: Arc<Vm>, throttle: Throttle) -> PathBuf {
        let folder = Folder {
            vm,
            throttle,
            user: OnceLock::new(),
            memory: OnceLock::new(),
            lifeline: OnceLock::new(),
        };
        self.folders.write().insert(id, Arc::new(folder));
        self.path.join(id.to_string())
    }

    pub fn folder(&self, id: VmId) -> Result<Arc<Folder>, Error> {
        self.folders.read().get(&id).cloned().ok_or(Error::Misuse("there is no such VM"))
    }

    pub fn vms(&self) -> Vec<VmId> {
        self.folders.read().keys().copied().collect()
    }

    /// Adds the memory file to the folder of a VM that maps `snapshot` as a file.
    pub fn show_memory(&self, id: VmId, snapshot: SnapshotId) -> Result<(), Error> {
        let node = *self.memories.lock().get_or_insert(snapshot, || Node::Memory(id.0));
        _ = self.folder(id)?.memory.set(node);
        Ok(())
    }

    pub fn remove(&self, id: VmId) -> Option<Arc<Folder>> {
        self.folders.write().remove(&id)
    }
}
